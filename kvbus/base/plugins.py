"""Loads the installed plugins, and calls their hooks.

This module knows the hooks only by name. The package that uses a hook builds a `Catalog` of it, with its
own check of what a plugin returns. A bad plugin is refused in words meant for its author, and never stops
the others.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Generic, NamedTuple, TypeVar

import msgspec
import pluggy

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place

hookimpl = pluggy.HookimplMarker("kvbus")
"""Marks a plugin's `kvbus_engine`, `kvbus_policy` or `kvbus_scaler` function as a hook."""

_hookspec = pluggy.HookspecMarker("kvbus")

Value = TypeVar("Value")
NamedStruct = TypeVar("NamedStruct", bound=msgspec.Struct)


class _Hooks:
    @_hookspec
    def kvbus_engine(self) -> object:
        """Return the `kvbus.plugin.Engine` instance that this plugin adds."""

    @_hookspec
    def kvbus_policy(self) -> object:
        """Return the `kvbus.selection.Policy` subclass that this plugin adds."""

    @_hookspec
    def kvbus_scaler(self) -> object:
        """Return the `kvbus.replay.Scaler` subclass that this plugin adds."""


class _PluginPackage(NamedTuple):
    entry_point: str
    package: str  # its name and version


class Plugins:
    """The plugins that could be imported and whose hooks have known names."""

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}  # the reason, by entry point
        self._packages: dict[str, _PluginPackage] = {}  # by the plugin's name in pluggy
        self._manager = pluggy.PluginManager("kvbus")
        self._manager.add_hookspecs(_Hooks)

    def register(self, plugin: object, entry_point: str, package: str) -> None:
        name = f"{entry_point} ({package})"
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                raise KvbusError("it has no hook; define `kvbus_engine()` under `@kvbus.plugin.hookimpl`")
            self._packages[name] = _PluginPackage(entry_point, package)
        except Exception as error:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            self.refused[entry_point] = _refusal(package, error)
            if isinstance(error, pluggy.PluginValidationError):
                advice = "; the hook is `kvbus_engine()`, `kvbus_policy()` or `kvbus_scaler()`"
                self.refused[entry_point] += advice

    def implementations(self, hook: str) -> Iterator[tuple[Callable[[], object], _PluginPackage]]:
        for each in getattr(self._manager.hook, hook).get_hookimpls():
            yield each.function, self._packages[each.plugin_name]


@cache
def installed_plugins() -> Plugins:
    """The plugins in the entry-point group `kvbus`. They are imported on the first call."""
    plugins = Plugins()
    for point in entry_points(group="kvbus"):
        package = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
        try:
            plugin = point.load()
        except Exception as error:
            # A plugin that also runs inside its engine keeps the bridge's dependencies in an extra.
            extras = (point.dist and point.dist.metadata.get_all("Provides-Extra")) or ()
            how = (
                f" with its extra: pip install './plugins/{point.name}[bridge]'" if "bridge" in extras else ""
            )
            plugins.refused[point.name] = (
                f"plugin {package} cannot be imported: {_cause(error)}; reinstall it{how}"
            )
        else:
            plugins.register(plugin, point.name, package)
    return plugins


class Catalog(Generic[Value]):
    """What the plugins add through one hook, by the names that users type.

    `check` is given what a hook returned, and the package of each name that is already taken. It returns
    the name and the value, or raises an error that tells the plugin's author what to change.
    """

    def __init__(
        self, plugins: Plugins, hook: str, check: Callable[[object, Mapping[str, str]], tuple[str, Value]]
    ) -> None:
        self.added: dict[str, Value] = {}
        self.packages: dict[str, str] = {}  # the package that added each name
        self.refused = dict(plugins.refused)
        for function, plugin in plugins.implementations(hook):
            try:
                name, value = check(function(), self.packages)
            except Exception as error:
                # The plugin's other hooks are checked apart, and may still be used.
                self.refused[plugin.entry_point] = f"the `{hook}` hook of {_refusal(plugin.package, error)}"
            else:
                self.added[name], self.packages[name] = value, plugin.package


def check_name(value: object, class_name: str) -> str:
    """Return `value.name`, if users can type it."""
    name = str(getattr(value, "name", ""))
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise KvbusError(f"set `{class_name}.name` to a word in lower case, as users will type it")
    return name


def check_defaults(options: type[msgspec.Struct], enough: str) -> None:
    """Refuse an option that has no default. `enough` is all that a user should have to give."""
    if required := [field.name for field in msgspec.structs.fields(options) if field.required]:
        raise KvbusError(f"give the option `{required[0]}` a default, so that {enough} is enough")


def check_named_struct(
    given: object, base: type[NamedStruct], method: str, taken: Collection[str]
) -> tuple[str, type[NamedStruct]]:
    """Check a subclass of `base` that must have a name of its own and override `method`."""
    if not (isinstance(given, type) and issubclass(given, base)):
        raise KvbusError(f"its hook gave {given!r}; return a subclass of `{base.__name__}`, not an instance")
    name = check_name(given, given.__name__)
    if name in taken:
        raise KvbusError(f"another {base.__name__.lower()} already has the name {name}; pick another")
    if getattr(given, method) is getattr(base, method):
        raise KvbusError(f"define `{given.__name__}.{method}`")
    check_defaults(given, "the name")
    return name, given


def _refusal(package: str, error: Exception) -> str:
    return f"plugin {package} is refused: {_cause(error)}"


def _cause(error: Exception) -> str:
    """A plugin has seen no tokens or salts while it loads, so here its exception's text is safe to show."""
    text = " ".join(str(error).split())
    if isinstance(error, KvbusError | pluggy.PluginValidationError):
        return text
    return f"{text} ({type_and_place(error)})"
