"""Judges each block that a worker gains: was it computed, and had the fleet computed it before?"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kvbus.analytics.audit.blocks import (
    GPU,
    LEADS_ON,
    MARK_BITS,
    MOST_BLOCKS,
    REMOTE,
    REMOVED,
    Holding,
    Removal,
    SampledBlocks,
)
from kvbus.analytics.audit.findings import SET_ASIDE, WASTES, Findings, WorkerFindings
from kvbus.base.terms import LIVE
from kvbus.stream.messages import Description, Heartbeat, Snapshot, Update

_NEW = "new"  # the verdict on tokens that are computed for the first time
_MOST_DEPARTED = 1024  # workers that have left and are still listed

_holding = lru_cache(1024)(Holding)  # so that equal ones share their memory


@dataclass(kw_only=True)
class _Worker:
    name: str
    description: Description
    removal: Removal  # of the blocks that it has lost since its last heartbeat
    unseen_removal: Removal | None = None  # of those that went with its last loss of events
    counters: Mapping[str, int] | None = None
    tokens: Counter[str] = field(default_factory=Counter)  # by verdict
    leading_tokens: int = 0  # the latest ones, which others hold but cannot resume at


class Auditor:
    """A `Watcher` of a consumer's replicas. It does no I/O, and `clock` gives it the time in seconds."""

    def __init__(self, clock: Callable[[], float], *, most_blocks: int = MOST_BLOCKS) -> None:
        self.blocks = SampledBlocks(most_blocks)
        self._clock = clock
        self._started = clock()
        self._workers: dict[str, _Worker] = {}
        self._departed: dict[str, None] = {}  # the oldest first
        self._unlisted: Counter[str] = Counter()  # the tokens of workers that left long ago
        self._has_seen_leading_blocks = False

    def take(self, message: Update | Snapshot | Heartbeat) -> None:
        if not (worker := self._described(message)):
            return
        if isinstance(message, Heartbeat):
            self._explain_removals(worker, message.counters)
            return
        described = worker.description
        is_snapshot = isinstance(message, Snapshot)
        if described.role == "decode" and not is_snapshot:
            # It takes no part in the choice of who computes a prompt, so its blocks are not even kept.
            worker.tokens["handed_over"] += _stored_entries(message.marks) * described.block_size
        elif described.role != "decode":
            self._apply(worker, message, is_known_cache=is_snapshot or described.state != LIVE)

    def forget(self, worker: str) -> None:
        self.blocks.remove_all(Removal(worker, self._clock(), "cleared"))
        if worker in self._workers:
            self._departed[worker] = None
        if len(self._departed) > _MOST_DEPARTED:
            oldest = next(iter(self._departed))
            del self._departed[oldest]
            self._unlisted += self._workers.pop(oldest).tokens

    def findings(self) -> Findings:
        workers = {
            name: WorkerFindings(
                **_counts(worker.tokens),
                model=worker.description.model,
                role=worker.description.role,
                accuracy=worker.description.accuracy,
                reasons=worker.description.reasons,
            )
            for name, worker in sorted(self._workers.items())
        }
        tokens = sum((worker.tokens for worker in self._workers.values()), self._unlisted)
        seconds = self._clock() - self._started
        return Findings(**_counts(tokens), seconds=seconds, workers=workers, notes=self._notes(workers))

    def _described(self, message: Update | Snapshot | Heartbeat) -> _Worker | None:
        name = message.worker
        self._departed.pop(name, None)
        worker = self._workers.get(name)
        if not (description := message.description):
            return worker
        if not worker:
            worker = _Worker(name=name, description=description, removal=Removal(name, self._clock()))
            self._workers[name] = worker
        worker.description = description
        return worker

    def _explain_removals(self, worker: _Worker, counters: Mapping[str, int]) -> None:
        """A clear and a loss of events both remove entries as an eviction does. Only the counters tell them apart."""
        if (before := worker.counters) is not None:
            if counters.get("losses", 0) > before.get("losses", 0):
                worker.removal.cause = "unseen"
                worker.unseen_removal = worker.removal
            if counters.get("clears", 0) > before.get("clears", 0):
                worker.removal.cause = "cleared"
                # An engine's restart shows first as a loss, and as a clear only with its first batch.
                if worker.unseen_removal:
                    worker.unseen_removal.cause = "cleared"
        worker.counters = counters
        worker.removal = Removal(worker.name, self._clock())

    def _apply(self, worker: _Worker, message: Update | Snapshot, *, is_known_cache: bool) -> None:
        blocks = self.blocks
        described = worker.description
        now = self._clock()
        for block, mark in blocks.sample(message.hashes, message.marks):
            if mark == REMOVED:
                worker.removal.at = now
                blocks.remove(block, worker.removal)
                continue
            tokens = described.block_size * blocks.weight
            if is_known_cache:
                worker.tokens["snapshots"] += tokens
            elif not blocks.is_held_by(worker.name, block):
                self._judge(worker, block, mark, now)
            before = blocks.hold(
                worker.name, block, _holding(mark, described.block_size, described.role == "prefill")
            )
            if before and GPU < before.mark <= REMOTE and mark == GPU and not is_known_cache:
                worker.tokens["other_tiers"] += tokens
        blocks.make_room(now)

    def _judge(self, worker: _Worker, block: int, mark: int, now: float) -> None:
        """Count a block that the worker did not have."""
        weight = self.blocks.weight
        block_size = worker.description.block_size
        holdings = self.blocks.holdings_of(block)
        verdict = _verdict(worker, mark, holdings, self.blocks.recent_removal(block, now))
        worker.tokens[verdict] += block_size * weight
        self._has_seen_leading_blocks |= mark == LEADS_ON
        if verdict == "elsewhere":
            # A worker that can resume here could have reused all that leads here. And if its blocks are larger,
            # it had the tokens before this block too, under no hash that this worker uses.
            unmatched = max(min(holding.block_size for holding in holdings) - block_size, 0) * weight
            earlier = min(worker.leading_tokens + unmatched, worker.tokens[_NEW])
            worker.tokens[_NEW] -= earlier
            worker.tokens["elsewhere"] += earlier
        is_leading = verdict == _NEW and bool(holdings)
        worker.leading_tokens = worker.leading_tokens + block_size * weight if is_leading else 0

    def _notes(self, workers: Mapping[str, WorkerFindings]) -> list[str]:
        notes = []
        if inexact := sum(worker.accuracy != "exact" for worker in workers.values()):
            notes.append(
                f"{inexact} of {len(workers)} workers are not exact. A block that such a worker had all along "
                "counts as computed when its bridge first learns of it."
            )
        if self._has_seen_leading_blocks:
            notes.append(
                "A model has sliding windows or Mamba layers. The bus shows only where it can resume, "
                "so its figures are estimates."
            )
        if self.blocks.weight > 1:
            notes.append(
                f"To bound its memory, the audit sampled as few as 1 in {self.blocks.weight} blocks."
            )
        return notes


def _verdict(worker: _Worker, mark: int, holdings: list[Holding], removal: Removal | None) -> str:
    if removal and removal.cause == "unseen" and removal.worker == worker.name:
        return "snapshots"
    if worker.description.role != "prefill" and any(holding.is_on_prefill_worker for holding in holdings):
        return "handed_over"
    # A remote store is shared, so the worker can load from it what any other has put there.
    if GPU < mark <= REMOTE or any(holding.mark == REMOTE for holding in holdings):
        return "other_tiers"
    if any(holding.mark != LEADS_ON for holding in holdings):
        return "elsewhere"
    if removal and removal.cause != "unseen" and not holdings:
        return "evicted" if removal.cause == "evicted" else "lost"
    return _NEW


def _stored_entries(marks: bytes) -> int:
    return sum(mark & MARK_BITS == GPU for mark in marks)


def _counts(tokens: Counter[str]) -> dict[str, Any]:
    again = {waste: tokens[waste] for waste in WASTES}
    return {
        "computed_tokens": tokens[_NEW] + sum(again.values()),
        "computed_again": again,
        "set_aside": {reason: tokens[reason] for reason in SET_ASIDE},
    }
