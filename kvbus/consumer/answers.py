"""What a consumer's questions return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class TierMatch(NamedTuple):
    """Reusable tokens from each tier together with the faster ones, so no figure is below the one before."""

    gpu: int
    cpu: int
    disk: int
    remote: int


@dataclass(frozen=True, eq=False)
class BatchMatch:
    workers: tuple[str, ...]  # every worker heard of, in order of name
    tokens: Any  # int32, prompts by workers: a NumPy array, or a CuPy one if the prompts were on the GPU


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    state: str  # only a "live" worker matches
    accuracy: str  # exact, at_least, at_most or estimate
    reasons: tuple[str, ...]
    engine: str
    model: str
    aliases: tuple[str, ...]
    adapters: tuple[str, ...]
    instance: str
    instance_id: int | None
    rank: int
    url: str | None
    headers: Mapping[str, str]  # send a request to this rank
    role: str
    block_size: int
    lookahead: int
    reserve: int
    counters: Mapping[str, int]  # as of the last heartbeat


@dataclass(frozen=True)
class Explanation:
    tokens: int  # what `match` gives
    accuracy: str
    reason: str  # why it goes no further
