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
    """`[traffic]`: how the requests arrive.

    Attributes:
        speedup: Requests arrive this many times as fast.
        concurrency: The most requests in flight. A wait for this limit does not count as latency.
        duration_s: Stop after this many simulated seconds. A request with no first token by then has no TTFT,
            so judge an overloaded fleet by goodput.
        trace_block_size: The tokens for each hash id, by default as in the trace's format.
        time_unit: The unit of timestamps, by default as in the trace's format.
        wait_for_answers: Hold each later turn until the one before has ended.
        reuse_output: Assume that a later turn's prompt contains the answer to the one before.
        requests: The length of the built-in workload.
    """

    speedup: Size = 1.0
    concurrency: Count | None = None
    duration_s: Size | None = None
    trace_block_size: Count | None = None
    time_unit: Literal["ms", "s"] | None = None
    wait_for_answers: bool = False
    reuse_output: bool = False
    requests: Annotated[int, Meta(ge=1, le=10**7)] = 2000


class Transfer(Struct, frozen=True):
    """`[transfer]`: the cost of sending a prompt's KV cache from a prefill worker to a decode worker.

    Attributes:
        latency_ms: The fixed time of each transfer.
        bytes_per_token: The size of one token's KV cache.
        gigabytes_per_second: The speed of each transfer. Transfers do not share a link.
    """

    latency_ms: Amount = 1.0
    bytes_per_token: Amount = 131_072
    gigabytes_per_second: Size = 50.0

    def ms(self, tokens: int) -> float:
        return self.latency_ms + tokens * self.bytes_per_token / self.gigabytes_per_second / 1e6


class Scaling(Struct, frozen=True):
    """`[scaling]`: which scaler runs, how often, and within what bounds.

    Attributes:
        provider: `none`, `planner` or a plugin's scaler.
        interval_s: The time between its decisions.
        startup_s: The time that a new worker takes to start, which counts towards GPU hours. Its cache starts
            empty.
        min_workers: The fewest workers in each pool.
        max_workers: The most workers in each pool.
    """

    provider: str = "none"
    interval_s: Period = 10.0
    startup_s: Delay = 30.0
    min_workers: Workers = 1
    max_workers: Workers = 64


class Faults(Struct, frozen=True):
    """`[faults]`: lost or late events, restarts, and a router that ignores adapters and salts.

    Attributes:
        event_loss: The share of event batches that are lost. When the next arrives, kvbus drops that worker's
            blocks.
        event_lag_ms: How late the router hears of events.
        restart_every_s: The time between restarts of a random engine. Its requests go on elsewhere, and one
            fails the fourth time that this happens to it.
        restart_down_s: How long that engine is away.
        ignore_scopes: The router takes no notice of adapters and salts.
    """

    event_loss: Fraction = 0.0
    event_lag_ms: Amount = 0.0
    restart_every_s: Period | None = None
    restart_down_s: Delay = 30.0
    ignore_scopes: bool = False


class Routers(Struct, frozen=True):
    """`[routers]`: how many routers share the requests, and how they hear of the engines and each other.

    Attributes:
        count: The number of routers, which get requests at random.
        report_interval_s: The time between an engine's reports of its load.
        report_lag_s: How late those reports arrive.
        exchange: Whether routers tell each other their bookings.
        exchange_lag_ms: How late those arrive.
    """

    count: Annotated[int, Meta(ge=1, le=64)] = 1
    report_interval_s: Period = 1.0
    report_lag_s: Delay = 0.5
    exchange: bool = True
    exchange_lag_ms: Amount = 2.0


class Sla(Struct, frozen=True):
    """`[sla]`: the latency limits within which a request counts towards goodput.

    Attributes:
        ttft_ms: The limit for the time to first token.
        itl_ms: The limit for a request's mean inter-token latency.
        e2e_ms: The limit for the whole request.
    """

    ttft_ms: Size = 1000.0
    itl_ms: Size = 25.0
    e2e_ms: Size | None = None


class Placement(Struct, frozen=True):
    """`[[layout]]`: the engine and rank of one worker, and its cache size if that differs.

    Attributes:
        id: The worker's number. Numbers count from 0, with prefill workers first.
        engine: The number of its engine.
        rank: Its data-parallel rank in that engine.
        blocks: The size of its cache, by default that of `[engine]`.
    """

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
