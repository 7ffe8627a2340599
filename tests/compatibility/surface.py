"""Lists the installed kvbus's names, parameters, options and flags, and compares two such lists.

A surface maps each name to what is promised about it. That is True where it only has to exist, a list of
parameters for something that is called, and otherwise a text that must stay the same.
"""

import dataclasses
import enum
import inspect
import typing
from importlib import import_module
from importlib.metadata import entry_points

import msgspec
import typer

from kvbus.cli import app
from kvbus.selection import policies

_MODULES = ("kvbus", "kvbus.plugin", "kvbus.selection", "kvbus.testing", "kvbus.replay")
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__len__")
# Only kvbus makes these, and their constructors take its private types.
_MADE_BY_KVBUS = ("Index", "Ledger")
_REQUIRED = "required"


def of_library():
    surface = {}
    for module in map(import_module, _MODULES):
        for name in module.__all__:
            surface |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return surface


def of_options():
    surface = {}
    for point in sorted(entry_points(group="kvbus"), key=lambda point: point.name):
        if hook := getattr(point.load(), "kvbus_engine", None):
            engine = hook()
            for field in msgspec.structs.fields(engine.options):
                default = getattr(engine.options(), field.name)
                surface[f"engine {engine.name}: {field.encode_name}"] = _text(default)
    for name, policy in policies().items():
        # A policy's weights may be tuned, so only their names are promised.
        surface[f"policy {name}"] = True
        surface |= {f"policy {name}: {field.encode_name}": True for field in msgspec.structs.fields(policy)}
    return surface


def of_commands():
    group = typer.main.get_command(app)
    commands = {"kvbus": group} | {f"kvbus {name}": command for name, command in group.commands.items()}
    return {name: list(_flags_and_arguments(command)) for name, command in commands.items()}


def breaks(released, today):
    """Gives a sentence for each promise that `today` does not keep."""
    found = []
    for name, promised in released.items():
        if name not in today:
            found.append(f"{name} is gone")
        elif isinstance(promised, list) and isinstance(today[name], list):
            found += [f"{name}: {problem}" for problem in _parameter_breaks(promised, today[name])]
        elif promised is not True and promised != today[name]:
            found.append(f"{name} was {promised}, and is {today[name]}")
    return found


def _parameter_breaks(released, today):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(today)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind:
            yield f"{name} was {kind}, and is {new_kind}"
        elif "positional" in kind and new_place != place:
            yield f"{name} has moved"
        if default not in (_REQUIRED, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    yield from (f"{name} is new and required" for name, (*_, default) in now.items() if default == _REQUIRED)


def _describe(name, thing):
    if typing.get_origin(thing) is typing.Literal:
        return {name: True} | {f"{name} allows {value!r}": True for value in typing.get_args(thing)}
    if inspect.isclass(thing) and not typing.get_origin(thing):
        return _describe_class(name, thing)
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return {f"{'async ' if inspect.iscoroutinefunction(thing) else ''}{name}()": _parameters(thing)}
    return {name: True}  # native methods are among these, as they have no signature to read


def _describe_class(name, kind):
    if issubclass(kind, enum.Enum):
        return {f"{name}.{key}": repr(member.value) for key, member in kind.__members__.items()}
    surface = {name: True}
    if issubclass(kind, Exception):
        return surface | {f"{name} derives from {base.__name__}": True for base in kind.__mro__[1:-2]}
    if issubclass(kind, tuple):  # callers unpack it, so it cannot even gain a field
        surface[f"{name} unpacks to"] = ", ".join(kind._fields)
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "kvbus"]
    has_fields = issubclass(kind, tuple | msgspec.Struct) or dataclasses.is_dataclass(kind)
    has_init = inspect.isfunction(kind.__init__) and typing.Protocol not in kind.__bases__
    if (has_fields or has_init) and kind.__name__ not in _MADE_BY_KVBUS:
        surface[f"{name}()"] = _parameters(kind)
    for member in sorted({key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}):
        if not member.startswith("_") or member in _PROTOCOLS:
            value = getattr(kind, member, None)
            surface |= _describe(f"{name}.{member}", value if inspect.isroutine(value) else None)
    return surface


def _parameters(function):
    factories = {}
    if dataclasses.is_dataclass(function):
        factories = {field.name: field.default_factory for field in dataclasses.fields(function)}
    elif inspect.isclass(function) and issubclass(function, msgspec.Struct):
        factories = {field.name: field.default_factory for field in msgspec.structs.fields(function)}

    def default(parameter):
        if callable(factory := factories.get(parameter.name)):
            return _text(factory())
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return "empty"
        return _REQUIRED if parameter.default is parameter.empty else _text(parameter.default)

    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name.lower(), default(each)] for each in parameters]


def _text(default):
    # A struct's own text lists its fields, so it would change with each new optional one.
    return f"{type(default).__name__}(...)" if isinstance(default, msgspec.Struct) else repr(default)


def _flags_and_arguments(command):
    # Arguments come first, so that a new flag moves none of them. Users never type their names.
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, each in enumerate(arguments, 1):
        kind = "positional, repeated" if each.nargs == -1 else "positional"
        yield [f"argument {place}", kind, _REQUIRED if each.required else str(each.default)]
    for each in (each for each in command.params if each not in arguments):
        kind = "switch" if each.is_flag else "value, repeated" if each.multiple else "value"
        for flag in (*each.opts, *each.secondary_opts):
            yield [flag, kind, _REQUIRED if each.required else str(each.default)]
