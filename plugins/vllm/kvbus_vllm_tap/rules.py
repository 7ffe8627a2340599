"""Reads from a scheduler how it finds a hit. Anything that is not known here raises TapError."""

import re
from types import SimpleNamespace
from typing import Any

from kvbus_vllm_tap.common.errors import TapError
from kvbus_vllm_tap.messages import Connector, Group, GroupKind, Rules

OLDEST_RELEASE = 30
NEWEST_RELEASE = 36

_COORDINATORS = ("UnitaryKVCacheCoordinator", "HybridKVCacheCoordinator", "KVCacheCoordinatorNoPrefixCache")
# For each cache manager, its kind of group, and the setting that says how far back it looks.
_MANAGERS: dict[str, tuple[GroupKind, str | None]] = {
    "FullAttentionManager": ("full", None),
    "RSWAManager": ("full", None),
    "SinkFullAttentionManager": ("full", None),
    "SlidingWindowManager": ("window", "sliding_window"),
    "DFlashSlidingWindowManager": ("draft_window", "sliding_window"),
    "ChunkedLocalAttentionManager": ("chunked", "attention_chunk_size"),
    "MambaManager": ("mamba", None),
}


def check_release(version: str) -> None:
    minor = re.match(r"0\.(\d+)\.", version)
    if not minor or not OLDEST_RELEASE <= int(minor[1]) <= NEWEST_RELEASE:
        raise TapError(f"it knows vLLM 0.{OLDEST_RELEASE} to 0.{NEWEST_RELEASE}, and this is {version}")


def rules_of(scheduler: Any, connectors: tuple[Connector, ...]) -> Rules:
    cache = scheduler.kv_cache_manager
    coordinator = cache.coordinator
    if not type(scheduler).__module__.startswith("vllm."):
        raise TapError(f"it does not know the scheduler {type(scheduler).__name__}")
    if type(coordinator).__name__ not in _COORDINATORS:
        raise TapError(f"it does not know the cache coordinator {type(coordinator).__name__}")
    pairs = zip(coordinator.single_type_managers, cache.kv_cache_config.kv_cache_groups, strict=True)
    groups = [_group_of(manager, group, cache.block_pool) for manager, group in pairs]
    return Rules(
        groups=tuple(filter(None, groups)),
        hash_size=cache.block_pool.hash_block_size,
        lookahead=getattr(cache.block_pool, "num_hash_lookahead_tokens", 0),
        reserve=2 if getattr(scheduler, "prefill_chunk_alignment", 1) > 1 else 1,
        minimum_hit=getattr(scheduler, "prefix_replay_tokens", 0),
        drops_last_block=_drops_last_block(coordinator),
        hits_inside_blocks=getattr(coordinator, "enable_partial_hash_hits", False),
        caps_hits=getattr(scheduler, "aux_output_connector", None) is not None,
        connectors=connectors,
    )


def hashes_adapter_paths() -> bool:
    """If so, loading an adapter from another path makes its old blocks useless."""
    from vllm.v1.core.kv_cache_utils import _gen_lora_extra_hash_keys

    adapter = SimpleNamespace(name="name", lora_name="name", lora_path="the path")
    return adapter.lora_path in repr(_gen_lora_extra_hash_keys(SimpleNamespace(lora_request=adapter)))


def _drops_last_block(coordinator: Any) -> bool:
    """From 0.33, EAGLE gives up no block if the hashes cover the next token, as they always do from 0.35."""
    if hasattr(coordinator, "drop_eagle_group_ids"):
        return bool(coordinator.drop_eagle_group_ids)
    return bool(getattr(coordinator, "eagle_group_ids", None))


def _group_of(manager: Any, group: Any, pool: Any) -> Group | None:
    """None if the group plays no part in a hit."""
    name = type(manager).__name__
    # Later releases keep a group's policy in its manager's config, and earlier ones in its spec.
    has_config = hasattr(manager, "manager_config")
    settings = manager.manager_config.params if has_config else group.kv_cache_spec
    is_cacheable = (group if hasattr(group, "prefix_cacheable") else group.kv_cache_spec).prefix_cacheable
    if not is_cacheable or name == "CrossAttentionManager":
        return None
    if name not in _MANAGERS or manager.block_pool is not pool:
        raise TapError(f"it does not know the cache manager {name}")
    kind, setting = _MANAGERS[name]
    reach = getattr(settings, setting) if setting else 0
    if kind == "draft_window":
        reach += getattr(settings, "extra_retained_tokens", 0)
    return Group(manager.kv_cache_group_id, kind, manager.block_size, reach)
