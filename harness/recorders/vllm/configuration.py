"""Turns a layout into vLLM's own configuration objects."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm import config
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from harness.recorders.vllm.layouts import Group, Layout

VOCABULARY = 216
_BYTES_PER_BLOCK = 4096
_LONGEST_PROMPT = 32768
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": _LONGEST_PROMPT,
}


def engine_config(layout: Layout, endpoint: str) -> config.VllmConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        model = config.ModelConfig(model=folder, skip_tokenizer_init=True, dtype="float16")
        made = config.VllmConfig(
            model_config=model,
            device_config=config.DeviceConfig("cpu"),
            cache_config=config.CacheConfig(
                block_size=min(group.block_size for group in layout.groups),
                enable_prefix_caching=True,
                prefix_cache_retention_interval=layout.retention,
                prefix_match_unit=layout.match_unit,
            ),
            scheduler_config=config.SchedulerConfig(
                max_model_len=_LONGEST_PROMPT,
                is_encoder_decoder=False,
                max_num_seqs=4,
                async_scheduling=False,
                max_num_batched_tokens=8 * layout.length_unit,
                enable_chunked_prefill=True,
            ),
            kv_events_config=config.KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint),
            **_optional_parts(layout, model),
        )
    made.cache_config.num_gpu_blocks = layout.blocks
    return made


def cache_config(layout: Layout) -> interface.KVCacheConfig:
    groups = [_cache_group(f"layer{number}", group, layout) for number, group in enumerate(layout.groups)]
    size = layout.blocks * _BYTES_PER_BLOCK
    tensors = [interface.KVCacheTensor(size, ["layer0"], size, _BYTES_PER_BLOCK)]
    return interface.KVCacheConfig(
        layout.blocks, tensors, groups, prefix_cache_retention_interval=layout.retention
    )


def _optional_parts(layout: Layout, model: config.ModelConfig) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    if layout.drafts:
        parts["speculative_config"] = config.SpeculativeConfig(
            method="eagle",
            model=model.model,
            num_speculative_tokens=layout.drafts,
            target_model_config=model,
            target_parallel_config=config.ParallelConfig(),
        )
    if layout.connector:
        extra = {"cpu_bytes_to_use": layout.cpu_blocks * _BYTES_PER_BLOCK, **layout.connector_config}
        parts["kv_transfer_config"] = config.KVTransferConfig(
            kv_connector=layout.connector, kv_role="kv_both", kv_connector_extra_config=extra
        )
    return parts


def _cache_group(layer: str, group: Group, layout: Layout) -> interface.KVCacheGroup:
    size = group.block_size
    is_mla = group.kind in ("mla", "window_mla", "replayed")
    spec_class = interface.MLAAttentionSpec if is_mla else interface.AttentionSpec
    spec = spec_class(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.float16)
    if group.kind == "mamba":
        spec = interface.MambaSpec(block_size=size, shapes=((1, 1),), dtypes=(torch.float16,))
        manager = managers.MambaManager.config(
            enable_prefix_caching=True, num_speculative_blocks=layout.drafts
        )
    elif group.kind == "chunked":
        manager = managers.ChunkedLocalAttentionManager.config(attention_chunk_size=group.reach)
    elif group.reach:
        replayed = group.kind == "replayed"
        manager = managers.SlidingWindowManager.config(sliding_window=group.reach, bounded_replay=replayed)
    else:
        manager = managers.FullAttentionManager.config()
    return interface.KVCacheGroup({layer: spec}, manager, size)
