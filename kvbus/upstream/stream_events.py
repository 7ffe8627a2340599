"""Reads from a stream's events whether the engine has begun to answer, or has failed in spite of its 200."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from kvbus.http.client.exchange import Exchange
from kvbus.upstream.apis import Api
from kvbus.upstream.parsing import Bytes

_LONGEST_OPENING = 8 << 20  # bytes; opening events may repeat the request's instructions and tools
_LINE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":", b"\r")
_LAST_EVENTS = 3  # an error may be followed by the usage and by [DONE]
_ERROR_EVENTS = ("error", "response.failed")
# Anthropic's API and the Responses API name an error, where the others give its status.
_STATUS_BY_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}


class _Event(msgspec.Struct):
    """The fields of any API's events that matter here."""

    type: Any = None
    object: Any = None
    code: Any = None
    error: Any = None
    response: Any = None
    choices: Any = None

    def error_status(self, name: str = "") -> int | None:
        error = self.error or (self.response.get("error") if isinstance(self.response, dict) else None)
        if not (error or self.object == "error" or (self.type or name) in _ERROR_EVENTS):
            return None
        clues = (error.get("code"), error.get("type")) if isinstance(error, dict) else (self.code, self.type)
        for clue in map(str, clues):
            if len(clue) == 3 and "400" <= clue < "600" and clue.isdecimal():
                return int(clue)
            if clue in _STATUS_BY_NAME:
                return _STATUS_BY_NAME[clue]
        return 500

    def has_only_a_role(self) -> bool:
        match self.choices:
            case [{"delta": {"role": _, **output}} as choice]:
                return not (any(output.values()) or choice.get("finish_reason"))
        return False


_decode = msgspec.json.Decoder(_Event).decode


def _parsed(data: Bytes) -> _Event:
    try:
        return _decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return _Event()


class StreamStart:
    """Is given a response's body piece by piece, until it has a `status`. What is not a stream counts as output.

    Attributes:
        has_token: Whether the engine has computed the prompt. A chat's first chunk shows that, even with no text.
        status: 200 once there is output, an error's status if that came first, and None until either.
    """

    __slots__ = ("_api", "_line", "_name", "has_token", "status")

    def __init__(self, api: Api) -> None:
        self.has_token = False
        self.status: int | None = None
        self._api = api
        self._line = bytearray()  # what has come of it
        self._name = ""  # of the event to which that line belongs

    def add(self, piece: Bytes) -> None:
        line = self._line
        start = 0
        while not self.status and (end := piece.find(b"\n", start) + 1):
            line += piece[start:end]
            self._read_line()
            line.clear()
            start = end
        if not self.status:
            line += piece[start:]
            if len(line) > _LONGEST_OPENING or not any(
                each.startswith(line[: len(each)]) for each in _LINE_STARTS
            ):
                self._note_output()

    def _read_line(self) -> None:
        line = self._line
        if line.startswith(b"data:"):
            if self._name not in self._api.opening_events:
                self._read_event(_parsed(line[5:]))
        elif line.startswith(b"event:"):
            self._name = line[6:].strip().decode("latin-1")
        elif line.isspace():
            self._name = ""
        elif not line.startswith(_LINE_STARTS):
            self._note_output()

    def _read_event(self, event: _Event) -> None:
        if status := event.error_status(self._name):
            self.status = status
        elif event.has_only_a_role():
            self.has_token = True
        elif event.type not in self._api.opening_events:
            self._note_output()

    def _note_output(self) -> None:
        self.has_token = True
        self.status = 200


def error_at_end(end: Bytes) -> int | None:
    """The status of any error among a stream's last events."""
    if b'error"' in end or b'.failed"' in end:
        for event in (b"\n" + end).rsplit(b"\ndata:", _LAST_EVENTS)[1:]:
            if status := _parsed(event.partition(b"\n")[0]).error_status():
                return status
    return None


async def read_start(exchange: Exchange, api: Api, *, patience: float | None = None) -> int | None:
    """Wait for the first output, an error or the response's end, and return any error's status. Nothing is consumed.

    With `patience`, wait only that many seconds after the first bytes.
    """
    start = StreamStart(api)
    size = 0

    async def read_more() -> bool:
        nonlocal size
        has_ended = await exchange.read(size) is not None
        start.add(exchange.unread[size:])
        size = len(exchange.unread)
        return not (has_ended or start.status or size > _LONGEST_OPENING)

    if await read_more():
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while await read_more():
                    pass
    return None if start.status == 200 else start.status
