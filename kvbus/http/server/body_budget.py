"""Bounds the memory that request bodies take, each alone and all together."""

import asyncio
import zlib
from functools import partial

from kvbus.http.errors import BodyTooLarge, Overloaded, UnreadableRequest
from kvbus.http.server.messages import HeldRequest

_SMALL_BODY = 1 << 20
_INFLATE_STEP = 1 << 20  # bytes in one turn of the event loop
_MOST_MEMBERS = 4096  # of a gzip body; each copies a step's bytes, even if it is empty
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}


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
        self.held += len(data)
        request.on_body_dropped = partial(self._give_back, len(request.body))

    async def decompress(self, request: HeldRequest, limit: int) -> None:
        """Undo the body's Content-Encoding. It goes in steps, because a few bytes can swell to any size."""
        encoding = request.headers["Content-Encoding"].strip().lower()
        if encoding in ("", "identity"):
            return
        if encoding not in _WINDOW_BITS:
            raise UnreadableRequest("the router cannot undo this Content-Encoding; use gzip, or none")
        packed, bits = memoryview(request.body), _WINDOW_BITS[encoding]
        if encoding == "deflate" and packed[0] & 0x0F != zlib.DEFLATED:
            bits = -bits  # some clients leave out zlib's header
        inflater, members = zlib.decompressobj(bits), 1
        request.drop_body()
        try:
            for start in range(0, len(packed), _INFLATE_STEP):
                rest: bytes | memoryview = packed[start : start + _INFLATE_STEP]
                data = b""
                while rest or (data and not inflater.eof):
                    if inflater.eof:  # gzip may have several members, one after another
                        if (members := members + 1) > _MOST_MEMBERS:
                            raise UnreadableRequest("the body has too many gzip members; compress it as one")
                        inflater = zlib.decompressobj(bits)
                    self.append(request, data := inflater.decompress(rest, _INFLATE_STEP), limit)
                    rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    await asyncio.sleep(0)
        except zlib.error:
            pass
        if not inflater.eof:
            raise UnreadableRequest("the body does not agree with its headers; check Content-Encoding")

    def _give_back(self, size: int) -> None:
        self.held -= size
