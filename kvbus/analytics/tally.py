"""Adds up the accounts of requests into a report, in bounded memory."""

from collections.abc import Mapping
from operator import add
from typing import Any

from msgspec.structs import asdict, replace

from kvbus.analytics.causes.account import Account, Change
from kvbus.analytics.merging import in_periods, sum_of_totals
from kvbus.analytics.report import (
    CAUSES,
    OTHERS,
    SCALES,
    Cause,
    CurvePoint,
    Part,
    Period,
    PromptChange,
    Queue,
    Report,
    Totals,
    Waits,
    WorkerTotals,
)

_MOST_NAMES = 1000  # of each kind
_MOST_PERIODS = 240
_MOST_CHANGES = 1000
_SHOWN_CHANGES = 20


class Counts:
    """The running figures of one `Totals`."""

    __slots__ = (
        "best",
        "cached",
        "curve",
        "curve_prompt",
        "misses",
        "predicted",
        "predicted_prompt",
        "prompt",
        "requests",
        "uncounted",
    )

    def __init__(self) -> None:
        self.requests = self.prompt = self.cached = self.best = 0
        self.predicted = self.predicted_prompt = self.uncounted = self.curve_prompt = 0
        self.misses: dict[Cause, int] = dict.fromkeys(CAUSES, 0)
        self.curve = [0] * len(SCALES)

    def add(self, account: Account) -> None:
        if account.basis == "none":
            self.uncounted += 1
            return
        if account.basis == "prediction":
            self.predicted += 1
            self.predicted_prompt += account.prompt_tokens
        self.requests += 1
        self.prompt += account.prompt_tokens
        self.cached += account.cached_tokens
        self.best += account.best_cached_tokens
        for cause, tokens in account.misses.items():
            self.misses[cause] += tokens
        if account.curve and account.prompt_tokens:
            self.curve_prompt += account.prompt_tokens
            self.curve = list(map(add, self.curve, account.curve))

    def fields(self, capacity_tokens: int) -> dict[str, Any]:
        curve = [
            CurvePoint(
                scale=scale,
                capacity_tokens=round(scale * capacity_tokens),
                prompt_tokens=self.curve_prompt,
                cached_tokens=cached,
                hit_rate=cached / self.curve_prompt,
            )
            for scale, cached in zip(SCALES, self.curve, strict=True)
            if self.curve_prompt
        ]
        return {
            "requests": self.requests,
            "prompt_tokens": self.prompt,
            "cached_tokens": self.cached,
            "misses": dict(self.misses),
            "best_cached_tokens": self.best,
            "predicted_requests": self.predicted,
            "predicted_prompt_tokens": self.predicted_prompt,
            "uncounted_requests": self.uncounted,
            "curve": curve,
        }


class _CountsByName(dict[str, Counts]):
    def __missing__(self, name: str) -> Counts:
        return self.setdefault(name if len(self) < _MOST_NAMES else OTHERS, Counts())


class Tally:
    """Times are in seconds. A name that is None or empty is not listed."""

    def __init__(self, start: float) -> None:
        self.models = _CountsByName()
        self._workers = _CountsByName()
        self._tenants = _CountsByName()
        self._start = start
        self._period_seconds = 1.0
        self._periods: dict[float, Period] = {}
        self._changes: dict[tuple[str, str | None, Part, int | None], PromptChange] = {}
        self._waits = Waits()
        self._tenant_waits: dict[str, Waits] = {}

    def add(self, account: Account, *, at: float, model: str, worker: str | None, tenant: str | None) -> None:
        self.models[model].add(account)
        if worker:
            self._workers[worker].add(account)
        if tenant:
            self._tenants[tenant].add(account)
        if account.basis != "none":
            period = self._period(at)
            period.requests += 1
            period.prompt_tokens += account.prompt_tokens
            period.cached_tokens += account.cached_tokens
            period.best_cached_tokens += account.best_cached_tokens
        if account.change:
            self._add_change(account.change, account.misses.get("changed_prompt", 0), model, tenant)

    def add_wait(self, seconds: float, reason: str | None, tenant: str | None) -> None:
        tables = [self._waits]
        if tenant:
            has_room = tenant in self._tenant_waits or len(self._tenant_waits) < _MOST_NAMES
            tables.append(self._tenant_waits.setdefault(tenant if has_room else OTHERS, Waits()))
        for waits in tables:
            waits.requests += 1
            waits.seconds += seconds
            waits.longest_seconds = max(waits.longest_seconds, seconds)
            if reason:
                waits.reasons[reason] = waits.reasons.get(reason, 0) + 1

    def report(self, *, end: float, capacities: Mapping[str, int]) -> Report:
        """`capacities` has the tokens that each model's caches hold now."""
        capacity = sum(capacities.values())
        models = {
            name: Totals(**counts.fields(capacities.get(name, 0))) for name, counts in self.models.items()
        }
        totals = sum_of_totals(list(models.values()))
        totals["curve"] = [replace(p, capacity_tokens=round(p.scale * capacity)) for p in totals["curve"]]
        models.pop("", None)
        report = Report(
            **totals,
            start=self._start,
            end=end,
            capacity_tokens=capacity,
            models=models,
            workers={name: WorkerTotals(**counts.fields(capacity)) for name, counts in self._workers.items()},
            tenants={name: Totals(**counts.fields(capacity)) for name, counts in self._tenants.items()},
            period_seconds=self._period_seconds,
            history=[replace(self._periods[start]) for start in sorted(self._periods)],
            changes=self._costliest_changes(_SHOWN_CHANGES),
            queue=Queue(**asdict(self._waits), tenants=dict(self._tenant_waits)),
        )
        report.notes = _notes(report)
        return report

    def _period(self, at: float) -> Period:
        while at - self._start > self._period_seconds * _MOST_PERIODS:
            self._period_seconds *= 2
            longer = in_periods(self._periods.values(), self._period_seconds)
            self._periods = {period.start: period for period in longer}
        start = at // self._period_seconds * self._period_seconds
        return self._periods.get(start) or self._periods.setdefault(start, Period(start=start))

    def _add_change(self, change: Change, tokens: int, model: str, tenant: str | None) -> None:
        place = model, tenant, change.part, change.message
        before = self._changes.get(place)
        self._changes[place] = PromptChange(
            model=model,
            tenant=tenant,
            part=change.part,
            message=change.message,
            offset=min(change.offset, before.offset) if before else change.offset,
            requests=1 + (before.requests if before else 0),
            tokens=tokens + (before.tokens if before else 0),
        )
        if len(self._changes) > _MOST_CHANGES:
            kept = self._costliest_changes(_MOST_CHANGES // 2)
            self._changes = {(each.model, each.tenant, each.part, each.message): each for each in kept}

    def _costliest_changes(self, count: int) -> list[PromptChange]:
        return sorted(self._changes.values(), key=lambda change: -change.tokens)[:count]


def _notes(totals: Totals) -> list[str]:
    """They hold no figure, so that those of several routers read as one."""
    notes = []
    if totals.predicted_requests:
        notes.append(
            "Some hits are the router's prediction, because it saw no count of cached tokens in those responses. "
            "The engines may not report it, a gateway may not show it, or the clients may have left early."
        )
    if totals.uncounted_requests:
        notes.append("Some requests are left out, because they had no usage and could not be tokenized.")
    if totals.misses["unknown"]:
        notes.append(
            "Misses are `unknown` where a worker's events do not show what became of the blocks, and where the "
            "router did not have the prompt's tokens, as for the follow-up of a stored response."
        )
    if totals.requests and not totals.curve:
        notes.append(
            "There is no curve, because the size of the caches or the prompts' tokens are not known."
        )
    return notes
