"""Hand-made vLLM events, and its recordings. A-B-C is a chain of three blocks of 16 tokens."""

import itertools
from typing import ClassVar

import msgspec

from support.recordings import recordings
from support.rig import MODEL, Rig

RECORDINGS = recordings("vllm/**/vllm-*")
LAYOUTS = recordings("vllm/tests/recordings/layouts/*")
A, B, C = (list(range(start, start + 16)) for start in (100, 200, 300))
END = [7]  # the token that an engine always computes
CLEARED = {"type": "AllBlocksCleared"}

_times = itertools.count(1_700_000_000.0)


def stored(hashes, tokens, parent=None, block_size=16, **fields):
    head = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return head | {"block_size": block_size, "lora_id": None, "medium": "GPU", "lora_name": None} | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def batch(*events, rank=0):
    return msgspec.msgpack.encode([next(_times), events, rank])


def worker(engine, name="w", replay=False, **settings):
    """The [[worker]] table for a ZmqEngine."""
    table = {"name": name, "engine": "vllm", "model": MODEL, "events": engine.events}
    return table | {"replay": engine.replay if replay else None} | settings


def cached(index, prompt, name="w"):
    """How many tokens of the prompt a consumer takes this worker to have."""
    return index.match(prompt + END, model=MODEL).get(name, 0)


class Vllm(Rig):
    engine = "vllm"
    usual_options: ClassVar = {
        "minimum_hit": 0,
        "drafter_window": False,
        "batch_invariant": False,
        "silent_tiers": False,
        "offload_loads": True,
    }

    def send(self, *events, rank=0, sequence=None):
        self.publish(batch(*events, rank=rank), sequence)
