"""A small stand-in for the parts of vLLM's scheduler that its tap touches, with a real tap attached."""

import hashlib
import itertools
import sys
from collections import Counter
from types import SimpleNamespace

from kvbus_vllm_tap.common.server import listing
from kvbus_vllm_tap.tap import Tap
from support.engines import CannedServer
from support.rig import MODEL

BLOCK = 4
_GROUP = bytes(4)


def pretend_vllm_is_installed(monkeypatch):
    """The tap asks this one function of vLLM whether an adapter's path is hashed."""
    keys = SimpleNamespace(_gen_lora_extra_hash_keys=lambda request: [request.lora_request.lora_path])
    monkeypatch.setitem(sys.modules, "vllm.v1.core.kv_cache_utils", keys)


def adapter(name, path):
    return SimpleNamespace(lora_name=name, lora_path=path)


def request(tokens, lora=None, salt=None, media=(), embeddings=None):
    features = [SimpleNamespace(identifier=id, mm_position=SimpleNamespace(offset=at)) for id, at in media]

    def hash_up_to(end):
        covered = tokens[:end], lora, salt, [item for item in media if item[1] < end], embeddings
        return hashlib.sha256(repr(covered).encode()).digest()

    return SimpleNamespace(
        all_token_ids=tokens,
        block_hashes=[hash_up_to(end) for end in range(BLOCK, len(tokens) + 1, BLOCK)],
        lora_request=lora,
        cache_salt=salt,
        mm_features=features,
        prompt_embeds=embeddings,
    )


class _Copies:
    def __init__(self):
        self._cache = Counter()

    def __len__(self):
        return len(self._cache)


class BlockPool:
    hash_block_size = BLOCK
    enable_kv_cache_events = False

    def __init__(self):
        self.cached_block_hash_to_block = _Copies()
        self.copies = self.cached_block_hash_to_block._cache

    def cache_full_blocks(
        self, request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id
    ):
        for number in range(num_cached_blocks, num_full_blocks):
            blocks[number].block_hash = request.block_hashes[number] + _GROUP
            blocks[number].block_hash_num_tokens = (number + 1) * BLOCK
            self.copies[blocks[number].block_hash] += 1

    def cache_partial_block(self):
        raise NotImplementedError

    def evict(self, key):
        self.copies[key] -= 1
        if not self.copies[key]:
            del self.copies[key]
        self._emit_block_removed_events([key])

    def _emit_block_removed_events(self, keys):
        pass

    def reset_prefix_cache(self):
        self.copies.clear()
        return True


class Scheduler:
    """Full attention in one group. `manager` is the name of that group's class."""

    __module__ = "vllm.stand_in"
    connector = None

    def __init__(self, version="0.36.0", manager="FullAttentionManager", rank=0):
        self.pool = BlockPool()
        only = type(manager, (), {"block_pool": self.pool, "kv_cache_group_id": 0, "block_size": BLOCK})()
        group = SimpleNamespace(kv_cache_spec=SimpleNamespace(prefix_cacheable=True))
        self.parallel_config = SimpleNamespace(data_parallel_index=rank)
        self.kv_cache_manager = SimpleNamespace(
            block_pool=self.pool,
            coordinator=type("UnitaryKVCacheCoordinator", (), {"single_type_managers": [only]})(),
            kv_cache_config=SimpleNamespace(kv_cache_groups=[group]),
        )
        self.tap = Tap(self, version)

    def hit(self, request):
        """The truth, in tokens."""
        usable = request.block_hashes[: (len(request.all_token_ids) - 1) // BLOCK]
        return BLOCK * len(list(itertools.takewhile(lambda each: each + _GROUP in self.pool.copies, usable)))

    def schedule(self, *requests, evict=()):
        for key in evict:
            self.pool.evict(key)
        for each in requests:
            blocks = [SimpleNamespace() for _ in each.block_hashes]
            for number in range(self.hit(each) // BLOCK, len(blocks), 3):  # as in a chunked prefill
                self.pool.cache_full_blocks(each, blocks, number, min(number + 3, len(blocks)), BLOCK, 0)

    def reset_prefix_cache(self):
        return self.pool.reset_prefix_cache()

    def _nothing(self):
        pass

    update_from_output = finish_requests = reset_connector_cache = shutdown = _nothing

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()


def server_of(*schedulers, events=None):
    """An HTTP server that lists their taps. `events` is a ZmqEngine that stands for the operator's own events."""
    own = (
        {"0": {"endpoint": events.events.replace("127.0.0.1", "*"), "replay_endpoint": events.replay}}
        if events
        else {}
    )
    return CannedServer(
        {
            "/v1/models": {"data": [{"id": MODEL}]},
            "/version": {"version": "0.36.0"},
            "/kv_event_sources": own,
            "/kvbus/tap": lambda: listing(
                [each.tap.describe() | {"own_events": bool(own)} for each in schedulers]
            ),
        }
    )
