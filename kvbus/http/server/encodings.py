"""Undoes a body's Content-Encoding in small steps, because a few bytes can swell to any size. No I/O."""

import sys
import zlib
from collections.abc import Iterator

from kvbus.http.errors import UnknownEncoding, UnreadableRequest

_STEP = 1 << 20  # bytes
_MOST_MEMBERS = 4096  # of a gzip or zstd body; each copies a step's bytes, even if it is empty
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_ZSTD_WINDOW_BITS = (
    23  # RFC 9659's limit for HTTP. The decoder takes that much memory, whatever the body's size
)
_DAMAGED = "the body does not agree with its headers; check Content-Encoding"


def decompressed(packed: memoryview, encoding: str) -> Iterator[bytes]:
    """The body in pieces of at most 1 MiB, some of which may be empty. A bad one is a RequestError."""
    if encoding == "zstd":
        return _from_zstd(packed)
    if encoding not in _WINDOW_BITS:
        raise UnknownEncoding("the router cannot undo this Content-Encoding; use gzip, zstd, or none")
    has_no_header = (
        encoding == "deflate" and packed[0] & 0x0F != zlib.DEFLATED
    )  # some clients leave out zlib's
    return _from_zlib(packed, -_WINDOW_BITS[encoding] if has_no_header else _WINDOW_BITS[encoding])


def _from_zlib(packed: memoryview, bits: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(bits)
    members = 1
    try:
        for start in range(0, len(packed), _STEP):
            rest: bytes | memoryview = packed[start : start + _STEP]
            data = b""
            while rest or (data and not inflater.eof):
                if inflater.eof:  # gzip may have several members, one after another
                    members = _one_more(members)
                    inflater = zlib.decompressobj(bits)
                yield (data := inflater.decompress(rest, _STEP))
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error:
        raise UnreadableRequest(_DAMAGED) from None
    if not inflater.eof:
        raise UnreadableRequest(_DAMAGED)


def _from_zstd(packed: memoryview) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
    decoder = zstd.ZstdDecompressor(options=options)
    frames = 1
    try:
        for start in range(0, len(packed), _STEP):
            rest: bytes | memoryview = packed[start : start + _STEP]
            while rest or not (decoder.eof or decoder.needs_input):
                if decoder.eof:
                    frames = _one_more(frames)
                    decoder = zstd.ZstdDecompressor(options=options)
                yield decoder.decompress(rest, _STEP)
                rest = decoder.unused_data if decoder.eof else b""
    except zstd.ZstdError:
        raise UnreadableRequest(f"{_DAMAGED}, and keep zstd's window within 8 MiB") from None
    if not decoder.eof:
        raise UnreadableRequest(_DAMAGED)


def _one_more(members: int) -> int:
    if members == _MOST_MEMBERS:
        raise UnreadableRequest("the body has too many gzip members or zstd frames; compress it as one")
    return members + 1
