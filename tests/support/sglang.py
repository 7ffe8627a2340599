"""Made-up SGLang events, with its true hashes, and its recordings."""

from itertools import pairwise
from pathlib import Path

from kvbus_sglang import native_hash
from support.rig import MODEL, Rig
from support.vllm import batch

RECORDINGS = {
    path.name.removesuffix(".jsonl.gz"): path
    for path in Path(__file__).parents[2].glob("plugins/sglang/**/sglang-*.jsonl.gz")
}


def hashes(tokens, page=16, salt=None, extra_key=None, paired=False):
    digests = native_hash.digests(tokens, page, native_hash.seed(salt), paired=paired)
    return native_hash.on_the_wire(digests, native_hash.namespace(extra_key, None))


def stored(tokens, page=16, start=0, extra_key=None, paired=False, **fields):
    """The pages of a prompt, from the one numbered `start`. The bridge checks a first page's hash."""
    chain = hashes(tokens, page, fields.get("cache_salt"), extra_key, paired)
    positions = list(pairwise(tokens)) if paired else tokens
    return {
        "type": "BlockStored",
        "block_hashes": chain[start:],
        "parent_block_hash": chain[start - 1] if start else None,
        "token_ids": positions[start * page : len(chain) * page],
        "block_size": page,
        "lora_id": None,
        "medium": "GPU",
    } | fields


def removed(*blocks, **fields):
    return {"type": "BlockRemoved", "block_hashes": blocks, "medium": "GPU"} | fields


def report(window=32, page=16, **fields):
    """The tap's, which ends a batch."""
    return removed(kvbus={"window": window, "page": page} | fields)


def worker(engine, name="w", replay=False, **settings):
    """The [[worker]] table for a ZmqEngine."""
    table = {"name": name, "engine": "sglang", "model": MODEL, "events": engine.events}
    return table | {"replay": engine.replay if replay else None} | settings


class Sglang(Rig):
    def __init__(self, *events, **options):
        super().__init__("sglang", **options)
        if events:
            self.send(*events)

    def send(self, *events, rank=0, sequence=None):
        self.publish(batch(*events, rank=rank), sequence)
