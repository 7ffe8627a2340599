"""A subscriber's side of ZMTP 3.0, which is ZMQ's wire protocol, with no security. It does no I/O."""

from typing import TypeAlias

Run: TypeAlias = list[list[bytes]]  # messages that have arrived together, each as its frames

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
LARGEST_MESSAGE = 128 << 20

_MORE, _LONG, _COMMAND = 1, 2, 4  # a frame's flags
_MOST_FRAMES = 1024  # in one message
_SOCKET_TYPE = b"\x0bSocket-Type"
_PUBLISHERS = (_SOCKET_TYPE + b"\0\0\0\x03PUB", _SOCKET_TYPE + b"\0\0\0\x04XPUB")


class ProtocolError(ValueError):
    """The other end is not a ZMQ publisher, or has sent a message that is too large."""


def announces_publisher(ready: bytes) -> bool:
    """Whether this body of a READY command is from a PUB or XPUB socket."""
    return any(kind.lower() in ready.lower() for kind in _PUBLISHERS)


class Subscription:
    """One connection to a publisher. Give `receive` each piece that arrives, and send whatever is in `to_send`.

    Attributes:
        is_ready: Whether the handshake is over.
    """

    def __init__(self, topic: bytes) -> None:
        self.to_send = GREETING + _frame(_COMMAND, b"\x05READY" + _SOCKET_TYPE + b"\0\0\0\x03SUB")
        self.is_ready = False
        self._topic = topic
        self._is_greeted = False
        self._frames: list[bytes] = []  # of the message that has begun
        self._unread = bytearray()  # the start of the greeting, or of a frame
        self._needed = len(GREETING)  # the length that it must reach to be worth looking at again

    def receive(self, data: bytes) -> Run:
        """Return the frames of each message that `data` completes. Raises ProtocolError."""
        if self._unread or not self._is_greeted:
            self._unread += data
            if len(self._unread) < self._needed:
                return []
            data, self._unread = bytes(self._unread), bytearray()
        at, end = 0 if self._is_greeted else self._read_greeting(data), len(data)
        messages, frames = [], self._frames
        while at < end:
            flags = data[at]
            if flags & _LONG:
                start = at + 9
                stop = start + int.from_bytes(data[at + 1 : start]) if start <= end else start
            else:
                start = at + 2
                stop = start + data[at + 1] if start <= end else start
            if stop > end:
                self._unread += data[at:]
                self._needed = stop - at
                break
            at = stop
            if flags & _COMMAND or not self.is_ready:
                self._obey(flags, data[start:stop])
                continue
            frames.append(data[start:stop])
            if not flags & _MORE:
                messages.append(frames)
                frames = []
        self._frames = frames
        if frames or self._unread:
            size = sum(map(len, frames)) + (self._needed if self._unread else 0)
            if size > LARGEST_MESSAGE or len(frames) > _MOST_FRAMES:
                raise ProtocolError("a message is too large")
        return messages

    def _read_greeting(self, data: bytes) -> int:
        if data[0] != 0xFF or not data[9] & 1 or data[10] < 3 or data[12:32] != GREETING[12:32]:
            raise ProtocolError("it does not speak ZMTP 3 without security")
        self._is_greeted = True
        return len(GREETING)

    def _obey(self, flags: int, command: bytes) -> None:
        if not self.is_ready:
            if not (flags & _COMMAND and command.startswith(b"\x05READY") and announces_publisher(command)):
                raise ProtocolError("it is not a publisher")
            self.is_ready = True
            self.to_send += _frame(0, b"\x01" + self._topic)
        elif command.startswith(b"\x04PING") and not self.to_send:  # any traffic will do as its answer
            self.to_send = _frame(_COMMAND, b"\x04PONG" + command[7:23])


def _frame(flags: int, body: bytes) -> bytes:
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return bytes([flags | _LONG]) + len(body).to_bytes(8) + body
