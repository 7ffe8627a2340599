"""Runs the exchange between a request's prefill worker and its decode worker.

An engine may keep a prefill's blocks only for a time, which it calls a lease, and a later pull can give wrong text.
So both workers are booked before anything is sent. After the prefill, the decode worker's server must answer
within half a lease, and it is then watched until its first token. A hand-off is never sent twice: every retry has
a new prefill.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from multidict import CIMultiDict

from kvbus.http.client.exchange import Exchange, NoResponse, Payload
from kvbus.http.client.pool import OutOfSockets
from kvbus.http.errors import RequestError, Unavailable
from kvbus.plugin import Body, PrefillWorker
from kvbus.upstream.client import EngineClient
from kvbus.upstream.parsing import Bytes, parse_json
from kvbus.upstream.plugin_calls import hand_off_for
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.responses import Outcome, outcome_of
from kvbus.upstream.stream_events import read_start
from kvbus.upstream.worker import EngineWorker

_LARGEST_ANSWER = 64 << 20  # it may repeat the prompt's token ids
_USABLE_SHARE = 0.5  # of a lease; the rest is for noticing a delay, and for the decode worker to renew it
# Of a lease. If a prefill's answer was held up, this much of the lease may be gone without the router knowing.
_SPARE_SHARE = 0.25
_CHECKS_IN_A_LEASE = 30
_LAST_WAIT = 2.0  # seconds for the prefill worker's answer, once the decode worker's has begun


class PrefillAnswered(Exception):
    """The prefill worker's response is the last: it is a refusal, or it leaves nothing to decode."""

    def __init__(self, status: int, body: Bytes, headers: CIMultiDict[str]) -> None:
        self.status = status
        self.body = body
        self.headers = headers


class BadPrefillAnswer(RequestError):
    """The prefill worker's answer cannot be read."""

    status = 502


class LateHandOff(RequestError):
    """The decode worker did not take its request while the prefill worker still kept the blocks."""

    status = 504


@dataclass(eq=False)
class PrefillLeg:
    """The prefill worker's half of a request, and how far it has come.

    Attributes:
        on_end: Is given the outcome, the body of the worker's answer, and any advice for the log.
        outcome: How it ended, or None if it has not.
        was_started: False if no `HandOffExchange` has sent it, as when a sidecar does that.
        is_detached: Whether the decode worker has the blocks, so that the exchange will end this leg by itself.
        ends_request: Whether the decode worker's part no longer matters: this leg failed, or gave the answer.
        why_unused: Why the decode worker is sent no hand-off after all, if that is so.
    """

    worker: EngineWorker
    headers: Mapping[str, str]
    on_end: Callable[[Outcome, Bytes, str], None]
    outcome: Outcome | None = None
    was_started: bool = False
    is_detached: bool = False
    ends_request: bool = False
    why_unused: Literal["not_offered", "may_read_late"] | None = None

    def end(self, outcome: Outcome, answer: Bytes = b"", *, advice: str = "") -> None:
        """Only the first call counts."""
        if not self.outcome:
            self.outcome = outcome
            self.ends_request = outcome not in ("answered", "abandoned") and not self.is_detached
            self.on_end(outcome, answer, advice)


class _DecodeRequest(NamedTuple):
    body: Payload
    headers: Mapping[str, str]


@dataclass(kw_only=True)
class HandOffExchange:
    """One try at a request with two legs."""

    client: EngineClient
    body: RequestBody
    target: str  # the path and query for both workers
    prefill: PrefillLeg
    decode_worker: EngineWorker
    decode_headers: Mapping[str, str]
    timeout: float  # the longest silence from an engine, in seconds

    def __post_init__(self) -> None:
        worker = self.prefill.worker
        if not (hand_off := hand_off_for(worker)):
            raise Unavailable(
                f"{worker.name} is no prefill worker, or its plugin knows no hand-off; try again"
            )
        self._hand_off = hand_off
        self._for_plugin = PrefillWorker(worker.url, worker.rank if worker.headers else None, worker.hand_off)
        self._prefill_changes: Body = {}

    def run(self) -> AbstractAsyncContextManager[Exchange]:
        """Give the decode worker's response. Leaving the block in any way closes both connections.

        Raises:
            PrefillAnswered: The decode worker was not needed.
            NoResponse: One of the workers failed. If that was the prefill worker, its leg `ends_request`.
            RequestError: The hand-off came too late, or its plugin or the prefill worker's answer was at fault.
        """
        return self._at_once() if self._hand_off.at_once else self._in_turn()

    @asynccontextmanager
    async def _at_once(self) -> AsyncIterator[Exchange]:
        """Send both legs together. Until the decode worker's response begins, either's failure ends both."""
        prefill = self.prefill
        body = self._prefill_body()
        decode = self._decode_request(None)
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
                    exchange = stack.enter_context(await self._send_decode(decode))
                    await read_start(exchange, self.body.api)
            except BaseException as error:
                prefilling.cancel()
                if isinstance(error, TimeoutError):
                    prefilling.result()
                raise
            del decode
            if exchange.status < 400:
                # The transfer is over, so the prefill worker's answer now matters only for its figures.
                prefill.is_detached = True
                prefill.ends_request = False
                prefilling.add_done_callback(lambda _: prefill.end("abandoned"))
                asyncio.get_running_loop().call_later(_LAST_WAIT, prefilling.cancel)
            else:
                prefilling.cancel()
            yield exchange

    @asynccontextmanager
    async def _in_turn(self) -> AsyncIterator[Exchange]:
        """Run the prefill leg, and then the decode leg."""
        lease_seconds = self._hand_off.lease_seconds(self._for_plugin)
        # The lease starts when the prefill ends, and this process may have been paused since. The last check
        # may have run after such a pause, so only the one before it is sure to precede the answer.
        sent_at = time.monotonic()
        checks = deque([sent_at], maxlen=2)
        with _checking(lease_seconds, lambda: checks.append(time.monotonic())):
            answer = await self._run_prefill(self._prefill_body())
        if (text := self._hand_off.finished(self.body.fields, answer)) is not None:
            self.prefill.ends_request = True
            kind = "application/json" if text.startswith("{") else "text/event-stream"
            raise PrefillAnswered(200, text.encode(), CIMultiDict({"Content-Type": kind}))
        prefilled_at = checks[0]
        workers = self.prefill.worker, self.decode_worker
        if lease_seconds and any(self._hand_off.reads_late(worker.release) for worker in workers):
            # The answer may have been held up on its way, so the lease may have begun as soon as the leg was sent.
            prefilled_at = min(prefilled_at, sent_at + lease_seconds * _SPARE_SHARE)
            if time.monotonic() - sent_at > lease_seconds * _USABLE_SHARE:
                self.prefill.why_unused = "may_read_late"
        decode = self._decode_request(answer)
        del answer
        with ExitStack() as stack:
            if lease_seconds and not self.prefill.why_unused:
                exchange = await self._send_within_lease(stack, decode, lease_seconds, prefilled_at)
            else:
                exchange = stack.enter_context(await self._send_decode(decode))
            del decode
            yield exchange

    def _prefill_body(self) -> Payload:
        self.prefill.was_started = True
        self._prefill_changes = self._hand_off.prefill(self.body.fields, self._for_plugin)
        return self.body.for_worker(self.prefill.worker, self._prefill_changes)

    def _decode_request(self, answer: Any) -> _DecodeRequest:
        """If the prefill worker's `answer` has no hand-off, the decode worker computes the prompt itself."""
        changes = None
        if not self.prefill.why_unused:
            changes = self._hand_off.decode(self.body.fields, self._prefill_changes, answer)
            self.prefill.why_unused = "not_offered" if changes is None else None
        headers = CIMultiDict(self.decode_headers)
        if changes is not None:
            headers.update(self._hand_off.decode_headers(changes))
        return _DecodeRequest(self.body.for_worker(self.decode_worker, changes), headers)

    async def _send_within_lease(
        self, stack: ExitStack, decode: _DecodeRequest, lease_seconds: float, prefilled_at: float
    ) -> Exchange:
        """A decode worker that pulls blocks after their lease serves, and caches, another request's."""
        worker = self.decode_worker
        usable = lease_seconds * _USABLE_SHARE
        # What is written to a worker that is not reading cannot be taken back, so first see that it answers.
        try:
            with suppress(TimeoutError):  # then no time is left, and the hand-off is late
                async with asyncio.timeout(usable):
                    await self.client.get(worker.url, "/v1/models", self.decode_headers, self.timeout)
        except NoResponse as failure:
            failure.fault = "unreachable"  # it does not have the request, so another worker may be tried
            raise
        exchange = None
        if (left := prefilled_at + usable - time.monotonic()) > 0:
            try:
                async with asyncio.timeout(left) as deadline:

                    def extend() -> None:
                        # A running engine renews the lease of a request that it has. A stream's head shows that
                        # it has this one. Any other response shows nothing until it is whole, so such a
                        # request is split only among engines that decline a late read themselves.
                        has_it = exchange or not self.body.is_streamed
                        if has_it and worker.state != "down" and not deadline.expired():
                            deadline.reschedule(asyncio.get_running_loop().time() + usable)

                    with _checking(lease_seconds, extend):
                        exchange = stack.enter_context(await self._send_decode(decode))
                        await read_start(exchange, self.body.api)
                        return exchange
            except TimeoutError:
                pass
            except NoResponse as failure:
                # A worker that is found frozen before the deadline would have missed it too.
                if failure.fault != "stalled" or worker.state != "down":
                    raise
        raise LateHandOff(
            f"{worker.name} did not take the prompt over from {self.prefill.worker.name} in time; try again"
        )

    async def _send_decode(self, decode: _DecodeRequest) -> Exchange:
        url = self.decode_worker.url
        return await self.client.send(url, "POST", self.target, decode.headers, decode.body, self.timeout)

    async def _run_prefill(self, body: Payload) -> Any:
        """Return the JSON of the prefill worker's answer, if the decode leg is made from it."""
        prefill = self.prefill
        url = prefill.worker.url
        sent = CIMultiDict(prefill.headers)
        sent.popall("Accept-Encoding", None)  # this response is read here, and not by the client
        try:
            with await self.client.send(url, "POST", self.target, sent, body, self.timeout) as exchange:
                del body
                if (answer := await exchange.read(_LARGEST_ANSWER)) is None:
                    raise NoResponse("broke", "its answer to a prefill is too large")
        except OutOfSockets:
            raise
        except NoResponse as failure:
            prefill.end(failure.fault, advice=failure.advice)
            raise
        if exchange.status >= 400:
            prefill.end(outcome_of(exchange.status))
            raise PrefillAnswered(exchange.status, answer, exchange.headers)
        try:
            parsed = None if self._hand_off.at_once else parse_json(answer, dict[str, Any])
        except RequestError:
            prefill.end("error")
            raise BadPrefillAnswer(
                f"{prefill.worker.name} did not answer the prefill with a JSON object; check its URL"
            ) from None
        prefill.end("answered", answer)
        return parsed


@contextmanager
def _checking(lease_seconds: float | None, check: Callable[[], None]) -> Iterator[None]:
    """Call `check` at short intervals for as long as the block runs, if there is a lease."""
    later = asyncio.get_running_loop().call_later
    interval = (lease_seconds or 0) / _CHECKS_IN_A_LEASE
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
