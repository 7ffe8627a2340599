"""Bounds the memory that request bodies take, each alone and all together."""

import asyncio

from kvbus.http.errors import BodyTooLarge, Overloaded
from kvbus.http.server.encodings import decompressed
from kvbus.http.server.messages import HeldRequest

_SMALL_BODY = 1 << 20


def _size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size and size % (1 << 20) == 0 else f"{size} bytes"


class BodyBudget:
    """Counts the bytes of the bodies in memory. Bytes count when they arrive, not when they are announced."""

    def __init__(self, most: int) -> None:
        self.most, self.held = most, 0

    def check(self, size: int, more: int, limit: int) -> None:
        """Raise a RequestError unless a body of `size` bytes may grow by `more`."""
        if size + more > limit:
            raise BodyTooLarge(f"the body is over the limit of {_size_text(limit)}; send a shorter prompt")
        self._check_room(size, more)

    def _check_room(self, size: int, more: int) -> None:
        if not more:  # a health check must be answered even while one large body takes all the room
            return
        # Large bodies leave an eighth free, so that they cannot shut ordinary requests out. One alone always fits.
        room = self.most if size + more <= _SMALL_BODY else self.most - self.most // 8
        if self.held + more > room and self.held > size:
            raise Overloaded("the router holds as many bytes of requests as it may; try again shortly")

    def append(self, request: HeldRequest, data: bytes, limit: int) -> None:
        """Add to a request's body, or raise a RequestError. `drop_body` gives the bytes back."""
        self.check(len(request.body), len(data), limit)
        if not request.body:
            request.body = data
        else:
            body = request.body if isinstance(request.body, bytearray) else bytearray(request.body)
            body += data
            request.body = body
        self._take(request, len(data))

    def hold_parsed(self, request: HeldRequest, size: int) -> None:
        """Count what a body takes once it is parsed too, or raise a RequestError."""
        self._check_room(request.held_bytes, size)
        self._take(request, size)

    async def decompress(self, request: HeldRequest, limit: int) -> None:
        """Undo the body's Content-Encoding. Other requests get their turn between its pieces."""
        encoding = request.headers["Content-Encoding"].strip().lower()
        if encoding in ("", "identity"):
            return
        pieces = decompressed(memoryview(request.body), encoding)
        request.drop_body()
        for piece in pieces:
            self.append(request, piece, limit)
            await asyncio.sleep(0)

    def _take(self, request: HeldRequest, size: int) -> None:
        self.held += size
        request.held_bytes += size
        request.on_body_dropped = self._give_back

    def _give_back(self, request: HeldRequest) -> None:
        self.held -= request.held_bytes
        request.held_bytes = 0
