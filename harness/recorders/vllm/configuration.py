"""Turns a layout into vLLM's own configuration objects."""

import json
import tempfile
from pathlib import Path
from typing import Any

from vllm import config

from harness.recorders.vllm.groups import BYTES_PER_BLOCK
from harness.recorders.vllm.layouts import Layout

VOCABULARY = 216
_LONGEST_PROMPT = 32768
_files = tempfile.TemporaryDirectory()  # for a file tier, until this process ends
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": _LONGEST_PROMPT,
}


def engine_config(layout: Layout, endpoint: str | None) -> config.VllmConfig:
    """vLLM's own events go to `endpoint`, or are off."""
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
                max_num_seqs=layout.most_running,
                async_scheduling=False,
                max_num_batched_tokens=8 * layout.length_unit,
                enable_chunked_prefill=True,
            ),
            kv_events_config=endpoint
            and config.KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint),
            **_optional_parts(layout, model),
        )
    made.cache_config.num_gpu_blocks = layout.blocks
    if hasattr(made.cache_config, "mamba_cache_mode") and any(
        group.kind == "mamba" for group in layout.groups
    ):
        made.cache_config.mamba_cache_mode = "align"
    return made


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
        extra = {"cpu_bytes_to_use": layout.cpu_blocks * BYTES_PER_BLOCK, **layout.connector_config}
        if tiers := extra.get("secondary_tiers"):
            extra["secondary_tiers"] = [{"root_dir": _files.name, **tier} for tier in tiers]
        parts["kv_transfer_config"] = config.KVTransferConfig(
            kv_connector=layout.connector, kv_role="kv_both", kv_connector_extra_config=extra
        )
    return parts
