"""Calls into a plugin's dialect, hand-off or policy, so that a bug there is reported by its place alone.

The text of a plugin's exception may quote a prompt or a salt, so it is dropped where it is caught. Every body that a
plugin gets is an `ApiBody`, so that `api_of` never has to guess.
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.http.errors import InvalidRequest, RequestError
from kvbus.plugin import Body, Dialect, HandOff, Media, PrefillWorker
from kvbus.plugin.dialect import ApiBody
from kvbus.plugin.registry import installed
from kvbus.selection import Candidate, Policy

log = logging.getLogger("kvbus")

_PLAIN_SERVER = Dialect()
_reported = Throttle()  # one for the process, as the plugins are


class PluginFailed(RequestError):
    """A plugin's dialect, hand-off or policy raised an exception."""


def report_bug(what: str, error: Exception) -> PluginFailed:
    """Log where `what` raised this exception, at most once a minute, and return the error for the client."""
    place = type_and_place(error)
    if _reported.allows((what, place), time.monotonic()):
        log.warning("%s failed: %s; report this to the plugin's author", what, place)
    return PluginFailed(f"{what} failed; the log says where")


class _Calls:
    def __init__(self, engine: str, kind: str) -> None:
        self._engine = engine
        self._kind = kind  # the name of the class that the plugin's author knows

    def report_bug(self, method: str, error: Exception) -> PluginFailed:
        return report_bug(f"the {self._engine} plugin's `{self._kind}.{method}`", error)


_Self = TypeVar("_Self", bound=_Calls)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _guarded(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """Any exception in the method is logged as a bug in the plugin's method of that name."""

    @wraps(method)
    def call(self: _Self, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return method(self, *arguments, **keywords)
        except InvalidRequest:
            raise
        except Exception as error:
            raise self.report_bug(method.__name__, error) from None

    return call


class GuardedDialect(_Calls):
    """The members of one engine's `Dialect`. A bug in any is a PluginFailed."""

    def __init__(self, engine: str, dialect: Dialect) -> None:
        super().__init__(engine, "Dialect")
        self._dialect = dialect
        self.adapter_field = dialect.adapter_field
        self.lists_adapters = dialect.lists_adapters
        self.reads_tokens_itself = type(dialect).tokens is not Dialect.tokens

    @_guarded
    def adapter(self, value: Any) -> tuple[str, int | None]:
        try:
            name, number = self._dialect.adapter(value)
        except KvbusError as error:  # that is how a dialect refuses a value
            raise InvalidRequest(f"`{self.adapter_field}` {error}") from None
        return name, number

    @_guarded
    def spell(self, body: ApiBody, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        return self._dialect.spell(body, model, adapter, adapters)

    @_guarded
    def other_rank_headers(self, rank: int) -> Mapping[str, str] | None:
        return self._dialect.other_rank_headers(rank)

    @_guarded
    def prompt_ids(self, body: ApiBody) -> object:
        return self._dialect.prompt_ids(body)

    @_guarded
    def render(self, body: ApiBody) -> str | None:
        return self._dialect.render(body)

    @_guarded
    def rendered(self, answer: Any) -> tuple[object, Sequence[Media]] | None:
        return self._dialect.rendered(answer)

    @_guarded
    def tokenize(self, body: ApiBody) -> tuple[str, Body] | None:
        return self._dialect.tokenize(body)

    @_guarded
    def tokens(self, answer: Any) -> object:
        return self._dialect.tokens(answer)

    @_guarded
    def rewrites(self, asked: Body, wanted: Collection[str]) -> tuple[Body, tuple[str, ...]]:
        """Return `asked` with the `wanted` rewrites, and the names of all that are possible."""
        possible = self._dialect.rewrites(asked)
        for name in possible.keys() & wanted:
            asked = possible[name](asked)
        return asked, tuple(possible)

    @_guarded
    def start_tokens(self, body: ApiBody) -> tuple[str, Body] | None:
        return self._dialect.start_tokens(body)

    @_guarded
    def reads_cache(self, body: ApiBody) -> bool:
        return self._dialect.reads_cache(body)

    @_guarded
    def notices(self, body: ApiBody) -> Sequence[str]:
        return self._dialect.notices(body)

    @_guarded
    def reports_hit(self, body: ApiBody) -> bool:
        return self._dialect.reports_hit(body)

    @_guarded
    def cached_tokens(self, usage: Body) -> object:
        return self._dialect.cached_tokens(usage)


class GuardedHandOff(_Calls):
    """The members of one engine's `HandOff`. A bug in any is a PluginFailed."""

    def __init__(self, engine: str, hand_off: HandOff) -> None:
        super().__init__(engine, "HandOff")
        self._hand_off = hand_off
        self.headers = hand_off.headers
        self.at_once = hand_off.at_once

    @_guarded
    def cleared(self, body: ApiBody) -> Body:
        try:
            return self._hand_off.cleared(body)
        except KvbusError as error:  # that is how a hand-off refuses a request
            raise InvalidRequest(str(error)) from None

    @_guarded
    def splits(self, path: str, body: ApiBody) -> bool:
        return self._hand_off.splits(path, body)

    @_guarded
    def decodes_alone(self, path: str, body: ApiBody) -> bool:
        return self._hand_off.decodes_alone(path, body)

    @_guarded
    def prefill(self, body: ApiBody, worker: PrefillWorker) -> Body:
        return self._hand_off.prefill(body, worker)

    @_guarded
    def decode(self, body: ApiBody, prefill: Body, answer: Any) -> Body | None:
        return self._hand_off.decode(body, prefill, answer)

    @_guarded
    def decode_headers(self, decode: Body) -> Mapping[str, str]:
        return self._hand_off.decode_headers(decode)

    @_guarded
    def finished(self, body: ApiBody, answer: Any) -> str | None:
        return self._hand_off.finished(body, answer)

    @_guarded
    def lease_seconds(self, worker: PrefillWorker) -> float | None:
        return self._hand_off.lease_seconds(worker)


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
    return {dialect.adapter_field: dialect for dialect in dialects if dialect.adapter_field}


@cache
def routing_headers() -> set[str]:
    """The headers by which the installed engines are told a rank or a hand-off, as far as their dialects say."""
    names: set[str] = set()
    for name, engine in installed().added.items():
        names.update(GuardedDialect(name, engine.dialect).other_rank_headers(0) or ())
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
        log.warning("these workers' adapters and tokenize route cannot be used: %s", error)
        return _PLAIN_SERVER


def guard_policy(policy: Policy) -> Policy:
    """Wrap a policy so that an exception, or a wrong number of costs, is a PluginFailed."""

    class GuardedPolicy(Policy):
        name = policy.name
        guesses = policy.guesses

        def costs(self, candidates: Sequence[Candidate]) -> Sequence[float]:
            try:
                return [float(cost) for cost, _ in zip(policy.costs(candidates), candidates, strict=True)]
            except Exception as error:
                raise report_bug(f"the policy `{policy.name}`", error) from None

    return GuardedPolicy()
