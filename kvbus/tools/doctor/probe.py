"""Sends a worker new prompts, and compares each prediction with the engine's own figure."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress

from kvbus.base.errors import KvbusError
from kvbus.base.terms import MAY_BE_HIGH, MAY_BE_LOW
from kvbus.consumer.answers import WorkerStatus
from kvbus.consumer.view import View
from kvbus.net.waiting import wait_until
from kvbus.plugin import Measurement
from kvbus.plugin.registry import installed
from kvbus.tools.doctor.findings import Finding, Level
from kvbus.tools.doctor.requests import WorkerClient, new_tokens

# A worker shows its block size only once it has stored a block. Until then, the probe assumes the largest
# that is usual, and then the largest that a hybrid model uses.
_USUAL_BLOCK, _HYBRID_BLOCK = 128, 1056
_SETTLED = 0.3  # seconds without a change, after which a prompt's events are taken to have all come

# The cached tokens that kvbus predicted, and those that the engine reported.
_Outcome = tuple[int, int | None]


class _ProbedWorker:
    """The `LiveWorker` that a plugin measures."""

    def __init__(self, name: str, view: View, client: WorkerClient, wait: float) -> None:
        self._name, self._view, self._client, self._wait = name, view, client, wait
        self.block_size, self.reasons = client.status.block_size, client.status.reasons

    @property
    def status(self) -> WorkerStatus:
        return self._view.workers().get(self._name, self._client.status)

    def new_tokens(self, count: int) -> list[int]:
        return new_tokens(count)

    async def serve(self, tokens: Sequence[int]) -> tuple[int, int]:
        # A short prompt may rightly never match, so its events get only a moment.
        predicted, reported = await self._serve(tokens, min(self._wait, _SETTLED))
        return predicted, reported or 0

    async def send_twice(self, block: int) -> tuple[int, list[_Outcome]]:
        """Serve a new prompt of a little over two blocks twice. Return its length, and both outcomes."""
        tokens = self.new_tokens(2 * block + 8)
        outcomes = [await self._serve(tokens, self._wait), await self._serve(tokens, 0)]
        self.block_size, self.reasons = self.status.block_size, self.status.reasons
        return len(tokens), outcomes

    async def _serve(self, tokens: Sequence[int], wait: float) -> _Outcome:
        def predict() -> int:
            return self._view.match(tokens, self._client.status.model).get(self._name, 0)

        before = predict()
        reported = await self._client.cached_tokens(tokens)
        await wait_until(lambda: predict() != before, wait)
        latest = before
        while latest < (latest := predict()) and latest + self.block_size < len(tokens):
            await asyncio.sleep(_SETTLED)
        return before, reported


async def probe(name: str, view: View, client: WorkerClient, wait: float) -> list[Finding]:
    """Check one prediction, and then have the plugin measure the rules that events do not show."""
    worker, block = _ProbedWorker(name, view, client, wait), client.status.block_size
    try:
        length, outcomes = await worker.send_twice(block or _USUAL_BLOCK)
    except KvbusError as error:
        return [Finding.from_message("fault", name, "cannot_probe", error)]
    if not any(outcomes[1]):  # its blocks may be larger, or it may drop short hits
        with suppress(KvbusError):  # it may be too long for the model
            length, outcomes = await worker.send_twice(_HYBRID_BLOCK)
    measured: Sequence[Measurement] = ()
    engine = installed().added.get(client.status.engine)
    if engine and worker.block_size and outcomes[1][1] is not None:
        with suppress(KvbusError):  # the first probe has shown that the worker answers
            measured = await engine.measure(worker)
    rules = [_about_rule(name, each) for each in measured]
    return [_judge(name, length, outcomes, worker.status, rules), *rules]


def _about_rule(name: str, measured: Measurement) -> Finding:
    settings = " and ".join(f"`{key} = {json.dumps(value)}`" for key, value in measured.options.items())
    fixes = [settings and f"set {settings} in its [worker.options], or after its URL", measured.fix]
    return Finding("warning", name, "hidden_rule", measured.rule, "; ".join(filter(None, fixes)))


def _judge(
    name: str, length: int, outcomes: list[_Outcome], status: WorkerStatus, rules: list[Finding]
) -> Finding:
    (cold, reported_cold), (warm, reported_warm) = outcomes
    predicted = f"for a new prompt of {length} tokens, kvbus predicted {cold} cached and then {warm}"
    page = f"docs/engines/{status.engine}.md"
    if reported_warm is None:
        fix = "start the engine with its flag for reporting cached tokens, which docs/guides/router.md gives"
        return Finding("warning", name, "no_cached_tokens", f"{predicted}; the engine reports none", fix)
    # Some engines leave out a figure of 0.
    text = f"{predicted}; the engine reported {reported_cold or 0} and {reported_warm}"
    # Some engines also count a partly matching block, so they may report up to a block more.
    if not all(0 <= (reported or 0) - ours < max(status.block_size, 1) for ours, reported in outcomes):
        fix = (
            "check that `events` and `url` belong to the same engine and rank, and check its options against "
            f"{page}; the worker's accuracy is {status.accuracy}"
        )
        if not rules:
            return Finding("fault", name, "probe_differs", text, fix)
        errs = [
            MAY_BE_HIGH if ours > (theirs or 0) else MAY_BE_LOW
            for ours, theirs in outcomes
            if ours != (theirs or 0)
        ]
        level: Level = "warning" if all(status.accuracy in allowed for allowed in errs) else "fault"
        return Finding(level, name, "probe_differs", f"{text}, because {rules[0].text}", rules[0].fix)
    if not warm and not rules:
        return Finding("fault", name, "cache_off", text, f"turn on its prefix cache, as {page} shows")
    return Finding("ok", name, "probe", text)
