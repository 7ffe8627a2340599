"""Follows one HTTP request and its response through the messages that a gateway sends about them."""

import asyncio
import logging
import time
from collections.abc import Iterable

from multidict import CIMultiDict

from kvbus.base.throttle import Throttle
from kvbus.http.errors import RequestError, UnreadableRequest
from kvbus.http.server.messages import Response
from kvbus.router.frontend.headers import (
    ID_HEADER,
    PREDICTION_HEADER,
    PREFILL_WORKER_HEADER,
    WORKER_HEADER,
    naming_workers,
)
from kvbus.router.frontend.refusals import CLIENT_LEFT, response_to
from kvbus.router.lease import Lease
from kvbus.router.picker import destination_only, reading, replies
from kvbus.router.picker.messages import BodyMode, Message
from kvbus.router.picker.model_rewrites import ResponseRewrite
from kvbus.router.picker.picking import GatewayRequest, Picker
from kvbus.router.picker.reading import WrongSetup
from kvbus.upstream.responses import outcome_of
from kvbus.upstream.usage_filter import UsageFilter

log = logging.getLogger("kvbus")

_AS_IT_COMES = (BodyMode.FULL_DUPLEX_STREAMED, BodyMode.STREAMED)
_OWN_HEADERS = (WORKER_HEADER, PREFILL_WORKER_HEADER, PREDICTION_HEADER)  # no engine may set these
_warnings = Throttle()


class Conversation:
    """Give each message of one gRPC stream to `handle`, and call `close` however the stream ends.

    Attributes:
        is_over: Whether the picker has answered the client itself, after which the gateway sends nothing more.
    """

    def __init__(self, picker: Picker) -> None:
        self._picker = picker
        self._bodies = picker.bodies
        self._max_body = picker.max_body
        self._started, self.is_over = time.perf_counter(), False
        self._request = GatewayRequest(CIMultiDict(), None)
        self._modes = reading.Modes(BodyMode.NONE, BodyMode.NONE)
        self._lease: Lease | None = None
        self._usage_filter: UsageFilter | None = None
        self._rewrite: ResponseRewrite | None = None
        self._is_picked = self._has_ended = False
        self._status = 0  # of the response

    async def handle(self, message: Message) -> Iterable[Message]:
        """The replies to this message. There are none while a full-duplex request is incomplete."""
        part = message.WhichOneof("kind")
        try:
            if not self._request.route:
                return await self._begin(message)
            if part in ("request_body", "request_trailers"):
                return await self._continue_request(part, message)
            if part == "response_headers":
                return [self._begin_response(message)]
            if part == "response_body":
                return self._continue_response(message.response_body)
            if part == "response_trailers":
                self._end()
                return [*self._held_back(), replies.unchanged(part)]
            raise WrongSetup(
                "the gateway sent a message that is out of place; check that it speaks ext_proc v3"
            )
        except Exception as error:
            if isinstance(error, WrongSetup) and _warnings.allows(str(error), time.monotonic()):
                log.error("%s", error)
            return [self._answer(response_to(error, self._request.path, proxied=True))]

    def close(self) -> None:
        """With response bodies off, this is the only sign that the response has ended."""
        self._request.drop_body()
        # A gateway closes the stream in the same way when the client leaves, so only a body can tell of that.
        is_whole = self._modes.response not in _AS_IT_COMES or self._status >= 400
        self._end(is_whole=bool(self._status) and is_whole)

    async def _begin(self, message: Message) -> Iterable[Message]:
        headers = reading.headers_of(message.request_headers)
        self._request = request = GatewayRequest(headers, reading.subset_of(message))
        self._modes = reading.modes_of(message)
        reading.check_setup(message, self._modes)
        reading.check_headers(headers)
        context = self._picker.admit(request)
        sees_response = self._modes.response in _AS_IT_COMES and not request.takes_only_destination
        context.sees_response = context.filters_response = sees_response
        if (length := headers.get("Content-Length", "")).isdecimal():
            self._bodies.check(0, int(length[:20]), self._max_body)
        if message.request_headers.end_of_stream:
            return await self._pick("request_headers")
        if self._modes.request == BodyMode.FULL_DUPLEX_STREAMED:
            return ()
        # A buffered body comes only after this reply. In case none comes, the headers are made safe already.
        return [replies.with_headers("request_headers", {}, self._picker.forbidden_headers(request))]

    async def _continue_request(self, part: str, message: Message) -> Iterable[Message]:
        is_buffered = self._modes.request == BodyMode.BUFFERED
        if self._is_picked:
            return [replies.unchanged(part)]  # the trailers after a buffered body
        if part == "request_trailers":
            if is_buffered:
                raise UnreadableRequest("the request has trailers and no body; send it without trailers")
            return await self._pick(part)
        if data := message.request_body.body:
            self._bodies.append(self._request, data, self._max_body)
        return await self._pick(part) if is_buffered or message.request_body.end_of_stream else ()

    async def _pick(self, last_part: str) -> Iterable[Message]:
        request, self._is_picked = self._request, True
        if "Content-Encoding" in request.headers and request.body:
            await self._bodies.decompress(request, self._max_body)
        leased = await self._picker.lease(request)
        if isinstance(leased, Response):
            return [self._answer(leased)]
        self._lease = leased
        pick = self._picker.pick(request, leased)
        if request.takes_only_destination:
            self._book_by_time(leased)
            return [replies.picked("request_headers", pick)]
        if self._modes.response == BodyMode.FULL_DUPLEX_STREAMED:
            self._rewrite = self._picker.response_rewrite(request, leased)
        if last_part == "request_headers":
            return [replies.picked(last_part, pick)]
        if self._modes.request == BodyMode.BUFFERED:
            return [replies.picked_buffered(pick)]
        return replies.picked_duplex(pick, has_trailers=last_part == "request_trailers")

    def _book_by_time(self, lease: Lease) -> None:
        """The gateway ends its call now, and the request has yet to run."""
        seconds = destination_only.likely_seconds(lease.request.body)
        lease.accept(streamed=False)
        asyncio.get_running_loop().call_later(seconds, lease.end, "unseen")
        self._lease = None
        self._end(status=200)

    def _begin_response(self, message: Message) -> Message:
        headers = reading.headers_of(message.response_headers)
        status = headers.get(":status", "")
        self._status = int(status) if len(status) == 3 and status.isdecimal() else 502
        is_stream = headers.get("Content-Type", "").startswith("text/event-stream")
        # The request went out as this lease had it, whichever endpoint has served it.
        if self._lease and self._lease.request.asks_for_usage and is_stream:
            self._usage_filter = UsageFilter(self._lease.worker)
        try:
            self._lease = self._lease and self._picker.follow(self._lease, reading.served_by(message))
        except RequestError:
            # The booking could not move, which is no reason to keep the client from its answer.
            self._lease = None
        self._request.drop_body()
        added = self._id_header()
        if lease := self._lease:
            if self._status < 400:
                lease.accept(streamed=is_stream)
            added |= naming_workers(lease)
            if lease.predicted_tokens is not None:
                added[PREDICTION_HEADER] = str(lease.predicted_tokens)
        if message.response_headers.end_of_stream:
            self._end()
        removed = [n.lower() for n in _OWN_HEADERS if n in headers and n not in added]
        if "Content-Encoding" in headers:
            self._rewrite = None
        if (self._usage_filter or self._rewrite) and "Content-Length" in headers:
            removed.append("content-length")
        return replies.with_headers("response_headers", added, removed)

    def _continue_response(self, piece: Message) -> Iterable[Message]:
        data = piece.body
        if self._lease and data:
            self._lease.received(data)
        if piece.end_of_stream:
            self._end()
        data = self._changed(data, last=piece.end_of_stream)
        if self._modes.response == BodyMode.FULL_DUPLEX_STREAMED:
            return replies.streamed("response_body", [data], last=piece.end_of_stream)
        return [
            replies.unchanged("response_body")
            if data == piece.body
            else replies.replaced("response_body", data)
        ]

    def _changed(self, data: bytes, *, last: bool) -> bytes:
        if usage_filter := self._usage_filter:
            data = usage_filter.feed(data) + (usage_filter.flush() if last else b"")
        return self._rewrite.rewritten(data, last=last) if self._rewrite else data

    def _held_back(self) -> Iterable[Message]:
        """What has yet to go out when trailers end the response. Only full duplex can send it."""
        is_duplex = self._modes.response == BodyMode.FULL_DUPLEX_STREAMED
        held = self._changed(b"", last=True) if is_duplex else b""
        return replies.streamed("response_body", [held], last=False) if held else ()

    def _answer(self, response: Response) -> Message:
        self._end(is_whole=False, status=response.status)
        self.is_over = True
        response.headers.update(self._id_header())
        return replies.immediate(response)

    def _id_header(self) -> dict[str, str]:
        context = self._request.context
        return {ID_HEADER: context.id} if context and context.id else {}

    def _end(self, *, is_whole: bool = True, status: int = 0) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self._lease:
            self._lease.end(outcome_of(self._status) if is_whole and self._status else "abandoned")
        core = self._picker.core
        status = status or self._status or CLIENT_LEFT
        if self._request.context:
            core.director.finish(self._request.context, status)
        else:
            core.metrics.request_seconds("other", status).observe(time.perf_counter() - self._started)
