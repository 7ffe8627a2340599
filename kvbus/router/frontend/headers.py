"""Which headers pass between a client and an engine, and which the router adds. No I/O."""

from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote
from uuid import uuid4

from multidict import CIMultiDict

from kvbus.http.server.messages import Request
from kvbus.router.lease import Lease

WORKER_HEADER = "X-Kvbus-Worker"
PREDICTION_HEADER = "X-Kvbus-Predicted-Tokens"
PREFILL_WORKER_HEADER = "X-Kvbus-Prefill-Worker"
PREFILL_HIT_HEADER = "X-Kvbus-Prefill-Cached-Tokens"
TOKEN_HEADER = "X-Kvbus-Token"
ID_HEADER = "X-Request-Id"
KEY_HEADERS = ("Authorization", "X-Api-Key")  # those of OpenAI's and of Anthropic's clients


def _names(*names: str) -> frozenset[str]:
    return frozenset(name.lower() for name in names)


_HOP_BY_HOP = _names(
    "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection"
)
_HOP_BY_HOP |= _names("TE", "Trailer", "Transfer-Encoding", "Upgrade")
# The router has read and decompressed the body, so the headers that described it are no longer true.
_NOT_FOR_ENGINES = _HOP_BY_HOP | _names("Host", "Expect", "Content-Length", "Content-Encoding")
_NOT_FOR_ENGINES |= _names(TOKEN_HEADER, WORKER_HEADER)
_NOR_KEYS = _NOT_FOR_ENGINES | _names(*KEY_HEADERS)
# The router answers preflights, so the rule on origins has to be its own.
_NOT_FOR_CLIENTS = _HOP_BY_HOP | _names("Access-Control-Allow-Origin", "Access-Control-Allow-Credentials")
_NOT_FOR_CLIENTS |= _names(PREDICTION_HEADER, PREFILL_WORKER_HEADER, PREFILL_HIT_HEADER)


def give_id(headers: CIMultiDict[str]) -> str:
    """Give a request an id unless its client has, and return it. The engine and the client should both get it too."""
    headers[ID_HEADER] = request_id = headers.get(ID_HEADER) or uuid4().hex
    return request_id


def for_engine(headers: CIMultiDict[str], version: str, *, without_keys: bool) -> CIMultiDict[str]:
    """The headers of a client's request in this version of HTTP, as an engine may see them."""
    return _passed_on(headers, _NOR_KEYS if without_keys else _NOT_FOR_ENGINES, version)


def for_client(headers: CIMultiDict[str], lease: Lease) -> CIMultiDict[str]:
    passed = _passed_on(headers, _NOT_FOR_CLIENTS, "1.1")
    passed.update(naming_workers(lease))
    if lease.predicted_tokens is not None:
        passed[PREDICTION_HEADER] = str(lease.predicted_tokens)
    if lease.prefill and lease.request.reported_tokens is not None:
        passed[PREFILL_HIT_HEADER] = str(lease.request.reported_tokens)
    return passed


def naming_workers(lease: Lease) -> dict[str, str]:
    named = {WORKER_HEADER: header_text(lease.worker.name)}
    return named | {PREFILL_WORKER_HEADER: header_text(lease.prefill.worker.name)} if lease.prefill else named


def target(request: Request) -> str:
    """The path and query to ask an engine for."""
    return quote(request.path, safe="/:") + request.query


@lru_cache(8192)
def header_text(name: str) -> str:
    """A worker's name is an operator's text, so anything that is unsafe in a header is percent-encoded."""
    return quote(name, safe="/:[]@", errors="replace")


def _passed_on(headers: CIMultiDict[str], dropped: frozenset[str], version: str) -> CIMultiDict[str]:
    # Every Connection line names more headers that are for this hop alone (RFC 9110, 7.6.1).
    lines: Iterable[str] = headers.getall("Connection", ())
    if lines:
        dropped |= {name.strip().lower() for line in lines for name in line.split(",")}
    passed = CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])
    passed["Via"] = ", ".join([*passed.getall("Via", ()), f"{version} kvbus"])
    return passed
