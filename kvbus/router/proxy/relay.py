"""Carries a request to its worker, and the response back to the client as it arrives."""

import asyncio
from contextlib import suppress

from kvbus.http.client.exchange import Exchange, NoResponse
from kvbus.http.client.pool import OutOfSockets
from kvbus.http.errors import Overloaded, RequestError
from kvbus.http.server.messages import Request, Response
from kvbus.router.context import RequestContext
from kvbus.router.director import Director
from kvbus.router.frontend import headers
from kvbus.router.frontend.refusals import error_response
from kvbus.router.lease import Lease
from kvbus.router.proxy.filtering import FilteredResponse
from kvbus.upstream.client import EngineClient
from kvbus.upstream.hand_off import BadPrefillAnswer, HandOffExchange, LateHandOff, PrefillAnswered
from kvbus.upstream.responses import outcome_of
from kvbus.upstream.stream_events import read_start

# After these, the director may offer another try, so the response is held back until it has decided.
_REFUSALS = (400, 401, 403, 404, 429, 502, 503)
_LARGEST_REFUSAL = 1 << 20
# Seconds for which a stream's opening events are held back, in case a refusal follows them.
_LONGEST_HOLD = 1.0


class Relay:
    """Sends a request to the worker that the director leases, and to the others that it offers if that one refuses."""

    def __init__(self, director: Director, engines: EngineClient, timeout: float) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._director = director
        self._engines = engines
        self._timeout = timeout

    async def forward(self, request: Request, context: RequestContext) -> Response | None:
        """Return the response for the client, or None once it has been streamed.

        Cancelling this closes the connection to the engine, which makes it abort the request.
        """
        answer: Response | None = None
        context.watches_hand_off = context.filters_response = True
        lease = await self._director.route(context)
        while True:
            with lease:
                try:
                    refusal = await self._send(request, lease)
                    if not refusal or (refusal.status < 400 and not context.was_error_event):
                        return refusal
                except OutOfSockets:
                    raise Overloaded("the router has no socket to spare; try again shortly") from None
                except NoResponse as failure:
                    lease.end(failure.fault, advice=failure.advice)
                    if request.status:
                        request.cut_off()
                        return None
                    if failure.fault != "unreachable":
                        return _failure_response(request, lease, failure)
                    refusal = None
            # If two tries are both called wrong, the first has the reason that concerns the client.
            is_wrong_again = answer and answer.status == 400 and context.outcome == "rejected"
            # A later refusal of the key or the model may be that worker's own fault.
            is_in_doubt = answer and context.outcome in ("unauthorized", "not_found")
            if refusal and not (is_wrong_again or is_in_doubt):
                answer = refusal
            try:
                lease = await self._director.retry(lease)
            except RequestError:
                if answer:
                    return answer
                raise

    async def _send(self, request: Request, lease: Lease) -> Response | None:
        """Stream the worker's response to the client, or return the one that stands in for it, such as a refusal."""
        if lease.prefill:
            return await self._send_split(request, lease)
        target = headers.target(request)
        with await self._engines.send(
            lease.worker.url, request.method, target, lease.headers, lease.body, self._timeout
        ) as exchange:
            return await _pass_on(request, lease, exchange)

    async def _send_split(self, request: Request, lease: Lease) -> Response | None:
        assert lease.prefill
        hand_off = HandOffExchange(
            client=self._engines,
            body=lease.request.body,
            target=headers.target(request),
            prefill=lease.prefill,
            decode_worker=lease.worker,
            decode_headers=lease.headers,
            timeout=self._timeout,
        )
        try:
            async with hand_off.run() as exchange:
                return await _pass_on(request, lease, exchange)
        except PrefillAnswered as answer:
            return Response(answer.status, answer.body, headers.for_client(answer.headers, lease))
        except (LateHandOff, BadPrefillAnswer) as error:
            if isinstance(error, LateHandOff):
                lease.end("late")
            return _error_naming_workers(request, lease, error.status, str(error))


async def _pass_on(request: Request, lease: Lease, exchange: Exchange) -> Response | None:
    status = exchange.status
    passed = headers.for_client(exchange.headers, lease)
    if status in _REFUSALS:
        body: bytearray | None = bytearray()
        with suppress(NoResponse):  # the status has said all that matters
            body = await exchange.read(_LARGEST_REFUSAL)
        if body is not None:
            lease.end(outcome_of(status))
            return Response(status, body, passed)
    if status < 400:
        is_stream = passed.get("Content-Type", "").startswith("text/event-stream")
        if is_stream and (
            error := await read_start(exchange, lease.request.body.api, patience=_LONGEST_HOLD)
        ):
            lease.request.was_error_event = True
            lease.end(outcome_of(error))
            with suppress(NoResponse, TimeoutError):
                async with asyncio.timeout(_LONGEST_HOLD):
                    await exchange.read(len(exchange.unread) + _LARGEST_REFUSAL)
            return Response(status, exchange.unread, passed)
        lease.accept(streamed=is_stream)
    request.drop_body()
    if lease.usage_filter:
        passed.popall("Content-Length", None)
    is_framed = request.start_stream(status, passed, exchange) and exchange.is_chunked
    if lease.usage_filter:
        await FilteredResponse(request, exchange, lease.usage_filter).relay(lease.received, framed=is_framed)
    elif is_framed:
        await exchange.relay(request.transport.write, lease.received, framed=True)
    else:
        await exchange.relay(request.write, lease.received, framed=False)
        request.write(b"")
    lease.end(outcome_of(status))
    return None


def _failure_response(request: Request, lease: Lease, failure: NoResponse) -> Response:
    status, what = (504, "gave no answer in time") if failure.fault == "stalled" else (502, "hung up")
    message = f"{lease.deciding_worker.name} {what}; it may have had the request"
    return _error_naming_workers(request, lease, status, message)


def _error_naming_workers(request: Request, lease: Lease, status: int, message: str) -> Response:
    response = error_response(request.path, status, message, proxied=True)
    response.headers.update(headers.naming_workers(lease))
    return response
