"""Finds a request's route by its path. In a route's path, a parameter is {name} or {name:pattern}."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Generic, TypeVar

_Entry = TypeVar("_Entry")


class PathTable(Generic[_Entry]):
    """Finds a request's path among routes' paths, each of which has an entry for each method."""

    def __init__(self, by_path: Mapping[str, Mapping[str, _Entry]]) -> None:
        self._plain = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns = {_pattern(path): methods for path, methods in by_path.items() if "{" in path}

    def find(self, path: str) -> tuple[Mapping[str, _Entry], dict[str, str]]:
        """The path's entries by method, and the values of its parameters. Both are empty for an unknown path."""
        if methods := self._plain.get(path):
            return methods, {}
        for pattern, methods in self._patterns.items():
            if found := pattern.fullmatch(path):
                return methods, found.groupdict()
        return {}, {}


def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{(\w+)(?::([^}]+))?\}", lambda p: f"(?P<{p[1]}>{p[2] or '[^/]+'})", path))


@cache
def without_patterns(path: str) -> str:
    """A route's path as metrics and documents show it, with only the names of its parameters."""
    return re.sub(r":[^}]*\}", "}", path)
