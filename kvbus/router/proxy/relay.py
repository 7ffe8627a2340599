"""Carries a request to its worker, and the response back to the client as it arrives."""

from contextlib import suppress

from kvbus.router.client.exchange import EngineFailure, Exchange
from kvbus.router.client.pool import OutOfSockets
from kvbus.router.core.engines import Engines
from kvbus.router.core.errors import Overloaded, RouterError
from kvbus.router.core.lease import Lease
from kvbus.router.core.outcomes import outcome_of
from kvbus.router.proxy.hand_off import HandOffExchange, NoDecode
from kvbus.router.server import headers
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import error_response

# After these, the core may offer another try, so the response is held back until it has decided.
_REFUSALS = (400, 404, 429, 502, 503)
_LARGEST_REFUSAL = 1 << 20


class Relay:
    """Sends a leased request to its worker, and to the others that the core offers if it is refused."""

    def __init__(self, engines: Engines, timeout: float) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        self._engines, self._timeout = engines, timeout

    async def forward(self, request: Request, lease: Lease) -> Response | None:
        """Return the response for the client, or None once it has been streamed.

        Cancelling this closes the connection to the engine, which makes it abort the request.
        """
        answer: Response | None = None
        request.logged = lease.figures
        while True:
            with lease:
                try:
                    if not (refusal := await self._send(request, lease)):
                        return None
                except NoDecode as instead:
                    if request.status:
                        request.cut_off()
                        return None
                    if (refusal := instead.response).status < 400:
                        return refusal
                except OutOfSockets:
                    raise Overloaded("the router has no socket to spare; try again shortly") from None
                except EngineFailure as failure:
                    lease.end(failure.fault, advice=failure.advice)
                    if request.status:
                        request.cut_off()
                        return None
                    if failure.fault != "unreachable":
                        return _failure_response(request, lease, failure)
                    refusal = None
            # If two tries are both called wrong, the first has the reason that concerns the client.
            if refusal and not (answer and answer.status == refusal.status == 400):
                answer = refusal
            try:
                lease = await lease.retry()
            except RouterError:
                if answer:
                    return answer
                raise

    async def _send(self, request: Request, lease: Lease) -> Response | None:
        """Stream the worker's response to the client, unless it is a refusal: that is returned."""
        if lease.prefill:
            legs = HandOffExchange(self._engines, self._timeout, request, lease)
            async with legs.at_once() if lease.prefill.at_once else legs.in_turn() as exchange:
                refusal = await _pass_on(request, lease, exchange)
        else:
            sending = self._engines.send(
                lease.url, request.method, headers.target(request), lease.headers, lease.body, self._timeout
            )
            with await sending as exchange:
                refusal = await _pass_on(request, lease, exchange)
        lease.end(outcome_of(exchange.status))
        return refusal


async def _pass_on(request: Request, lease: Lease, exchange: Exchange) -> Response | None:
    status, passed = exchange.status, headers.for_client(exchange.headers, lease)
    if status in _REFUSALS:
        body: bytearray | None = bytearray()
        with suppress(EngineFailure):  # the status has said all that matters
            body = await exchange.read(_LARGEST_REFUSAL)
        if body is not None:
            return Response(status, body, passed)
    if status < 400:
        lease.accept(streamed=passed.get("Content-Type", "").startswith("text/event-stream"))
    request.drop_body()
    if request.start_stream(status, passed, exchange) and exchange.is_chunked:
        await exchange.relay(request.transport.write, lease.received, framed=True)
    else:
        await exchange.relay(request.write, lease.received, framed=False)
        request.write(b"")
    return None


def _failure_response(request: Request, lease: Lease, failure: EngineFailure) -> Response:
    status, what = (504, "gave no answer in time") if failure.fault == "stalled" else (502, "hung up")
    message = f"{lease.deciding_worker.name} {what}; it may have had the request"
    response = error_response(request.path, status, message, proxied=True)
    response.headers.update(headers.naming_workers(lease))
    return response
