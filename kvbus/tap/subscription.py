"""What a tap still owes one reader. This module does no I/O, and is given the time."""

from collections import deque
from collections.abc import Iterator

from . import protocol

MOST_WAITING_BYTES = 64 << 20
_MESSAGE_OVERHEAD = 64  # bytes that even an empty message takes while it waits


class Subscription:
    """A snapshot, and then every batch of events that was published after it was taken.

    The engine's thread calls `begin` and `add`, and the server's thread calls the rest. They share only deques, and
    values that one of them writes at a time, so there is no lock for the engine to wait on.

    Attributes:
        is_over: Whether the reader must be dropped, and start again if it can.
    """

    def __init__(self, now: float) -> None:
        self.is_over = False
        self._has_begun = False
        self._snapshot: Iterator[bytes | None] | None = None
        self._waiting: deque[bytes | None] = deque()  # None marks the end of the snapshot
        self._added_bytes = 0
        self._taken_bytes = 0
        self._is_current = False
        self._sent = 0
        self._unacknowledged: deque[int] = deque()  # the size of each message
        self._unacknowledged_bytes = 0
        self._heard_at = now
        self._sent_at = now

    def begin(self, snapshot: Iterator[bytes | None]) -> None:
        self._snapshot = snapshot
        self._has_begun = True

    def add(self, payload: bytes) -> None:
        if self.is_over or not self._has_begun:
            return
        if self._added_bytes - self._taken_bytes > MOST_WAITING_BYTES:
            self.is_over = True
            return
        self._added_bytes += len(payload) + _MESSAGE_OVERHEAD
        self._waiting.append(payload)

    def acknowledge(self, handled: int, now: float) -> None:
        self._heard_at = now
        while self._unacknowledged and self._sent - len(self._unacknowledged) < handled:
            self._unacknowledged_bytes -= self._unacknowledged.popleft()

    @property
    def has_work(self) -> bool:
        """Whether there is more to send, and the reader has room for it."""
        return (
            bool(self._snapshot or self._waiting)
            and len(self._unacknowledged) < protocol.WINDOW_MESSAGES
            and self._unacknowledged_bytes < protocol.WINDOW_BYTES
        )

    def messages(self, now: float) -> Iterator[list[bytes]]:
        """The frames of each message that is due. A snapshot takes only one step in each call."""
        if now - self._heard_at > protocol.LONGEST_SILENCE:
            self.is_over = True
            return
        if self._snapshot and self.has_work:
            try:
                if part := next(self._snapshot):
                    yield self._numbered(protocol.SNAPSHOT, part, now)
            except StopIteration:
                self._snapshot = None
                self._waiting.append(None)
        # The count is read first. If it is above 0, the engine's thread has already set any snapshot.
        for _ in range(len(self._waiting)):
            if self._snapshot or not self.has_work:
                break
            if (payload := self._waiting.popleft()) is None:
                self._is_current = True
                yield self._heartbeat(now)
            else:
                self._taken_bytes += len(payload) + _MESSAGE_OVERHEAD
                yield self._numbered(protocol.EVENTS, payload, now)
        if now - self._sent_at >= protocol.HEARTBEAT:
            yield self._heartbeat(now)

    def _numbered(self, kind: bytes, payload: bytes, now: float) -> list[bytes]:
        frames = [kind, self._sent.to_bytes(8, "big"), payload]
        self._sent += 1
        self._sent_at = now
        self._unacknowledged.append(len(payload))
        self._unacknowledged_bytes += len(payload)
        return frames

    def _heartbeat(self, now: float) -> list[bytes]:
        self._sent_at = now
        return [protocol.CURRENT if self._is_current else protocol.BUSY, self._sent.to_bytes(8, "big"), b""]
