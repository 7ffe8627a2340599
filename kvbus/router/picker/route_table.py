"""Finds the engines' route that a gateway's request is for, under any prefix. No I/O."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from kvbus.http.errors import NotFound, WrongMethod
from kvbus.http.server.paths import PathTable
from kvbus.router.frontend.engine_routes import EngineRoute

_MOST_PREFIX_SEGMENTS = 32
# With one of these, a gateway or an engine could take the path to end sooner, or to lead somewhere else.
_MISLEADING = re.compile(r"[/\\?#;%\x00-\x20\x7f]|\A\.{0,2}\Z")


class RouteTable:
    """A gateway asks the picker before it strips a route's prefix, such as KServe's /NAMESPACE/NAME.

    So a path is known by its ending. Whatever the gateway strips, what the engine gets still has that ending, which
    none of its administrative routes has.
    """

    def __init__(self, routes: Iterable[EngineRoute]) -> None:
        by_path: dict[str, dict[str, EngineRoute]] = {}
        for route in routes:
            # The engines answer browsers' preflights, as it is their responses that the pages will read.
            preflight = EngineRoute("OPTIONS", route.path, "passed")
            is_plain = route.kind != "model"  # a model's name could hold a `..`, and so lead to any route
            by_path.setdefault(route.path, {"OPTIONS": preflight} if is_plain else {})[route.method] = route
        self._paths = PathTable(by_path)

    def find(self, method: str, path: str) -> tuple[EngineRoute, dict[str, str]]:
        """The route and the values of its parameters, or else a RequestError.

        The gateway sends the path on as the client wrote it, so the ending is matched with no escapes undone.
        """
        allowed: list[str] = []
        for ending in _endings(path):
            methods, parameters = self._paths.find(ending)
            if method in methods:
                _check_prefix(path.removesuffix(ending))
                return methods[method], parameters
            allowed = allowed or sorted(methods)
        if allowed:
            raise WrongMethod(allowed)
        raise NotFound("the picker does not pass this path on; an operator can add it with --client-route")


def _check_prefix(prefix: str) -> None:
    """Engines give their metrics for every path that begins with /metrics, whatever its ending or method."""
    if "/metrics" in unquote(prefix):
        raise NotFound(
            "a part of this path begins with `metrics`, and could lead to an engine's own; "
            "give the gateway's route another prefix"
        )


def _endings(path: str) -> Iterator[str]:
    """The path, and then what is left of it after each plain segment."""
    for _ in range(_MOST_PREFIX_SEGMENTS):
        yield path
        segment, slash, rest = path[1:].partition("/")
        if not (path.startswith("/") and slash) or _MISLEADING.search(unquote(segment).replace(" ", "_")):
            return
        path = slash + rest
