"""Sends a worker a new prompt twice, and compares each prediction with the engine's own figure."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from kvbus.base.errors import KvbusError
from kvbus.consumer.answers import WorkerStatus
from kvbus.consumer.view import View
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.requests import Server

_ORDINARY_TOKENS = range(300, 1000)  # in any vocabulary, and special in few
_USUAL_BLOCK, _HYBRID_BLOCK = 128, 1056  # the largest of each, for a worker that has not yet shown its own
_SETTLED = 0.3  # seconds without a change, after which a prompt's events are taken to have all come

Pair = tuple[int, int | None]  # predicted, and reported


async def probe(name: str, view: View, server: Server, wait: float) -> Finding:
    block = server.status.block_size
    try:
        length, pairs = await _twice(name, view, server, block or _USUAL_BLOCK, wait)
    except KvbusError as error:
        return Finding.from_words("fault", name, "cannot_probe", error)
    if not block and not any(pairs[1]):
        with suppress(KvbusError):  # it may be too long for the model
            length, pairs = await _twice(name, view, server, _HYBRID_BLOCK, wait)
    return _judge(name, length, pairs, view.workers().get(name, server.status))


async def _twice(name: str, view: View, server: Server, block: int, wait: float) -> tuple[int, list[Pair]]:
    tokens = random.choices(_ORDINARY_TOKENS, k=2 * block + 8)

    def predict() -> int:
        return view.match(tokens, server.status.model).get(name, 0)

    first = predict(), await server.cached_tokens(tokens)
    await _settle(predict, wait)
    return len(tokens), [first, (predict(), await server.cached_tokens(tokens))]


async def _settle(predict: Callable[[], int], wait: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(wait):
            while not predict():
                await asyncio.sleep(0.01)
    before = 0
    while before < (before := predict()):
        await asyncio.sleep(_SETTLED)


def _judge(name: str, length: int, pairs: list[Pair], status: WorkerStatus) -> Finding:
    (cold, said_cold), (warm, said_warm) = pairs
    predicted = f"for a new prompt of {length} tokens, kvbus predicted {cold} cached and then {warm}"
    page = f"docs/{status.engine}.md"
    if said_warm is None:
        fix = "start the engine with its flag for reporting cached tokens, which docs/router.md gives"
        return Finding("warning", name, "no_cached_tokens", f"{predicted}; the engine reports none", fix)
    text = f"{predicted}; the engine reported {said_cold or 0} and {said_warm}"  # some leave a 0 out
    # Some engines count part blocks too.
    if not all(0 <= (said or 0) - ours < max(status.block_size, 1) for ours, said in pairs):
        fix = (
            f"check that `events` and `url` are of one engine and rank, and its options against {page}; "
            f"the worker's accuracy is {status.accuracy}"
        )
        return Finding("fault", name, "probe_differs", text, fix)
    if not warm:
        return Finding("fault", name, "cache_off", text, f"turn on its prefix cache, as {page} shows")
    return Finding("ok", name, "probe", text)
