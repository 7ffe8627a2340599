"""Made-up SGLang events, with its true hashes, and its recordings."""

from itertools import pairwise
from pathlib import Path

from kvbus.bridge.events.profile import Profile
from kvbus.plugin.registry import installed
from kvbus_sglang import native_hash
from kvbus_sglang.options import Options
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


def pool_report(*pools, window=0, page=16, **fields):
    """The tap's report with recurrent state or HiCache. Each of `pools` has a `kind`, and its changes.

    It has an `off` too, as the reports in recordings do.
    """
    return report(window, page, pools=pools, off="upgrade the bridge's kvbus-sglang", **fields)


def server_info(pools=None, scheduler=None, **settings):
    """The answer of 1.0.1 to /server_info. With no `pools` or `scheduler`, the model has full attention only."""
    memory = {"token_capacity": 4096, "token_capacity_swa": None, "token_capacity_window": {}} | (pools or {})
    state = {"max_mamba_cache_size": None, "memory_usage": memory} | (scheduler or {})
    return {"version": "1.0.1", "max_mamba_cache_size": None, "internal_states": [state]} | settings


def worker(engine, name="w", replay=False, **settings):
    """The [[worker]] table for a ZmqEngine."""
    table = {"name": name, "engine": "sglang", "model": MODEL, "events": engine.events}
    return table | {"replay": engine.replay if replay else None} | settings


class Sglang(Rig):
    def __init__(self, *events, **options):
        super().__init__("sglang", **options)
        if events:
            self.send(*events)

    def configure(self, **options):
        """As when discovery finds other options."""
        self.feed.configure(Profile(self.name, installed().engine("sglang"), Options(**options), MODEL))
        self.pipeline.settle()

    def send(self, *events, rank=0, sequence=None):
        self.publish(batch(*events, rank=rank), sequence)
