"""Keeps a bug in a plugin's dialect or policy from reaching a client or a log as anything but its place.

The text of a plugin's exception may quote a prompt or a salt, so it is dropped where it is caught.
"""

import logging
import math
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.plugin import Dialect, HandOff
from kvbus.plugin.registry import installed
from kvbus.router.core.errors import InvalidRequest, PluginFailed
from kvbus.selection import Candidate, Policy

log = logging.getLogger("kvbus")

# The cost that a guarded policy gives every worker when it fails. It is told from a real cost by identity.
POLICY_FAILED = -math.inf

_Plugin = TypeVar("_Plugin")
_PLAIN_SERVER = Dialect()
_reported = Throttle()  # one for the process, as the plugins are


def report_bug(what: str, error: Exception) -> PluginFailed:
    """Log where `what` raised this exception, at most once a minute, and return the error for the client."""
    place = type_and_place(error)
    if _reported.allows((what, place), time.monotonic()):
        log.warning("%s failed: %s; report this to the plugin's author", what, place)
    return PluginFailed(f"{what} failed; the router's log says where")


class _Guarded(Generic[_Plugin]):
    kind: ClassVar[str]  # the name of the class that the plugin's author knows

    def __init__(self, engine: str, unguarded: _Plugin) -> None:
        self._engine, self.unguarded = engine, unguarded

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of its methods. Any exception is logged, and raised as a PluginFailed."""
        try:
            return getattr(self.unguarded, method)(*arguments)
        except Exception as error:
            if method == "adapter" and isinstance(error, KvbusError):  # that is how a dialect refuses a value
                raise
            if method == "cleared" and isinstance(error, KvbusError):
                raise InvalidRequest(str(error)) from None
            raise report_bug(f"the {self._engine} plugin's `{self.kind}.{method}`", error) from None


class GuardedDialect(_Guarded[Dialect]):
    """One engine's dialect for one API."""

    kind = "Dialect"


class GuardedHandOff(_Guarded[HandOff]):
    """One engine's hand-off."""

    kind = "HandOff"


@cache
def hand_off_of(engine: str) -> GuardedHandOff | None:
    hand_off = _installed_dialect(engine).hand_off
    return GuardedHandOff(engine, hand_off) if hand_off else None


@cache
def dialect_of(engine: str, api: str) -> GuardedDialect:
    """This engine's dialect if it knows the API, and otherwise that of a plain OpenAI server."""
    dialect = _installed_dialect(engine)
    return GuardedDialect(engine, dialect if api in dialect.apis else _PLAIN_SERVER)


@cache
def adapter_fields(api: str) -> dict[str, GuardedDialect]:
    """The fields other than `model` in which some engine's clients name an adapter."""
    dialects = (dialect_of(engine, api) for engine in installed().added)
    return {field: dialect for dialect in dialects if (field := dialect.unguarded.adapter_field)}


@cache
def routing_headers() -> set[str]:
    """The headers by which the installed engines are told a rank or a hand-off, as far as their dialects say."""
    names: set[str] = set()
    for name, engine in installed().added.items():
        names.update(GuardedDialect(name, engine.dialect).call("other_rank_headers", 0) or ())
        names.update(engine.dialect.hand_off.headers if engine.dialect.hand_off else ())
    return names


def own_routes() -> dict[str, set[str]]:
    """The paths that only some engines serve, each with the names of those engines."""
    routes: dict[str, set[str]] = {}
    for name, engine in installed().added.items():
        for path in engine.dialect.routes:
            routes.setdefault(path, set()).add(name)
    return routes


@cache
def _installed_dialect(engine: str) -> Dialect:
    try:
        return installed().engine(engine).dialect
    except KvbusError as error:
        log.warning("the proxy cannot use these workers' adapters or tokenize route: %s", error)
        return _PLAIN_SERVER


def guard_policy(policy: Policy) -> Policy:
    """Wrap a policy so that it never raises. An exception would leave the selector's queue half updated."""

    class GuardedPolicy(Policy):
        name = policy.name
        guesses = policy.guesses

        def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
            try:
                return [float(cost) for cost, _ in zip(policy.costs(candidates), candidates, strict=True)]
            except Exception as error:
                report_bug(f"the policy `{policy.name}`", error)
                return [POLICY_FAILED] * len(candidates)

    return GuardedPolicy()
