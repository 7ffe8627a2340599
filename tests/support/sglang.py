"""Made-up SGLang events, with its true hashes, and its recordings."""

from itertools import pairwise
from typing import ClassVar

from kvbus_sglang import native_hash
from support.recordings import recordings
from support.vllm import Vllm

RECORDINGS = recordings("sglang/**/sglang-*")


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


class Sglang(Vllm):
    """It wraps its events as vLLM does."""

    engine = "sglang"
    usual_options: ClassVar = {"sliding_window": False, "recurrent": False, "storage": False}
