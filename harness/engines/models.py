"""Writes the models that the engines load, each into a folder of `MODELS`.

`smol` is SmolLM2-135M-Instruct, and `scripted_model` makes two more. The others have SmolLM2's tokenizer, two
tiny layers and random weights: they say nothing sensible, but the engines build the same kinds of cache for them
as for their full-sized relatives.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from harness.engines.scripted_model import write_scripted_models
from harness.engines.server import MODELS

VOCABULARY, WIDTH, LAYERS, ADAPTER_RANK = 49152, 128, 2, 8
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "torch_dtype": "float32",
}
CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 64},
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 64,
    },
    # Its global layers need half the bytes for a token, so vLLM gives them blocks of twice the size.
    "gemma4": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 64,
        "hidden_size_per_layer_input": 0,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "global_head_dim": 128,
    },
    "qwen3-next": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "tie_word_embeddings": False,
    },
}
ATTENTION_ROWS = {"q_proj": 128, "k_proj": 64, "v_proj": 64}


def write_model(folder, config, tokenizer):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def write_random(path, shapes):
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, path)


def write_llama_weights(folder):
    """The other tiny models use `--load-format dummy`, under which SGLang cannot load an adapter."""
    rows = {f"self_attn.{name}": count for name, count in ATTENTION_ROWS.items()}
    rows |= dict.fromkeys(("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), WIDTH)
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    for layer in range(LAYERS):
        shapes |= {f"layers.{layer}.{name}": (count, WIDTH) for name, count in rows.items()}
        shapes |= {f"layers.{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    write_random(folder / "model.safetensors", {f"model.{name}.weight": s for name, s in shapes.items()})


def write_adapter(folder):
    shapes = {}
    for layer in range(LAYERS):
        for name, rows in ATTENTION_ROWS.items():
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{name}"
            shapes[f"{prefix}.lora_A.weight"] = ADAPTER_RANK, WIDTH
            shapes[f"{prefix}.lora_B.weight"] = rows, ADAPTER_RANK
    folder.mkdir(parents=True, exist_ok=True)
    write_random(folder / "adapter_model.safetensors", shapes)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    config |= {"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": list(ATTENTION_ROWS)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_multimodal(folder, tokenizer):
    """A Gemma 3 with a vision tower. As in the real one, its tokenizer and its template each add a start token."""
    vision = {"model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 64}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    config |= {"text_config": COMMON | CONFIGS["gemma3"], "vision_config": vision, "mm_tokens_per_image": 4}
    config |= {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": 5, "torch_dtype": "float32"}
    write_model(folder, config, tokenizer)
    processor = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    encoder = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, begin_image, end_image, image = map(encoder.id_to_token, (1, 3, 4, 5))
    encoder.post_processor = TemplateProcessing(single=f"{start} $A", special_tokens=[(start, 1)])
    encoder.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}
    settings["extra_special_tokens"] = {
        "boi_token": begin_image,
        "eoi_token": end_image,
        "image_token": image,
    }
    settings.pop("additional_special_tokens", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main(models):
    files = ["*.json", "*.txt", "model.safetensors"]
    smol = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    for name, config in CONFIGS.items():
        write_model(models / name, COMMON | config, smol)
    write_llama_weights(models / "llama")
    write_multimodal(models / "gemma3-vision", smol)
    write_adapter(models / "adapter")
    write_scripted_models(models, smol)
    (models / "smol").unlink(missing_ok=True)
    (models / "smol").symlink_to(smol)


if __name__ == "__main__":
    main(MODELS)
