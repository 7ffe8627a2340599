"""Everything that decides a run. Each struct is a table of the TOML file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvbus.replay.scaling import Scaler
from kvbus.selection import Policy, Role, Settings
from kvbus.selection.terms import Amount, Fraction
from kvbus.sim.spec import Count, EngineSpec, Size, Timing, Workers

Delay = Annotated[float, Meta(ge=0, le=86_400)]
Period = Annotated[float, Meta(ge=0.1, le=1e9)]


class Traffic(Struct, frozen=True):
    """`[traffic]`: how the requests arrive."""

    speedup: Size = 1.0
    concurrency: Count | None = None
    duration_s: Size | None = None
    trace_block_size: Count | None = None  # this and the next default to what the trace's format has
    time_unit: Literal["ms", "s"] | None = None
    wait_for_answers: bool = False
    reuse_output: bool = False
    requests: Annotated[int, Meta(ge=1, le=10**7)] = 2000  # of the built-in workload


class Transfer(Struct, frozen=True):
    """`[transfer]`: the cost of sending a prompt's KV cache from a prefill worker to a decode worker."""

    latency_ms: Amount = 1.0
    bytes_per_token: Amount = 131_072
    gigabytes_per_second: Size = 50.0

    def ms(self, tokens: int) -> float:
        return self.latency_ms + tokens * self.bytes_per_token / self.gigabytes_per_second / 1e6


class Scaling(Struct, frozen=True):
    """`[scaling]`: which scaler runs, how often, and within what bounds."""

    provider: str = "none"
    interval_s: Period = 10.0
    startup_s: Delay = 30.0
    min_workers: Workers = 1  # in each pool
    max_workers: Workers = 64


class Faults(Struct, frozen=True):
    """`[faults]`: lost or late events, restarts, and a router that ignores adapters and salts."""

    event_loss: Fraction = 0.0
    event_lag_ms: Amount = 0.0
    restart_every_s: Period | None = None
    restart_down_s: Delay = 30.0
    ignore_scopes: bool = False


class Routers(Struct, frozen=True):
    """`[routers]`: how many routers share the requests, and how they hear of the engines and each other."""

    count: Annotated[int, Meta(ge=1, le=64)] = 1
    report_interval_s: Period = 1.0
    report_lag_s: Delay = 0.5
    exchange: bool = True  # of their bookings
    exchange_lag_ms: Amount = 2.0


class Sla(Struct, frozen=True):
    """`[sla]`: the latency limits within which a request counts towards goodput."""

    ttft_ms: Size = 1000.0
    itl_ms: Size = 25.0  # a request's mean
    e2e_ms: Size | None = None


class Placement(Struct, frozen=True):
    """`[[layout]]`: the engine and rank of one worker, and its cache size if that differs."""

    id: int
    engine: int
    rank: int = 0
    blocks: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A validated run, as `config.make_spec` builds it."""

    trace: Path | None
    seed: int
    policies: dict[str, Policy]
    selection: Settings
    pools: dict[Role, list[list[int]]]  # for each engine, the blocks of each rank; requests enter the first
    scaler: Scaler | None
    scaling: Scaling
    traffic: Traffic
    engine: EngineSpec
    timing: Timing
    transfer: Transfer
    faults: Faults
    sla: Sla
    routers: Routers

    @cached_property
    def longest(self) -> int:
        """The most tokens that a request may have, which is the size of the smallest worker's cache."""
        sizes = [blocks for engines in self.pools.values() for ranks in engines for blocks in ranks]
        if self.scaler:
            sizes.append(self.engine.blocks)
        return min(sizes) * self.engine.block_size
