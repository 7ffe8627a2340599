"""Lets web pages call the clients' routes. No I/O."""

from collections.abc import Mapping, Sequence

_EXPOSED = "X-Kvbus-Worker, X-Kvbus-Predicted-Tokens, X-Request-Id, Retry-After"


class Cors:
    """`origins` are those of the pages that may. A star allows any, as engines do by default."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def headers(self, request_headers: Mapping[str, str]) -> dict[str, str]:
        """The headers for the response to a request, or to its preflight, that has an Origin."""
        origin = request_headers["Origin"]
        if "*" in self._origins:
            headers = {"Access-Control-Allow-Origin": "*"}
        elif origin.lower() in self._origins:
            headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        else:
            return {"Vary": "Origin"}
        if not (method := request_headers.get("Access-Control-Request-Method")):
            return headers | {"Access-Control-Expose-Headers": _EXPOSED}
        return headers | {
            "Access-Control-Allow-Methods": method,
            "Access-Control-Allow-Headers": request_headers.get("Access-Control-Request-Headers", "*"),
            "Access-Control-Max-Age": "600",
        }
