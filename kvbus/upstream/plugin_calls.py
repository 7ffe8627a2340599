"""Calls into a plugin's dialect, hand-off or policy, so that a bug there is reported by its place alone.

The text of a plugin's exception may quote a prompt or a salt, so it is dropped where it is caught.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache
from inspect import isfunction
from typing import TypeVar

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.http.errors import InvalidRequest, RequestError, UnreadableRequest
from kvbus.plugin import Body, Dialect, HandOff, PriorityForm
from kvbus.plugin.dialect import hints_of
from kvbus.plugin.registry import installed
from kvbus.selection.policy import BUILT_IN, Candidate, Policy
from kvbus.upstream.apis import APIS
from kvbus.upstream.parsing import TOO_DEEP
from kvbus.upstream.worker import EngineWorker

log = logging.getLogger("kvbus")


class _WithoutPlugin(Dialect):
    def keeps_salt(self, path: str, body: Body, release: str) -> bool:
        return False


_PLAIN_SERVER = Dialect()
_WITHOUT_PLUGIN = _WithoutPlugin()
_MAY_REFUSE = (Dialect.adapter, HandOff.cleared)  # for these, a KvbusError is the answer and no bug
_Plugin = TypeVar("_Plugin", Dialect, HandOff)
_reported = Throttle()  # one for the process, as the plugins are


class PluginFailed(RequestError):
    """A plugin's dialect, hand-off or policy raised an exception."""


def report_bug(what: str, error: Exception) -> PluginFailed:
    """Log where `what` raised this exception, at most once a minute, and return the error for the client."""
    place = type_and_place(error)
    if _reported.allows((what, place), time.monotonic()):
        log.warning("%s failed: %s; report this to the plugin's author", what, place)
    return PluginFailed(f"{what} failed; the log says where")


def _guarded(plugin: _Plugin, interface: type[_Plugin], engine: str) -> _Plugin:
    """An object with the plugin's members of this interface, whose methods raise only RequestErrors."""

    def guard(method: Callable[..., object], declared: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            try:
                return method(*arguments)
            except RecursionError:  # a string in the body, such as a tool call's arguments, may be JSON too
                raise UnreadableRequest(TOO_DEEP) from None
            except Exception as error:
                if declared in _MAY_REFUSE and isinstance(error, KvbusError):
                    raise InvalidRequest(str(error)) from None
                raise report_bug(f"the {engine} plugin's `{declared.__qualname__}`", error) from None

        return call

    guarded = interface()
    for name, declared in vars(interface).items():
        if not name.startswith("_"):
            member = getattr(plugin, name)
            setattr(guarded, name, guard(member, declared) if isfunction(declared) else member)
    return guarded


@cache
def hand_off_of(engine: str) -> HandOff | None:
    hand_off = _installed_dialect(engine).hand_off
    return _guarded(hand_off, HandOff, engine) if hand_off else None


def hand_off_for(worker: EngineWorker) -> HandOff | None:
    """The hand-off in which this worker takes part, if it is a prefill or decode worker."""
    return None if worker.role == "aggregated" else hand_off_of(worker.engine)


@cache
def dialect_of(engine: str, api: str) -> Dialect:
    """This engine's dialect if it knows the API, and otherwise that of a plain OpenAI server."""
    dialect = _installed_dialect(engine)
    return _guarded(dialect if api in dialect.apis else _PLAIN_SERVER, Dialect, engine)


def priority_form_of(engine: str) -> PriorityForm:
    return _installed_dialect(engine).priority


def has_own_tokens_method(engine: str) -> bool:
    """Whether the engine's dialect overrides `Dialect.tokens`."""
    return type(_installed_dialect(engine)).tokens is not Dialect.tokens


@cache
def adapter_fields(api: str) -> dict[str, Dialect]:
    """The fields other than `model` in which some engine's clients name an adapter."""
    dialects = (dialect_of(engine, api) for engine in installed().added)
    return {dialect.adapter_field: dialect for dialect in dialects if dialect.adapter_field}


@cache
def hints_for(engine: str, published: tuple[str, ...]) -> tuple[str, ...]:
    """Those that a worker's bridge has published, and those of the plugin here. Either may be missing."""
    return tuple(dict.fromkeys((*published, *hints_of(_installed_dialect(engine)))))


@cache
def stamp_starts(api: str) -> tuple[str, ...]:
    """The starts of the system blocks that some engine drops."""
    return tuple(start for name in installed().added for start in dialect_of(name, api).dropped_system_blocks)


@cache
def media_id_fields() -> set[str]:
    """The keys by which some engine's clients name their media."""
    dialects = (engine.dialect for engine in installed().added.values())
    return {field for dialect in dialects for field in dialect.media_id_fields}


@cache
def routing_headers() -> set[str]:
    """The headers by which the installed engines are told a rank or a hand-off, as far as their dialects say."""
    names: set[str] = set()
    for name, engine in installed().added.items():
        names.update(_guarded(engine.dialect, Dialect, name).other_rank_headers(0) or ())
        names.update(engine.dialect.hand_off.headers if engine.dialect.hand_off else ())
    return names


def own_routes() -> dict[str, set[str]]:
    """The paths that only some engines serve, each with the names of those engines."""
    routes: dict[str, set[str]] = {}
    for name, engine in installed().added.items():
        for path in engine.dialect.routes:
            routes.setdefault(path, set()).add(name)
    return routes


def inference_paths() -> list[str]:
    """The paths of all the requests that the router reads and routes."""
    return list(APIS | own_routes())


@cache
def _installed_dialect(engine: str) -> Dialect:
    try:
        return installed().engine(engine).dialect
    except KvbusError as error:
        log.warning("these workers' adapters and tokenize route cannot be used: %s", error)
        return _WITHOUT_PLUGIN


def guard_policy(policy: Policy) -> Policy:
    """Wrap a plugin's policy so that an exception, or a wrong number of costs, is a PluginFailed."""
    if type(policy) in BUILT_IN.values():
        return policy

    class GuardedPolicy(Policy):
        name = policy.name
        guesses = policy.guesses

        def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
            try:
                return [float(cost) for cost, _ in zip(policy.costs(candidates), candidates, strict=True)]
            except Exception as error:
                raise report_bug(f"the policy `{policy.name}`", error) from None

    return GuardedPolicy()
