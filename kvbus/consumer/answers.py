"""What a consumer's questions return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvbus.base.terms import Accuracy, Role, State


@dataclass(frozen=True, eq=False)
class BatchMatch:
    workers: tuple[str, ...]  # every worker heard of, in order of name
    tokens: Any  # int32, prompts by workers: a NumPy array, or a CuPy one if the prompts were on the GPU


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    state: State  # only a "live" worker matches
    accuracy: Accuracy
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
    role: Role
    block_size: int
    lookahead: int
    reserve: int
    counters: Mapping[str, int]  # as of the last heartbeat


@dataclass(frozen=True)
class Explanation:
    tokens: int  # what `match` gives
    accuracy: Accuracy
    reason: str  # why it goes no further
