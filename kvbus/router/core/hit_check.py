"""Compares the cache hit that the router predicted with the one that the engine reports. No I/O."""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvbus.stream.messages import Description

_KEPT_AT_START = 2 << 10
_KEPT_OF_A_STREAM, _KEPT_OF_A_WHOLE = 2 << 10, 16 << 10
_MOST_UNCONFIRMED = 16

Verdict = Literal["agrees", "template", "too_high", "too_low"]


class ResponseEnds:
    """Keeps the first and last bytes of a response as it passes, because engines put its id and usage there."""

    __slots__ = ("_kept", "end", "start")

    def __init__(self, streamed: bool) -> None:
        self.start, self.end = b"", bytearray()
        self._kept = _KEPT_OF_A_STREAM if streamed else _KEPT_OF_A_WHOLE

    def add(self, chunk: bytes) -> None:
        end = self.end
        if len(end) > 2 * self._kept:
            del end[: -self._kept]
        end += chunk[-_KEPT_OF_A_WHOLE:]

    def add_to_start(self, chunk: bytes) -> bool:
        """Return whether there is room for more."""
        self.start += chunk[: _KEPT_AT_START - len(self.start)]
        return len(self.start) < _KEPT_AT_START


class Comparison(NamedTuple):
    """The router's figures for one request, beside the engine's."""

    length: int  # of the prompt, as the router tokenized it
    predicted: int
    block_size: int
    prompt_tokens: int  # this and the next are the engine's
    cached_tokens: int

    @property
    def verdict(self) -> Verdict:
        # Some engines also count the cached part of a block, so a difference of under one block is none.
        if abs(self.cached_tokens - self.predicted) < max(self.block_size, 1):
            return "agrees"
        if self.prompt_tokens != self.length:
            return "template"
        return "too_high" if self.predicted > self.cached_tokens else "too_low"

    def explain(self, state: str, worker: Description) -> str:
        """Say why the figures differ, for a worker in this state."""
        admitted = ("at_most" if self.verdict == "too_high" else "at_least", "estimate")
        if self.verdict == "template":
            cause = (
                f"the engine's prompt has {self.prompt_tokens} tokens and the router's has {self.length}, "
                "so their chat templates or tokenizers differ; give them the same"
            )
        elif worker.reasons and (worker.accuracy in admitted or state != "live"):
            cause = f"the worker says why: {'; '.join(worker.reasons)}"
        elif state != "live":
            cause = f"a worker that is {state} matches nothing; see it in GET /workers"
        else:
            cause = "the prompts are of one length, so the index was stale; see the worker in GET /workers"
            cause += f", which also says: {'; '.join(worker.reasons)}" if worker.reasons else ""
        return f"{self.predicted} cached tokens were predicted and {self.cached_tokens} reported: {cause}"


class HitReports:
    """Decides what it means when one worker's response gives no figure for its hit.

    Every engine leaves the figure out unless it is told to report it, and some also do when it is 0. A
    missing figure that would be a drift therefore counts only once a later response has a figure again.
    """

    def __init__(self) -> None:
        self._has_reported = False
        self._unconfirmed: deque[Comparison] = deque(maxlen=_MOST_UNCONFIRMED)

    def settle(self, comparison: Comparison, reported: bool) -> Sequence[Comparison]:
        """Return the comparisons that now count. Unless it was `reported`, this one has a hit of 0."""
        if reported:
            # A full queue is too many misses in a row: the engine had stopped reporting.
            earlier = list(self._unconfirmed) if len(self._unconfirmed) < _MOST_UNCONFIRMED else []
            self._has_reported = True
            self._unconfirmed.clear()
            return [*earlier, comparison]
        if self._has_reported and comparison.verdict != "agrees":
            self._unconfirmed.append(comparison)
        return [comparison] if self._has_reported and not self._unconfirmed else []
