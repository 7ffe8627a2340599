"""The engines that plugins add through the hook `kvbus_engine`."""

import difflib
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.plugins import Catalog, Plugins, check_defaults, check_name, installed_plugins
from kvbus.plugin.engine import Engine


class EngineCatalog(Catalog[Engine[Any]]):
    """The engines that these plugins add, each checked as it is loaded."""

    def __init__(self, plugins: Plugins) -> None:
        super().__init__(plugins, "kvbus_engine", _check_engine)

    def engine(self, name: str) -> Engine[Any]:
        """Return the engine with this name, ignoring case, or raise a KvbusError that says why not."""
        key = name.strip().lower()
        if key in self.added:
            return self.added[key]
        if key in self.refused:
            raise KvbusError(self.refused[key])
        if close := difflib.get_close_matches(key, self.added, n=1, cutoff=0.75):
            raise KvbusError(f"no plugin for the engine {name!r}; did you mean `{close[0]}`?")
        raise KvbusError(
            f"no plugin for the engine {name!r} (installed: {', '.join(sorted(self.added)) or 'none'}). "
            f"Install kvbus-{key} from a kvbus checkout: pip install './plugins/{key}[bridge]'"
        )


@cache
def installed() -> EngineCatalog:
    """Return the engines of the installed plugins, which are loaded on the first call."""
    return EngineCatalog(installed_plugins())


def _check_engine(engine: object, taken: Mapping[str, str]) -> tuple[str, Engine[Any]]:
    if not isinstance(engine, Engine):
        raise KvbusError(f"`kvbus_engine` gave {engine!r}; return an instance of a `kvbus.plugin.Engine`")
    class_name = type(engine).__name__
    name = check_name(engine, class_name)
    if name in taken:
        raise KvbusError(f"{taken[name]} already has the name {name}; pick another")
    options = getattr(engine, "options", None)
    if not (isinstance(options, type) and issubclass(options, msgspec.Struct)):
        raise KvbusError(f"set `{class_name}.options` to a subclass of `msgspec.Struct`")
    check_defaults(options, "a URL")
    return name, engine
