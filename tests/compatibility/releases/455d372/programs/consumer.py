"""A consumer written to the docs of 455d372. Its argument is the bus of the Keepsake fleet. It is never updated."""

import asyncio
import json
import sys
from urllib.request import urlopen

import kvbus

MODEL = "org/model"
TOKENS = list(range(2000, 2050))


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def main(bus):
    async with kvbus.connect([bus], models=[MODEL], max_memory=1 << 30, device="cpu") as index:
        await index.wait_ready_async(timeout=30)
        assert index.ready
        await eventually(lambda: index.workers().keys() == {"a", "b"} and index.workers()["a"].load)
        status = index.workers()["a"]
        assert (status.engine, status.model, status.role, status.rank) == ("keepsake", MODEL, "aggregated", 0)
        assert (status.instance, status.instance_id, list(status.adapters)) == ("a", None, ["sql"])
        assert (status.drained, status.asleep, status.lookahead, status.reserve) == (False, False, 0, 1)
        assert not (status.hand_off or status.headers) and set(status.aliases) <= {MODEL}
        assert isinstance(status.load, kvbus.EngineLoad) and status.load_at > 0
        assert status.counters.keys() >= {"batches", "resets", "clears", "stored_tokens", "idle_ms", "lag_ms"}

        request = {"prompt": TOKENS[:48], "charm": "sql", "cache_salt": "tenant-a"}
        urlopen(f"{status.url}/v1/completions", json.dumps(request).encode()).close()
        scope = {"model": MODEL, "adapter": "sql", "salt": "tenant-a"}
        await eventually(lambda: index.match(TOKENS, **scope) == {"a": 48})
        assert index.match(TOKENS, MODEL) == {}
        assert index.match_by_tier(TOKENS[:48], **scope)["a"].gpu == 32
        assert index.match_by_tier(TOKENS[:48], **scope, reserve=False)["a"].gpu == 48
        hashes = kvbus.block_hashes(TOKENS, 16, **scope)
        assert index.match_hashes(hashes, 16, length=len(TOKENS))["a"].remote == 48
        why = index.explain(TOKENS, **scope)["a"]
        assert (why.tokens, why.accuracy) == (48, "exact") and why.reason


asyncio.run(main(sys.argv[1]))
