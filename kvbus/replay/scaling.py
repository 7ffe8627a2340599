"""The interface for scalers, and the planner."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from kvbus.base.plugins import Catalog, Plugins, check_named_struct, installed_plugins
from kvbus.base.terms import Role
from kvbus.selection.terms import Positive

_Target = Annotated[float, Meta(ge=0.001, le=1e12)]


class Observation(Struct, frozen=True, kw_only=True):
    """One pool over one interval."""

    seconds: float  # at its end
    role: Role
    workers: int  # that take requests
    starting: int
    requests: float  # in the pool or waiting for it, on average
    ttft_ms: float | None  # the mean, counting the wait so far of those with no token; None for decode
    itl_ms: float | None  # the mean; None for prefill, or if nothing was decoded


class Scaler(Struct):
    """Its fields are its options, and each needs a default."""

    name: ClassVar[str]

    def workers(self, history: Sequence[Observation]) -> int:
        """How many workers the pool should have, counting those that are starting. The latest is last."""
        raise NotImplementedError


class Planner(Scaler):
    """Scales in proportion to the target that is furthest off: up at once, and down after a calm spell."""

    name = "planner"
    requests: _Target | None = None  # for each worker; 4 if the pool has no other target
    ttft_ms: _Target | None = None
    itl_ms: _Target | None = None
    calm_intervals: Positive = 6

    def workers(self, history: Sequence[Observation]) -> int:
        latest = history[-1]
        present = latest.workers + latest.starting
        if len(history) >= self.calm_intervals:
            calm = max(map(self._needed, history[-self.calm_intervals :]))
            present = min(present, calm)
        return max(present, self._needed(latest))

    def _needed(self, seen: Observation) -> int:
        targets = [
            (target, value or 0.0)
            for target, value, idle_role in (
                (self.ttft_ms, seen.ttft_ms, "decode"),
                (self.itl_ms, seen.itl_ms, "prefill"),
            )
            if target and seen.role != idle_role
        ]
        # Latency is not proportional to load, so one reading at most doubles or halves the pool.
        needs = [seen.workers * min(max(value / target, 0.5), 2) for target, value in targets]
        if self.requests or not needs:
            needs.append(seen.requests / (self.requests or 4))
        return math.ceil(max(needs))


BUILT_IN: dict[str, type[Scaler]] = {Planner.name: Planner}


def scaler_catalog(plugins: Plugins) -> Catalog[type[Scaler]]:
    """The scalers that these plugins add through the hook `kvbus_scaler`."""
    reserved = {"none", *BUILT_IN}
    return Catalog(
        plugins,
        "kvbus_scaler",
        lambda given, taken: check_named_struct(given, Scaler, "workers", {*reserved, *taken}),
    )


@cache
def installed_scalers() -> Catalog[type[Scaler]]:
    return scaler_catalog(installed_plugins())
