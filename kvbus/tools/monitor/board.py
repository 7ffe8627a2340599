"""A row for each worker, from its heartbeats. No I/O and no clock."""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from kvbus.base.terms import Accuracy, State, TierMatch
from kvbus.stream.messages import Goodbye, Heartbeat, Message

_RATE_OVER = 5.0  # seconds
_SHORTEST_SPAN = 0.5  # a greeting and a heartbeat can come too close together to give a rate


class Row(msgspec.Struct):
    worker: str
    engine: str
    model: str
    state: State
    accuracy: Accuracy
    reasons: tuple[str, ...]
    blocks: dict[str, int]  # by tier
    batches_per_second: float | None
    idle_ms: int | None
    lag_ms: int | None
    gaps: int
    losses: int


@dataclass
class _Heard:
    beat: Heartbeat
    batches: deque[tuple[float, int]] = field(default_factory=deque)  # when, and how many so far

    def rate(self) -> float | None:
        (start, first), (end, last) = self.batches[0], self.batches[-1]
        return round((last - first) / (end - start), 1) if end - start >= _SHORTEST_SPAN else None


class Board:
    def __init__(self) -> None:
        self._workers: dict[str, _Heard] = {}

    def hear(self, message: Message, now: float) -> None:
        if isinstance(message, Goodbye):
            self._workers.pop(message.worker, None)
        elif isinstance(message, Heartbeat):
            heard = self._workers.setdefault(message.worker, _Heard(message))
            heard.beat, count = message, message.counters.get("batches", 0)
            if heard.batches and count < heard.batches[-1][1]:  # its bridge has restarted
                heard.batches.clear()
            heard.batches.append((now, count))
            while len(heard.batches) > 2 and now - heard.batches[0][0] > _RATE_OVER:
                heard.batches.popleft()

    def rows(self, now: float) -> list[Row]:
        self._workers = {
            name: heard
            for name, heard in sorted(self._workers.items())
            if now - heard.batches[-1][0] <= heard.beat.timeout
        }
        return [_row(heard) for heard in self._workers.values()]


def _row(heard: _Heard) -> Row:
    described, counters = heard.beat.description, heard.beat.counters
    return Row(
        worker=heard.beat.worker,
        engine=described.engine,
        model=described.model,
        state=described.state,
        accuracy=described.accuracy,
        reasons=described.reasons,
        blocks={tier: counters.get(tier, 0) for tier in TierMatch._fields},
        batches_per_second=heard.rate(),
        idle_ms=counters.get("idle_ms"),
        lag_ms=counters.get("lag_ms"),
        gaps=counters.get("gaps", 0),
        losses=counters.get("losses", 0),
    )
