"""Writes a tiny Llama that answers every prompt with a thought, a sentence and a tool call.

A real model that is small enough for a CPU does not call tools, and its words can change with what is cached.
This one's layers add nothing, so each token alone decides the next. The engine still computes and caches them.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from transformers import AutoTokenizer

SCRIPT = [
    *("<think>", "The user wants a word.", "</think>", "I will", " look it up.", "<tool_call>"),
    *('\n{"name": "look_up", ', '"arguments": {"word": "', 'river"}}\n', "</tool_call>"),
]
TEMPLATE = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}\n
{%- if turn.reasoning_content %}(thought: {{ turn.reasoning_content }}){% endif %}
{{- turn.content or "" }}
{%- for call in turn.tool_calls or [] %}({{ call.function.name }}: {{ call.function.arguments | tojson }})
{%- endfor %}<|im_end|>\n
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
WIDTH, VOCABULARY = 128, 49216


def write_scripted_model(folder, source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(SCRIPT)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    script = [*tokenizer.convert_tokens_to_ids(SCRIPT), tokenizer.eos_token_id]
    places = np.zeros(VOCABULARY, int)  # in the script, of the token that follows each token
    places[script[:-1]] = range(1, len(script))
    head = np.zeros((VOCABULARY, WIDTH))
    head[script, range(len(script))] = 10
    weights = {"model.embed_tokens": np.eye(WIDTH)[places], "model.norm": np.ones(WIDTH), "lm_head": head}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH)
    for name in (*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH))
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 2048,
        "eos_token_id": tokenizer.eos_token_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
