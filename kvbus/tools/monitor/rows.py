"""The rows of `kvbus top`, worked out from heartbeats. It does no I/O and is given the time."""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from kvbus.base.terms import Accuracy, EngineLoad, State, TierMatch
from kvbus.stream.messages import Goodbye, Heartbeat, Message

_RATE_WINDOW = 5.0  # seconds
_SHORTEST_SPAN = 0.5  # a greeting and a heartbeat can come too close together to give a rate


class WorkerRow(msgspec.Struct):
    """Its fields are the keys that `kvbus top --json` prints."""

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
    load: EngineLoad | None = None
    drained: bool = False
    asleep: bool = False


@dataclass
class _WorkerHistory:
    heartbeat: Heartbeat
    batches: deque[tuple[float, int]] = field(default_factory=deque)  # when, and how many so far

    def rate(self) -> float | None:
        (start, first), (end, last) = self.batches[0], self.batches[-1]
        return round((last - first) / (end - start), 1) if end - start >= _SHORTEST_SPAN else None


class HeartbeatTracker:
    """Keeps each worker's recent heartbeats, until it says goodbye or its heartbeats time out."""

    def __init__(self) -> None:
        self._workers: dict[str, _WorkerHistory] = {}

    def add(self, message: Message, now: float) -> None:
        if isinstance(message, Goodbye):
            self._workers.pop(message.worker, None)
        elif isinstance(message, Heartbeat):
            history = self._workers.setdefault(message.worker, _WorkerHistory(message))
            history.heartbeat, count = message, message.counters.get("batches", 0)
            if history.batches and count < history.batches[-1][1]:  # its bridge has restarted
                history.batches.clear()
            history.batches.append((now, count))
            while len(history.batches) > 2 and now - history.batches[0][0] > _RATE_WINDOW:
                history.batches.popleft()

    def rows(self, now: float) -> list[WorkerRow]:
        self._workers = {
            name: history
            for name, history in sorted(self._workers.items())
            if now - history.batches[-1][0] <= history.heartbeat.timeout
        }
        return [_row(history) for history in self._workers.values()]


def _row(history: _WorkerHistory) -> WorkerRow:
    described, counters = history.heartbeat.description, history.heartbeat.counters
    return WorkerRow(
        worker=history.heartbeat.worker,
        engine=described.engine,
        model=described.model,
        state=described.state,
        accuracy=described.accuracy,
        reasons=described.reasons,
        blocks={tier: counters.get(tier, 0) for tier in TierMatch._fields},
        batches_per_second=history.rate(),
        idle_ms=counters.get("idle_ms"),
        lag_ms=counters.get("lag_ms"),
        gaps=counters.get("gaps", 0),
        losses=counters.get("losses", 0),
        load=history.heartbeat.load,
        drained=described.drained,
        asleep=described.asleep,
    )
