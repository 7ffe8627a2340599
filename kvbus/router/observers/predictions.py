"""Compares the cache hit that the router predicted with the one that the engine reports."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from kvbus.base.throttle import Throttle
from kvbus.router.evidence.witness import Watch, Witness
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import UNHEARD, FleetWorker
from kvbus.router.observers.metrics import RouterMetrics
from kvbus.router.record import LegRecord
from kvbus.stream.messages import Description

log = logging.getLogger("kvbus")

_MOST_UNCONFIRMED = 16
_DOUBT_SECONDS = 3600.0  # longer than the pauses in a conversation whose cache could last

Verdict = Literal["agrees", "template", "too_high", "too_low"]


class Comparison(NamedTuple):
    """The router's figures for one request, beside the engine's."""

    length: int  # of the prompt, as the router tokenized it
    predicted: int
    block_size: int
    prompt_tokens: int  # this and the next are the engine's
    cached_tokens: int
    watch: Watch | None = None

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

    def __init__(self, life: int = 0) -> None:
        self.life = life  # the worker's, since a restarted engine may have other flags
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


class PredictionCheck:
    """Counts each verdict, logs the cause of a difference, and gives the figures to the tokenizer and the witness."""

    def __init__(
        self, fleet: Fleet, metrics: RouterMetrics, witness: Witness, clock: Callable[[], float]
    ) -> None:
        self._fleet = fleet
        self._witness = witness
        self._metrics = metrics
        self._clock = clock
        self._reports: WeakKeyDictionary[FleetWorker, HitReports] = WeakKeyDictionary()
        self._warnings = Throttle()

    def observe(self, leg: LegRecord) -> None:
        worker, prediction = leg.worker, leg.prediction
        if prediction and prediction.watch:
            self._witness.end(prediction.watch, will_report=leg.prompt_tokens == prediction.prompt_tokens)
        if not prediction or leg.prompt_tokens is None:
            return
        comparison = Comparison(
            length=prediction.prompt_tokens,
            predicted=prediction.cached_tokens,
            block_size=worker.description.block_size,
            prompt_tokens=leg.prompt_tokens,
            cached_tokens=leg.cached_tokens or 0,
            watch=prediction.watch,
        )
        # No hit, where none was predicted, would also be the result of wrong tokens.
        is_telling = leg.cached_tokens is not None and (leg.cached_tokens or prediction.cached_tokens)
        hit_agrees = comparison.verdict == "agrees" if is_telling else None
        for guess in prediction.guesses:
            guess.learn_from(leg.prompt_tokens, hit_agrees=hit_agrees)
        if leg.prompt_tokens != prediction.prompt_tokens:
            self._fleet.tokens_doubted_until[worker.model] = self._clock() + _DOUBT_SECONDS
        reports = self._reports.get(worker)
        if not reports or reports.life != worker.life:
            reports = self._reports[worker] = HitReports(worker.life)
        for each in reports.settle(comparison, reported=leg.cached_tokens is not None):
            self._count(worker, each)
            if each.watch:
                self._witness.report(
                    each.watch,
                    prompt_tokens=each.length,
                    predicted=each.predicted,
                    reported=each.cached_tokens,
                )

    def _count(self, worker: FleetWorker, comparison: Comparison) -> None:
        metrics, name, verdict = self._metrics, worker.name, comparison.verdict
        metrics.count(metrics.compared, name, verdict)
        metrics.count(metrics.prompt, name, amount=comparison.prompt_tokens)
        metrics.count(metrics.predicted, name, amount=comparison.predicted)
        metrics.count(metrics.reported, name, amount=comparison.cached_tokens)
        # With no events, every hit is a surprise. The bridge has said why.
        is_expected = worker.state == UNHEARD and verdict == "too_low"
        if verdict != "agrees" and not is_expected and self._warnings.allows((name, verdict), self._clock()):
            why = comparison.explain(worker.state, worker.description)
            log.warning("%s (%s, %s): %s", name, worker.state, worker.description.accuracy, why)
