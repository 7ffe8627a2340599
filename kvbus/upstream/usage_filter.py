"""Gives a client the stream that it would have had, if the router had not asked the engine for usage. No I/O."""

import re

import msgspec

from kvbus.upstream.worker import EngineWorker

_EVENT = re.compile(rb"(?:[^\n]*+\n)+?\r?\n")  # some lines, and then an empty one
_LONGEST_HELD = 64 << 10  # bytes of an unfinished event; the one with the usage is far shorter


class _Choice(msgspec.Struct, gc=False):
    finish_reason: object = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, msgspec.Raw] | None = None
    error: object = None
    system_fingerprint: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class UsageFilter:
    """Takes the event with the usage out of one stream of a chat or a completion.

    Some engines put their `system_fingerprint` in a stream's last chunk alone. That is then the usage chunk, so it
    is put back in the chunks that finish a choice. Until a worker's fingerprint is known, such a chunk is held
    back for the next one.
    """

    __slots__ = ("_finish", "_is_unasked", "_unfinished", "_worker")

    def __init__(self, worker: EngineWorker) -> None:
        self._worker = worker
        self._unfinished = self._finish = b""
        self._is_unasked = False  # whether the engine is set to send usage whatever it is asked

    def may_change(self, events: bytes) -> bool:
        """A quick test of some whole events, which is false for nearly all those of a stream."""
        return b'"prompt_tokens"' in events or (
            self._worker.fingerprint != ""
            and (b'finish_reason":"' in events or b'finish_reason": "' in events)
        )

    def feed(self, data: bytes) -> bytes:
        """Take the next part of the stream, and return what to pass on now."""
        data = self._unfinished + data
        end = len(data) if data.endswith(b"\n\n") else _end_of_whole_events(data)
        events, self._unfinished = data[:end], data[end:]
        if self._finish or self.may_change(events):
            events = b"".join(map(self._edit, _EVENT.findall(events)))
        return events + self.flush() if len(self._unfinished) > _LONGEST_HELD else events

    def flush(self) -> bytes:
        """Return what is held back, once the stream has ended in any way."""
        held = self._finish + self._unfinished
        self._finish = self._unfinished = b""
        return held

    def _edit(self, event: bytes) -> bytes:
        held, self._finish = self._finish, b""
        if not (self.may_change(event) and event.startswith(b"data:")):
            return held + event
        try:
            chunk = _decode(event[len(b"data:") :])
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return held + event
        if chunk.usage and chunk.choices:
            self._is_unasked = True
        if self._is_unasked or chunk.error:
            return held + event
        if chunk.usage:
            self._worker.fingerprint = chunk.system_fingerprint or ""
            return self._with_fingerprint(held)
        if chunk.system_fingerprint or not any(choice.finish_reason for choice in chunk.choices or ()):
            return held + event
        if self._worker.fingerprint is None:
            self._finish = event
            return held
        return held + self._with_fingerprint(event)

    def _with_fingerprint(self, event: bytes) -> bytes:
        if not (event and self._worker.fingerprint):
            return event
        fields, _, end = event.rpartition(b"}")
        return b'%b,"system_fingerprint":%b}%b' % (fields, msgspec.json.encode(self._worker.fingerprint), end)


def _end_of_whole_events(data: bytes) -> int:
    end = max(data.rfind(b"\n\n") + 2, data.rfind(b"\n\r\n") + 3)
    return end if end > 2 else 0
