"""Lets the listed web pages, and no others, call the clients' routes. No I/O."""

import re
from collections.abc import Mapping, Sequence

from kvbus.base.errors import KvbusError
from kvbus.http.errors import Forbidden

_EXPOSED = (
    "X-Kvbus-Worker, X-Kvbus-Predicted-Tokens, X-Kvbus-Prefill-Worker, X-Kvbus-Prefill-Cached-Tokens, "
    "X-Request-Id, Retry-After"
)


class Cors:
    """`origins` are those of the pages that may. A star allows any."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {_as_browsers_send(origin) for origin in origins}

    def lists_host(self, host: str) -> bool:
        """Whether a listed origin has this host and port. A page's GET to its own origin has no Origin."""
        return "*" in self._origins or any(origin.endswith(f"://{host.lower()}") for origin in self._origins)

    def check(self, origin: str) -> None:
        """Raise Forbidden unless the origin is listed.

        To leave a response's headers out would not do, as a browser sends a POST of `text/plain` without asking.
        """
        if "*" not in self._origins and origin.lower() not in self._origins:
            raise Forbidden("web pages of this Origin may not call the engines; list it with --cors-origin")

    def headers(self, request_headers: Mapping[str, str]) -> dict[str, str]:
        """Check a request, or its preflight, that has an Origin, and return the headers for its response."""
        self.check(origin := request_headers["Origin"])
        if "*" in self._origins:
            headers = {"Access-Control-Allow-Origin": "*"}
        else:
            headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        if not (method := request_headers.get("Access-Control-Request-Method")):
            return headers | {"Access-Control-Expose-Headers": _EXPOSED}
        return headers | {
            "Access-Control-Allow-Methods": method,
            "Access-Control-Allow-Headers": request_headers.get("Access-Control-Request-Headers", "*"),
            "Access-Control-Max-Age": "600",
        }


def _as_browsers_send(given: str) -> str:
    """Origins are compared as text, so one in any other form would shut its page out with no word of why."""
    origin = given.strip().lower().rstrip("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise KvbusError(
            f"--cors-origin {given!r} is not an origin; write it like https://app.example, with no path or "
            "wildcard, and repeat the option for more"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
