"""With one-model speculative decoding, V2 takes some tokens off the end of every match. No event shows it."""

from collections.abc import Sequence

from kvbus.plugin import Doubt, LiveWorker, Measurement

REASON = (
    "speculative decoding takes `reuse_match_backoff` tokens off each match, which may cost it whole blocks"
)
MAY_BACK_OFF = Doubt(
    "high",
    "with speculative decoding, the V2 manager may take tokens off each match; "
    "set `reuse_match_backoff`, which `kvbus doctor --probe` measures",
    disproved_by=lambda hit: hit.leaves_one_token,
)


async def measure(worker: LiveWorker) -> Sequence[Measurement]:
    """Extend two cached prompts. A back-off shortens both hits alike, which a missing snapshot does not."""
    if REASON in worker.reasons:
        return ()
    size, shortfalls = worker.block_size, set()
    for blocks in (4, 5):
        prompt = worker.new_tokens(blocks * size)
        await worker.serve(prompt)
        predicted, reported = await worker.serve(prompt + worker.new_tokens(4 * size))
        if predicted != len(prompt) or not 0 < reported <= predicted:
            return ()
        shortfalls.add(predicted - reported)
    if len(shortfalls) > 1:
        return ()
    [tokens] = shortfalls
    if not tokens:
        found = Measurement("the engine reuses every token that it has cached", {"reuse_match_backoff": 0})
        return [found] if MAY_BACK_OFF.reason in worker.reasons else []
    rule = f"the engine reuses {tokens} fewer tokens than it has cached, as it does with speculative decoding"
    return [Measurement(rule, {"reuse_match_backoff": tokens})]
