"""Everything that decides a run. Each struct is a table of the TOML file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvbus.replay.scaling import Scaler
from kvbus.selection import Policy, Role, Settings
from kvbus.selection.terms import Amount, Fraction

Count = Annotated[int, Meta(ge=1, le=10**12)]
Workers = Annotated[int, Meta(ge=1, le=1024)]
Size = Annotated[float, Meta(ge=0.001, le=1e12)]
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


class EngineSpec(Struct, frozen=True):
    """`[engine]`: each engine's ranks, and each rank's cache and batch limits."""

    block_size: Count = 64
    blocks: Count = 16_384
    max_sequences: Count = 256
    batch_tokens: Count = 8192
    ranks: Workers = 1
    addressable: bool = True
    gpus: Size = 1.0  # for each rank


class Timing(Struct, frozen=True):
    """`[timing]`: a forward pass takes its prefill time plus its decode time.

    The defaults follow Dynamo's mock engine.
    """

    prefill_ms: Amount = 16.5
    prefill_token_ms: Amount = 0.0152
    prefill_square_ms: Amount = 4.2e-7
    prefill_context_ms: Amount = 0.0
    decode_ms: Size = 5.74
    decode_sequence_ms: Amount = 0.0
    decode_context_ms: Amount = 5.15e-5

    def prefill(self, tokens: int, attended: int) -> float:
        """Return the milliseconds that one pass spends on prefilling this many tokens.

        `attended` is the sum, over those tokens, of the tokens that were computed before their chunk.
        """
        if not tokens:
            return 0.0
        per_token = self.prefill_token_ms + self.prefill_square_ms * tokens
        return self.prefill_ms + per_token * tokens + self.prefill_context_ms * attended

    def decode(self, sequences: int, context: int, passes: int) -> float:
        """Return the milliseconds that this many passes in a row spend on decoding.

        `context` is the total length of the sequences at the first pass. Each pass adds a token to each.
        """
        if not sequences:
            return 0.0
        read = passes * context + sequences * (passes * (passes - 1) // 2)
        return passes * (self.decode_ms + self.decode_sequence_ms * sequences) + self.decode_context_ms * read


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
