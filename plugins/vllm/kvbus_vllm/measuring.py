"""Finds the cache rules that vLLM's events do not show, by sending it prompts for `kvbus doctor --probe`."""

from collections.abc import Iterator

from kvbus.plugin import LiveWorker, Measurement
from kvbus_vllm.caveats import ASKS_ABOUT_EAGLE
from kvbus_vllm.doubts import BATCH_INVARIANT, MINIMUM_HIT
from kvbus_vllm.groups import NO_CHUNK_SIZE, PARTS
from kvbus_vllm.rehash import CANNOT_PLACE

_LONGEST_PROMPT = 8192
_LLAMA_4_CHUNK = 8192


async def measure(worker: LiveWorker) -> list[Measurement]:
    if layout := list(_about_layout(worker.reasons)):
        return layout
    return [*await _short_hits(worker), *await _last_tokens(worker)]


async def _short_hits(worker: LiveWorker) -> list[Measurement]:
    size = worker.block_size
    # The longest hit that the engine was seen to drop, and the length to try next, in blocks.
    dropped, blocks = 0, 1
    while (hit := await _repeat(worker, blocks)) == (blocks * size, 0):
        dropped, blocks = blocks, 2 * blocks
        if blocks * size > _LONGEST_PROMPT:
            return []
    predicted, reported = hit
    if dropped and predicted == reported + size:
        rule = "it gives up the last block that matches, as it does with EAGLE before 0.35"
        return [Measurement(rule, {"eagle": True}, "answers are then labelled as up to one block too high")]
    if not predicted or predicted != reported:
        return []
    if dropped:
        return [await _minimum_hit(worker, dropped, blocks)]
    if any(reason in ASKS_ABOUT_EAGLE for reason in worker.reasons):
        return [
            Measurement("it keeps the last block that matches, so EAGLE is not in the way", {"eagle": False})
        ]
    if MINIMUM_HIT.reason in worker.reasons:
        return [Measurement("it keeps a hit of one block, so it has no minimum hit", {"minimum_hit": 0})]
    return []


async def _last_tokens(worker: LiveWorker) -> list[Measurement]:
    """Repeat a prompt of one token over whole blocks, the only length for which batch invariance changes a hit."""
    if BATCH_INVARIANT.reason not in worker.reasons:
        return []
    tokens = worker.new_tokens(2 * worker.block_size + 1)
    await worker.serve(tokens)
    predicted, reported = await worker.serve(tokens)
    if predicted != len(tokens) - 1:
        return []
    keeps_two = reported < predicted
    rule = f"it computes {'the last two tokens' if keeps_two else 'only the last token'} of a cached prompt"
    return [Measurement(rule, {"batch_invariant": keeps_two})]


async def _repeat(worker: LiveWorker, blocks: int) -> tuple[int, int]:
    """Serve a new prompt of just over `blocks` blocks twice, and return the second hit: predicted, reported."""
    tokens = worker.new_tokens(blocks * worker.block_size + min(worker.block_size, 4))
    await worker.serve(tokens)
    return await worker.serve(tokens)


async def _minimum_hit(worker: LiveWorker, dropped: int, kept: int) -> Measurement:
    while kept - dropped > 1:
        middle = (dropped + kept) // 2
        dropped, kept = (dropped, middle) if (await _repeat(worker, middle))[1] else (middle, kept)
    tokens = dropped * worker.block_size
    rule = (
        f"it drops a hit of up to {tokens} tokens, as it does for a model that computes its last window again"
    )
    return Measurement(rule, {"minimum_hit": tokens})


def _about_layout(reasons: tuple[str, ...]) -> Iterator[Measurement]:
    """The events have shown these layouts already, and no prompt can show more."""
    for reason in reasons:
        cause, _, remedy = reason.partition("; ")
        if (
            reason == NO_CHUNK_SIZE
        ):  # the size shows only in which blocks a hit can do without, after evictions
            fix = "that is Llama 4's; for another model, use `attention_chunk_size` from its config.json"
            yield Measurement(cause, {"chunk_size": _LLAMA_4_CHUNK}, fix)
        elif reason == PARTS:
            yield Measurement(
                cause, fix="expect answers that are a little low, or leave out --prefix-match-unit"
            )
        elif reason.startswith(CANNOT_PLACE):
            yield Measurement(cause, fix=remedy)
