"""Tiny models with random weights. They say nothing sensible, but vLLM lays their caches out like the real ones."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

_SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_attention_heads": 2,
}
_LLAMA = _SMALL | {
    "num_key_value_heads": 1,
    "vocab_size": 49152,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
_CONFIGS = {
    "llama": _LLAMA | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "mistral": _LLAMA
    | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 64},
    # Its global layers need half the bytes for a token, so vLLM gives them blocks of twice the size.
    "gemma4": _LLAMA
    | {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
    | {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"], "num_attention_heads": 4}
    | {
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "global_head_dim": 128,
    },
}


def write_models(folder):
    tokenizer = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*token*.json"])
    for name, config in _CONFIGS.items():
        shutil.copytree(
            tokenizer,
            folder / name,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("config.json", "*.safetensors"),
        )
        (folder / name / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write_models(Path("build/live-vllm-layouts/models"))
