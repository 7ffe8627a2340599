"""Turns a layout's cache groups into vLLM's own, whose classes changed in 0.35 and again in 0.36."""

from typing import Any

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from harness.recorders.vllm.layouts import Group, Layout

BYTES_PER_BLOCK = 4096
_HEADS = {"num_kv_heads": 1, "head_size": 64, "dtype": torch.float16}
_STATE = {"shapes": ((1, 1),), "dtypes": (torch.float16,)}


def cache_config(layout: Layout) -> interface.KVCacheConfig:
    make = _group_with_manager if hasattr(interface, "KVCacheGroup") else _group_with_spec
    layers = [f"layer{number}" for number in range(len(layout.groups))]
    groups = [make(layer, group, layout) for layer, group in zip(layers, layout.groups, strict=True)]
    size = layout.blocks * BYTES_PER_BLOCK
    tensors = [interface.KVCacheTensor(size, layers[:1], size, BYTES_PER_BLOCK)]
    stages = {}
    if hasattr(getattr(interface, "KVCacheStage", None), "layers"):
        stages["pipeline_stages"] = (interface.KVCacheStage(BYTES_PER_BLOCK, frozenset(layers)),)
        stages["global_kv_cache_groups"] = tuple(groups)
    return interface.KVCacheConfig(
        layout.blocks, tensors, groups, prefix_cache_retention_interval=layout.retention, **stages
    )


def _group_with_manager(layer: str, group: Group, layout: Layout) -> Any:
    size = group.block_size
    is_mla = group.kind in ("mla", "window_mla", "replayed")
    spec = (interface.MLAAttentionSpec if is_mla else interface.AttentionSpec)(block_size=size, **_HEADS)
    if group.kind == "mamba":
        spec = interface.MambaSpec(block_size=size, **_STATE)
        manager = managers.MambaManager.config(
            enable_prefix_caching=True, num_speculative_blocks=layout.drafts, **layout.mamba_settings
        )
    elif group.kind == "chunked":
        manager = managers.ChunkedLocalAttentionManager.config(attention_chunk_size=group.reach)
    elif group.kind == "dflash":
        manager = managers.DFlashSlidingWindowManager.config(sliding_window=group.reach)
    elif group.kind == "rswa":
        manager = managers.RSWAManager.config(rswa_window=group.reach)
    elif group.kind == "ring":
        manager = managers.CircularBufferManager.config()
    elif group.reach:
        replayed = group.kind == "replayed"
        manager = managers.SlidingWindowManager.config(sliding_window=group.reach, bounded_replay=replayed)
    else:
        manager = managers.FullAttentionManager.config()
    return interface.KVCacheGroup({layer: spec}, manager, size)


def _group_with_spec(layer: str, group: Group, layout: Layout) -> Any:
    attention = {"block_size": group.block_size, **_HEADS}
    match group.kind:
        case "full":
            spec = interface.FullAttentionSpec(**attention)
        case "mla":
            spec = interface.MLAAttentionSpec(**attention)
        case "window":
            spec = interface.SlidingWindowSpec(**attention, sliding_window=group.reach)
        case "window_mla":
            spec = interface.SlidingWindowMLASpec(**attention, sliding_window=group.reach)
        case "chunked":
            spec = interface.ChunkedLocalAttentionSpec(**attention, attention_chunk_size=group.reach)
        case _:
            spec = interface.MambaSpec(
                group.block_size, **_STATE, mamba_cache_mode="align", num_speculative_blocks=layout.drafts
            )
    return interface.KVCacheGroupSpec([layer], spec)
