"""The interface for scalers, which size a simulated pool, and the built-in one."""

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
    """What one pool of simulated workers did during one scaling interval.

    Attributes:
        seconds: The simulated time at the end of the interval.
        role: The role of the pool's workers.
        workers: How many workers are taking requests.
        starting: How many more are starting or restarting.
        requests: The mean number of requests that were in the pool or waiting for it.
        ttft_ms: The mean time to first token, in which a request that has none yet counts with its wait so
            far. It is None for a decode pool, or if there were no such requests.
        itl_ms: The mean inter-token latency. It is None for a prefill pool, or if nothing was decoded.
    """

    seconds: float
    role: Role
    workers: int
    starting: int
    requests: float
    ttft_ms: float | None
    itl_ms: float | None


class Scaler(Struct):
    """The base class of autoscaling rules. A subclass's fields are its options, and each needs a default.

    Attributes:
        name: The name that users type, in lower case.
    """

    name: ClassVar[str]

    def workers(self, history: Sequence[Observation]) -> int:
        """Return how many workers the pool should have, including those that are starting.

        The simulator rounds the answer up to whole engines, and keeps it within the run's bounds.

        Args:
            history: An observation of the pool for each interval so far, with the latest last.
        """
        raise NotImplementedError


class Planner(Scaler):
    """Scales in proportion to the target that is missed by most.

    It scales up at once, but down only after `calm_intervals` intervals in a row that needed fewer workers.

    Attributes:
        requests: The target for the requests in flight on each worker. It is 4 if the pool has no other
            target.
        ttft_ms: The target for the mean time to first token.
        itl_ms: The target for the mean inter-token latency.
        calm_intervals: How many intervals in a row must need fewer workers before the pool shrinks.
    """

    name = "planner"
    requests: _Target | None = None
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
