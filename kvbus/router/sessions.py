"""Finds the name that a client has given its conversation. No I/O."""

from collections.abc import Mapping

import msgspec

from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.turns import keyed

# The first that a request has counts. Codex's sub-agents share a session, and each has a thread of its own.
_SESSION_HEADERS = (
    *("X-Claude-Code-Session-Id", "Thread-Id", "Session-Id", "Session_Id"),
    *("X-Session-Id", "X-Session-Affinity", "X-Dynamo-Session-Id"),
)
_SUB_AGENT_HEADER = "X-Claude-Code-Agent-Id"


def session_of(
    body: RequestBody, headers: Mapping[str, str], own_header: str | None, secret: bytes
) -> int | None:
    """A number for the request's session, which is the same in every router and differs for each tenant."""
    name: object = own_header and headers.get(own_header)
    if not name and (usual := next(filter(None, map(headers.get, _SESSION_HEADERS)), None)):
        name = [usual, headers.get(_SUB_AGENT_HEADER)]
    if not name and isinstance(cache_key := body.fields.get("prompt_cache_key"), str):
        name = cache_key
    if not name:
        return None
    return keyed([msgspec.json.encode(["session", name, body.model, body.adapter])], secret, body.salt)[0]
