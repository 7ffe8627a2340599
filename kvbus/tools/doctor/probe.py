"""Sends a worker a new prompt twice, and compares each prediction with the engine's own figure."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from kvbus.base.errors import KvbusError
from kvbus.consumer.answers import WorkerStatus
from kvbus.consumer.view import View
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.requests import WorkerClient

_ORDINARY_TOKENS = range(300, 1000)  # ids that every vocabulary has, and few use for special tokens
# A worker shows its block size only once it has stored a block. Until then, the probe assumes the largest
# that is usual, and then the largest that a hybrid model uses.
_USUAL_BLOCK, _HYBRID_BLOCK = 128, 1056
_SETTLED = 0.3  # seconds without a change, after which a prompt's events are taken to have all come

# The cached tokens that kvbus predicted, and those that the engine reported.
_Outcome = tuple[int, int | None]


async def probe(name: str, view: View, client: WorkerClient, wait: float) -> Finding:
    block = client.status.block_size
    try:
        length, outcomes = await _send_twice(name, view, client, block or _USUAL_BLOCK, wait)
    except KvbusError as error:
        return Finding.from_message("fault", name, "cannot_probe", error)
    if not block and not any(outcomes[1]):
        with suppress(KvbusError):  # it may be too long for the model
            length, outcomes = await _send_twice(name, view, client, _HYBRID_BLOCK, wait)
    return _judge(name, length, outcomes, view.workers().get(name, client.status))


async def _send_twice(
    name: str, view: View, client: WorkerClient, block: int, wait: float
) -> tuple[int, list[_Outcome]]:
    tokens = random.choices(_ORDINARY_TOKENS, k=2 * block + 8)

    def predict() -> int:
        return view.match(tokens, client.status.model).get(name, 0)

    first = predict(), await client.cached_tokens(tokens)
    await _wait_for_events(predict, wait)
    return len(tokens), [first, (predict(), await client.cached_tokens(tokens))]


async def _wait_for_events(predict: Callable[[], int], wait: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(wait):
            while not predict():
                await asyncio.sleep(0.01)
    before = 0
    while before < (before := predict()):
        await asyncio.sleep(_SETTLED)


def _judge(name: str, length: int, outcomes: list[_Outcome], status: WorkerStatus) -> Finding:
    (cold, reported_cold), (warm, reported_warm) = outcomes
    predicted = f"for a new prompt of {length} tokens, kvbus predicted {cold} cached and then {warm}"
    page = f"docs/{status.engine}.md"
    if reported_warm is None:
        fix = "start the engine with its flag for reporting cached tokens, which docs/router.md gives"
        return Finding("warning", name, "no_cached_tokens", f"{predicted}; the engine reports none", fix)
    text = (
        f"{predicted}; the engine reported {reported_cold or 0} and {reported_warm}"  # some engines omit a 0
    )
    # Some engines also count a partly matching block, so they may report up to a block more.
    if not all(0 <= (reported or 0) - ours < max(status.block_size, 1) for ours, reported in outcomes):
        fix = (
            f"check that `events` and `url` belong to the same engine and rank, and check its options against {page}; "
            f"the worker's accuracy is {status.accuracy}"
        )
        return Finding("fault", name, "probe_differs", text, fix)
    if not warm:
        return Finding("fault", name, "cache_off", text, f"turn on its prefix cache, as {page} shows")
    return Finding("ok", name, "probe", text)
