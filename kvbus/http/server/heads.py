"""The rules that a request's head must meet, and the refusal for one that the parser cannot read. No I/O."""

import re

import httptools
from multidict import CIMultiDict

from kvbus.http.errors import HeadersTooLarge, RequestError, TargetTooLong, UnreadableRequest, Unsupported

LARGEST_HEAD = 64 << 10

_HOST = re.compile(r"(\[[\w:.%~-]+\]|[\w.~%!$&'()*+;=-]*)(:[0-9]*)?")
_REQUEST_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]+ \S+ HTTP/1\.[01]\r?\n")
_HTTP_2_PREFACE = b"PRI * HTTP/2"


def too_large(target: bytes) -> RequestError:
    if len(target) > LARGEST_HEAD // 2:
        return TargetTooLong("the request's URL and headers are over 64 KiB; send a shorter URL")
    return HeadersTooLarge("the request's headers are over 64 KiB; send fewer or shorter ones")


def check(version: str, headers: CIMultiDict[str]) -> None:
    """Raise a RequestError for what RFC 9112 has a server refuse, and the parser lets through."""
    hosts = headers.getall("Host", ())
    if len(hosts) > 1 or not (_HOST.fullmatch(hosts[0]) if hosts else version != "1.1"):
        raise UnreadableRequest(
            "the request must have one Host header, with a host and perhaps a port; send one"
        )
    if ",".join(headers.getall("Transfer-Encoding", ["chunked"])).lower() != "chunked":
        raise Unsupported(
            "the only Transfer-Encoding that the router reads is chunked; compress with Content-Encoding"
        )


def refusal_for(error: Exception, data: bytes) -> RequestError:
    """`data` is what the parser was reading. Its own reasons are fixed texts, which never quote the request."""
    for each in (error, error.__context__):  # the parser wraps what its callbacks raise
        if isinstance(each, RequestError):
            return type(each)(str(each))
    if data.startswith(_HTTP_2_PREFACE):
        return UnreadableRequest("this port speaks neither HTTP/2 nor gRPC; send HTTP/1.1")
    if isinstance(error, httptools.HttpParserInvalidMethodError) and _REQUEST_LINE.match(data):
        return Unsupported("the router does not know this method; see /openapi.json")
    is_url = isinstance(error, httptools.HttpParserInvalidURLError | httptools.HttpParserCallbackError)
    reason = "its URL or its length cannot be read" if is_url else error
    return UnreadableRequest(f"the request is not valid HTTP ({reason}); send HTTP/1.1")
