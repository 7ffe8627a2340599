"""Finds the installed plugins, and refuses a bad one in words meant for its author."""

import difflib
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import pluggy

from kvbus.errors import KvbusError
from kvbus.plugin.engine import Engine
from kvbus.replay import Scaler, scaling
from kvbus.selection import Policy, policy

hookimpl = pluggy.HookimplMarker("kvbus")
hookspec = pluggy.HookspecMarker("kvbus")
_NAME = r"[a-z][a-z0-9_-]*"
Kind = TypeVar("Kind", bound=msgspec.Struct)


class Hooks:
    @hookspec
    def kvbus_engine(self) -> Engine[Any]:
        """Return the engine that this plugin adds."""
        raise NotImplementedError

    @hookspec
    def kvbus_policy(self) -> type[Policy]:
        """Return the selection policy that this plugin adds."""
        raise NotImplementedError

    @hookspec
    def kvbus_scaler(self) -> type[Scaler]:
        """Return the scaler that this plugin adds to `kvbus replay`."""
        raise NotImplementedError


class Installed(NamedTuple):
    engine: Engine[Any]
    package: str


class Added(NamedTuple, Generic[Kind]):
    kind: type[Kind]
    package: str


class Registry:
    def __init__(self) -> None:
        self.engines: dict[str, Installed] = {}
        self.policies: dict[str, Added[Policy]] = {}
        self.scalers: dict[str, Added[Scaler]] = {}
        self.refused: dict[str, str] = {}  # by entry point. One bad plugin must not stop the others
        self._manager = pluggy.PluginManager("kvbus")
        self._manager.add_hookspecs(Hooks)

    def load_installed(self) -> None:
        for point in entry_points(group="kvbus"):
            package = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
            try:
                plugin = point.load()
            except Exception as error:
                self.refused[point.name] = f"plugin {package} cannot be imported ({error!r}); reinstall it"
            else:
                self.register(plugin, point.name, package)

    def register(self, plugin: object, name: str, package: str) -> None:
        try:
            self._manager.register(plugin, f"{name} ({package})")
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                raise KvbusError("it has no hook; define `kvbus_engine()` under `@kvbus.plugin.hookimpl`")
            engines = [self._checked(engine) for engine in self._given(plugin, "kvbus_engine")]
            policies = [
                _checked_kind(kind, Policy, "costs", policy.BUILT_IN | self.policies)
                for kind in self._given(plugin, "kvbus_policy")
            ]
            scalers = [
                _checked_kind(kind, Scaler, "workers", {"none": None, **scaling.BUILT_IN, **self.scalers})
                for kind in self._given(plugin, "kvbus_scaler")
            ]
            self.engines |= {engine.name: Installed(engine, package) for engine in engines}
            self.policies |= {kind.name: Added(kind, package) for kind in policies}
            self.scalers |= {kind.name: Added(kind, package) for kind in scalers}
        except Exception as error:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            misspelt = isinstance(error, pluggy.PluginValidationError)
            advice = (
                "; the hook is `kvbus_engine()`, `kvbus_policy()` or `kvbus_scaler()`" if misspelt else ""
            )
            self.refused[name] = f"plugin {package} is refused: {' '.join(str(error).split())}{advice}"

    def _given(self, plugin: object, hook: str) -> list[object]:
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        return [one.function() for one in implementations if one.plugin is plugin]

    def _checked(self, engine: object) -> Engine[Any]:
        if not isinstance(engine, Engine):
            raise KvbusError(f"`kvbus_engine` gave {engine!r}; return an instance of a `kvbus.plugin.Engine`")
        kind = type(engine).__name__
        if not re.fullmatch(_NAME, str(getattr(engine, "name", ""))):
            raise KvbusError(f"set `{kind}.name` to a word in lower case, as users will type it")
        if engine.name in self.engines:
            raise KvbusError(
                f"{self.engines[engine.name].package} already has the name {engine.name}; pick another"
            )
        options = getattr(engine, "options", None)
        if not (isinstance(options, type) and issubclass(options, msgspec.Struct)):
            raise KvbusError(f"set `{kind}.options` to a subclass of `msgspec.Struct`")
        if required := [field.name for field in msgspec.structs.fields(options) if field.required]:
            raise KvbusError(f"give the option `{required[0]}` a default, so that a URL is enough")
        return engine

    def engine(self, name: str) -> Engine[Any]:
        key = name.strip().lower()
        if key in self.engines:
            return self.engines[key].engine
        if key in self.refused:
            raise KvbusError(self.refused[key])
        if close := difflib.get_close_matches(key, self.engines, n=1, cutoff=0.75):
            raise KvbusError(f"no plugin for the engine {name!r}; did you mean `{close[0]}`?")
        raise KvbusError(
            f"no plugin for the engine {name!r} (installed: {', '.join(sorted(self.engines)) or 'none'}). "
            f"Install kvbus-{key} from a kvbus checkout: pip install ./plugins/{key}"
        )


def _checked_kind(kind: object, base: type[Kind], method: str, taken: Mapping[str, object]) -> type[Kind]:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise KvbusError(f"its hook gave {kind!r}; return a subclass of `{base.__name__}`, not an instance")
    name = str(getattr(kind, "name", ""))
    if not re.fullmatch(_NAME, name):
        raise KvbusError(f"set `{kind.__name__}.name` to a word in lower case, as users will type it")
    if name in taken:
        raise KvbusError(f"another {base.__name__.lower()} already has the name {name}; pick another")
    if getattr(kind, method) is getattr(base, method):
        raise KvbusError(f"define `{kind.__name__}.{method}`")
    if required := [field.name for field in msgspec.structs.fields(kind) if field.required]:
        raise KvbusError(f"give the option `{required[0]}` a default, so that the name is enough")
    return kind


@cache
def installed() -> Registry:
    registry = Registry()
    registry.load_installed()
    return registry
