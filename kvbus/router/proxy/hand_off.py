"""Runs the exchange between a request's prefill worker and its decode worker."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

from multidict import CIMultiDict

from kvbus.router.client.exchange import EngineFailure, Exchange, Payload
from kvbus.router.client.pool import OutOfSockets
from kvbus.router.core.engines import Engines
from kvbus.router.core.errors import RouterError
from kvbus.router.core.lease import Lease
from kvbus.router.core.outcomes import outcome_of
from kvbus.router.core.parsing import parse_json
from kvbus.router.core.prefill_leg import DecodeLeg, PrefillLeg
from kvbus.router.server import headers
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import error_response

_LARGEST_ANSWER = 64 << 20  # it may repeat the prompt's token ids
_USABLE_SHARE = 0.5  # of a lease; the rest is for noticing a delay, and for the decode worker to renew it
_CHECKS_IN_A_LEASE = 30
_LAST_WAIT = 2.0  # seconds for the prefill worker's answer, once the decode worker's has begun


class NoDecode(Exception):
    """There is no answer of the decode worker's to relay. `response` stands in for it."""

    def __init__(self, response: Response) -> None:
        self.response = response


class HandOffExchange:
    """One try at a request with two legs. Leaving it in any way closes both connections."""

    def __init__(self, engines: Engines, timeout: float, request: Request, lease: Lease) -> None:
        """`timeout` is the longest silence from an engine, in seconds."""
        assert lease.prefill
        self._engines, self._timeout, self._request, self._lease = engines, timeout, request, lease
        self._prefill: PrefillLeg = lease.prefill

    @asynccontextmanager
    async def at_once(self) -> AsyncIterator[Exchange]:
        """Send both legs, and give the decode worker's response. Until that begins, either's failure ends both."""
        prefill, body = self._prefill, self._prefill.start()
        leg = prefill.decode_leg(self._lease.booking.worker, None)
        prefilling = asyncio.create_task(self._run_prefill(body))
        del body
        with ExitStack() as stack:
            try:
                # Each worker would wait minutes for the other, so the prefill's failure sets this "timeout" off.
                async with asyncio.timeout(None) as interruption:

                    def on_prefill_end(_: object) -> None:
                        if not prefilling.cancelled() and prefilling.exception():
                            with suppress(RuntimeError):  # the block has ended already
                                interruption.reschedule(0)

                    prefilling.add_done_callback(on_prefill_end)
                    exchange = stack.enter_context(await self._send_decode(leg))
                    await self._first_token(exchange)
            except BaseException as error:
                prefilling.cancel()
                if isinstance(error, TimeoutError):
                    prefilling.result()
                raise
            del leg
            if exchange.status < 400:
                # The transfer is over, so the prefill worker's answer now matters only for its figures.
                prefill.detach()
                prefilling.add_done_callback(lambda _: prefill.end("abandoned"))
                asyncio.get_running_loop().call_later(_LAST_WAIT, prefilling.cancel)
            else:
                prefilling.cancel()
            yield exchange

    @asynccontextmanager
    async def in_turn(self) -> AsyncIterator[Exchange]:
        """Run the prefill leg, and then give the decode worker's response."""
        prefill, lease_seconds = self._prefill, self._prefill.lease_seconds
        # The lease starts when the prefill ends, and this process may have been paused since. The last check
        # may have run after such a pause, so only the one before it is sure to precede the answer.
        checks = deque([time.monotonic()], maxlen=2)
        with _checking(lease_seconds, lambda: checks.append(time.monotonic())):
            answer = await self._run_prefill(prefill.start())
        if (text := prefill.whole_response(answer)) is not None:
            kind = "application/json" if text.startswith("{") else "text/event-stream"
            raise NoDecode(self._response(200, text.encode(), CIMultiDict({"Content-Type": kind})))
        leg = prefill.decode_leg(self._lease.booking.worker, answer)
        del answer
        with ExitStack() as stack:
            if leg and lease_seconds:
                exchange = await self._send_within_lease(stack, leg, lease_seconds, checks[0])
            else:
                exchange = stack.enter_context(await self._send_decode(leg))
            del leg
            yield exchange

    async def _send_within_lease(
        self, stack: ExitStack, leg: DecodeLeg, lease_seconds: float, prefilled_at: float
    ) -> Exchange:
        """A decode worker that pulls blocks after their lease serves, and caches, another request's."""
        lease, usable = self._lease, lease_seconds * _USABLE_SHARE
        # What is written to a worker that is not reading cannot be taken back, so first see that it answers.
        try:
            await self._engines.get(lease.url, "/v1/models", lease.headers, self._timeout)
        except EngineFailure as failure:
            failure.fault = "unreachable"  # it does not have the request, so another worker may be tried
            raise
        exchange = None
        if (left := prefilled_at + usable - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left) as deadline:

                    def extend() -> None:
                        # A running engine renews the lease of a request that it has. A stream's head shows that
                        # it has this one. Any other response shows nothing until it is whole.
                        has_it = exchange or not lease.is_streamed
                        if has_it and lease.booking.worker.state != "down" and not deadline.expired():
                            deadline.reschedule(asyncio.get_running_loop().time() + usable)

                    with _checking(lease_seconds, extend):
                        exchange = stack.enter_context(await self._send_decode(leg))
                        await self._first_token(exchange)
                        return exchange
        lease.end("late")
        message = (
            f"{lease.worker} did not take the prompt over from {self._prefill.worker} in time; try again"
        )
        raise NoDecode(self._error(504, message))

    async def _first_token(self, exchange: Exchange) -> None:
        """Wait for the first output, or the response's end. Until then another try is still possible."""
        size, api = 0, self._lease.booking.api
        while await exchange.read(size) is None and api.has_only_opening_events(exchange.unread):
            if (size := len(exchange.unread)) > _LARGEST_ANSWER:
                break

    async def _send_decode(self, leg: DecodeLeg | None) -> Exchange:
        """With no `leg`, the decode worker computes the prompt itself."""
        lease, request = self._lease, self._request
        lease.has_hand_off = leg is not None
        sent = CIMultiDict(lease.headers)
        sent.update(leg.headers if leg else {})
        body = leg.body if leg else lease.body
        return await self._engines.send(lease.url, "POST", headers.target(request), sent, body, self._timeout)

    async def _run_prefill(self, body: Payload) -> Any:
        """Return the JSON of the prefill worker's answer, if the decode leg is made from it."""
        prefill, target = self._prefill, headers.target(self._request)
        sent = CIMultiDict(prefill.headers)
        sent.popall("Accept-Encoding", None)  # the router reads this response itself
        try:
            with await self._engines.send(prefill.url, "POST", target, sent, body, self._timeout) as exchange:
                del body
                if (answer := await exchange.read(_LARGEST_ANSWER)) is None:
                    raise EngineFailure("broke", "its answer to a prefill is too large")
        except OutOfSockets:
            raise
        except EngineFailure as failure:
            prefill.end(failure.fault, advice=failure.advice)
            raise
        if exchange.status >= 400:
            prefill.end(outcome_of(exchange.status))
            raise NoDecode(self._response(exchange.status, answer, exchange.headers))
        try:
            parsed = None if prefill.at_once else parse_json(answer, dict[str, Any])
        except RouterError:
            prefill.end("error")
            message = f"{prefill.worker} did not answer the prefill with a JSON object; check its URL"
            raise NoDecode(self._error(502, message)) from None
        prefill.end("answered", answer)
        return parsed

    def _response(self, status: int, body: bytes | bytearray, given: CIMultiDict[str]) -> Response:
        return Response(status, body, headers.for_client(given, self._lease))

    def _error(self, status: int, message: str) -> Response:
        response = error_response(self._request.path, status, message, proxied=True)
        response.headers.update(headers.naming_workers(self._lease))
        return response


@contextmanager
def _checking(lease_seconds: float | None, check: Callable[[], None]) -> Iterator[None]:
    """Call `check` at short intervals for as long as the block runs, if there is a lease."""

    later, interval = asyncio.get_running_loop().call_later, (lease_seconds or 0) / _CHECKS_IN_A_LEASE
    timer: asyncio.TimerHandle | None = None

    def run() -> None:
        nonlocal timer
        check()
        timer = later(interval, run)

    if interval:
        timer = later(interval, run)
    try:
        yield
    finally:
        if timer:
            timer.cancel()
