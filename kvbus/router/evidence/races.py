"""Tells a race from a hidden rule, by what the stream said of a prompt's own entries while its request ran.

A prediction is of the cache as the index had it. By the time that the engine looks the prompt up, it may have evicted
the prefix, or another request may have cached it. The engine's hit then says nothing of its rules.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import LIVE, Tier
from kvbus.consumer.prompts import TokenPrompt
from kvbus.stream.messages import Description, Update, Verdict

# Another request of this router that needed the same block: one that ran at the same time, or that had just ended.
Sibling: TypeAlias = Literal["running", "ended"] | None

_HASH_BYTES = 8
_TIER_BITS = 7  # of a mark. schemas/README.md explains its values
_GPU_MARK = Tier.GPU + 1
_RESUMABLE = range(_GPU_MARK, len(Tier) + 1)


class PromptEntries:
    """The hashes under which one worker publishes the prefixes of one prompt."""

    def __init__(self, prompt: TokenPrompt, worker: Description, canonical: CanonicalHash) -> None:
        self._lookahead = worker.lookahead
        self._step = math.gcd(worker.block_size, worker.lookahead)
        state = canonical.first_state(worker.model, prompt.adapter, prompt.salt)
        self._packed = canonical.native.block_hashes(
            prompt.ids, self._step, state, canonical.marks(prompt.media)
        )

    def mark_in(self, update: Update, tokens: int) -> int | None:
        """The mark that the update gives the prefix of this length, or None if it leaves it alone."""
        end = (tokens + self._lookahead) // self._step * _HASH_BYTES
        wanted = self._packed[end - _HASH_BYTES : end]
        found = update.hashes.find(wanted) if wanted else -1
        while found > 0 and found % _HASH_BYTES:
            found = update.hashes.find(wanted, found + 1)
        return None if found < 0 else update.marks[found // _HASH_BYTES] & _TIER_BITS

    def has_stores_of_others(self, update: Update) -> bool:
        """Whether the update also puts blocks of some other prompt on the GPU."""
        own = set(memoryview(self._packed).cast("Q"))
        entries = zip(memoryview(update.hashes).cast("Q"), update.marks, strict=True)
        return any(mark & _TIER_BITS == _GPU_MARK and entry not in own for entry, mark in entries)


@dataclass(frozen=True, kw_only=True)
class Course:
    """What became of one request, and of its worker's cache meanwhile.

    Attributes:
        worker: As it was when the prediction was made.
        earlier: The updates that are known from before it was booked. The last may have come just after its match.
        later: All those since, up to when even late events must have arrived.
        sibling_sequence: The number of the last update before a sibling that has ended was booked.
        blocks_returned: Whether a block was evicted and stored again too quickly for an update to show it.
    """

    verdict: Verdict
    entries: PromptEntries
    worker: Description
    earlier: Sequence[Update]
    later: Sequence[Update]
    sibling: Sibling
    sibling_sequence: int
    blocks_returned: bool

    @property
    def may_be_a_race(self) -> bool:
        described = (each.description for each in self.later if each.description)
        if any(each.state != LIVE or each.accuracy != self.worker.accuracy for each in described):
            return True
        verdict, size = self.verdict, self.worker.block_size
        if verdict.errs(size) == "high":
            return self.blocks_returned or self._lost_its_prefix()
        if verdict.errs(size) is None and verdict.tier == Tier.GPU:
            return False
        # The hit was larger than predicted, or it needed a slower tier unless another request had loaded it first.
        return self._was_cached_by_another(verdict.whole_blocks(size))

    @property
    def engine_stored_these_tokens(self) -> bool:
        """Whether the engine announced the prompt's last whole block, which proves all the tokens up to there."""
        size = self.worker.block_size
        last = (self.verdict.prompt_tokens - self.worker.lookahead) // size * size
        return any(self._marks(self.later, last))

    def _marks(self, updates: Sequence[Update], tokens: int) -> Iterator[int]:
        marks = (self.entries.mark_in(each, tokens) for each in updates)
        return (mark for mark in marks if mark is not None)

    def _lost_its_prefix(self) -> bool:
        predicted = self.verdict.predicted
        marks = (self._mark_when_booked(predicted), *self._marks(self.later, predicted))
        return any(mark is not None and mark not in _RESUMABLE for mark in marks)

    def _mark_when_booked(self, tokens: int) -> int | None:
        return next(self._marks(self.earlier[::-1], tokens), None)

    def _was_cached_by_another(self, hit: int) -> bool:
        """The request stores its prefix on the GPU too, so the question is whose store came first."""
        is_larger = hit > self.verdict.predicted
        serves = _RESUMABLE if is_larger else (_GPU_MARK,)
        if self._mark_when_booked(hit) in serves:
            return True
        first = next((each for each in self.later if self.entries.mark_in(each, hit) in serves), None)
        if first is None:
            return False
        if self.sibling == "running" or (self.sibling and not self._had_shown_siblings_store(hit)):
            return True
        after = hit + self.worker.block_size
        if after + self.worker.reserve <= self.verdict.prompt_tokens:
            # The request's own store goes on past its hit, and is of this prompt alone.
            return not self.entries.mark_in(first, after) or self.entries.has_stores_of_others(first)
        # Nothing sets its store apart from that of an equal prompt. But a block that the engine is known to have had,
        # and that no sibling is known to have wanted, is far more likely to have come from a tier.
        return is_larger and self._mark_when_booked(hit) != 0

    def _had_shown_siblings_store(self, hit: int) -> bool:
        since = [each for each in self.earlier if each.sequence > self.sibling_sequence]
        return _GPU_MARK in self._marks(since, hit)
