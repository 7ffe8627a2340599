"""Rules for a gateway that takes only the destination from a picker, as NGINX Gateway Fabric does. No I/O.

It sends no path or method, discards every change to the request, and tells nothing of the response.
"""

from collections.abc import Collection

import msgspec

from kvbus.http.errors import Forbidden, InvalidRequest
from kvbus.router.frontend.engine_routes import EngineRoute
from kvbus.router.lease import Lease
from kvbus.upstream.apis import likely_path
from kvbus.upstream.parsing import Bytes, without_bom
from kvbus.upstream.request_body import RequestBody

ANY_ROUTE = EngineRoute("POST", "other", "passed")

_PROMPT_FIELDS = {"prompt", "messages", "input"}
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# A short guess is the safer one, as the engine's own report of its load takes over from a booking.
_USUAL_OUTPUT_TOKENS = 200
_OUTPUT_TOKENS_PER_SECOND = 50
_SECONDS_TO_FIRST_TOKEN = 1.0
_WHY = "this gateway discards a picker's changes to a request"


def route_of(body: Bytes) -> EngineRoute:
    """A body with no prompt goes to any worker of its model."""
    try:
        fields = msgspec.json.decode(without_bom(body), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return ANY_ROUTE
    return (
        EngineRoute("POST", likely_path(fields), "inference") if _PROMPT_FIELDS & fields.keys() else ANY_ROUTE
    )


def check_has_no_tenants(tenant_header: str | None) -> None:
    if tenant_header:
        raise Forbidden(f"{_WHY}, so tenants would share one cache; put `kvbus router` behind it instead")


def check_needs_no_change(lease: Lease, steering_headers: Collection[str]) -> None:
    """`steering_headers` are those of the client's that must not get past the gateway."""
    body = lease.request.body
    if steering_headers:
        raise InvalidRequest(f"{_WHY}; leave out the header {', '.join(sorted(steering_headers)):.200}")
    if hints := body.hints_to_drop(lease.worker):
        raise InvalidRequest(f"{_WHY}; leave out the engine hints in `{'`, `'.join(hints)}`")
    if body.is_renamed_for(lease.worker):
        raise InvalidRequest(f"{_WHY}; name the model and any adapter as the engine itself does")


def likely_seconds(body: RequestBody) -> float:
    """For how long to book a request whose end will not be seen."""
    limits = [limit for field in _LIMIT_FIELDS if type(limit := body.fields.get(field)) is int and limit >= 0]
    output_tokens = min([*limits, _USUAL_OUTPUT_TOKENS]) if body.api.by_cache else 0
    return _SECONDS_TO_FIRST_TOKEN + output_tokens / _OUTPUT_TOKENS_PER_SECOND
