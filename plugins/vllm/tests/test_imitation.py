"""The simulated engine's events, against those that a real vLLM sent."""

import msgspec
import pytest

from kvbus.plugin import BlocksEvicted, BlocksStored, Scope
from kvbus.tools.recordings.format import Recording
from kvbus_vllm.imitation import VllmImitation
from support.vllm import RECORDINGS


def fact_of(event):
    """What the simulated engine would tell the plugin, had it done what this real event says."""
    if event["type"] == "BlockRemoved":
        return BlocksEvicted(event["block_hashes"])
    adapter = event["lora_name"]
    after_adapter = (event["extra_keys"][0] or [])[bool(adapter) :]
    return BlocksStored(
        hashes=event["block_hashes"],
        parent=event["parent_block_hash"],
        tokens=event["token_ids"],
        scope=Scope(adapter, *after_adapter),
        adapter_id=event["lora_id"],
    )


@pytest.mark.parametrize("name", ["vllm-scopes", "vllm-live"])
def test_it_encodes_each_change_to_the_cache_as_a_real_engine_did(name):
    payloads = [line.frames[-1] for line in Recording.open(RECORDINGS[name]) if hasattr(line, "frames")]
    kinds = set()
    for payload in payloads:
        timestamp, events, rank = msgspec.msgpack.decode(payload)
        facts = list(map(fact_of, events))
        assert msgspec.msgpack.decode(VllmImitation().encode(facts, rank, timestamp)) == [
            timestamp,
            events,
            rank,
        ]
        kinds.update(map(type, facts))
    assert kinds == {BlocksStored, BlocksEvicted}
