"""Writes tiny Llamas that follow a script.

A real model that is small enough for a CPU does not call tools, and its words can change with what is cached.
These ones' layers add nothing, so each token alone decides the next. The engine still computes and caches them.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from transformers import AutoTokenizer

# The `scripted` model answers every prompt with a thought, a sentence and a tool call.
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
# The `agent` model has Claude Code's or Codex's own tool run a command three times, and then ends. Its template
# chooses the answer by the last token of the prompt.
_COMMAND = "seq 400"
AGENT_ANSWERS = {
    "<claude>": f'<tool_call>{{"name": "Bash", "arguments": {{"command": "{_COMMAND}"}}}}</tool_call>',
    "<codex>": f'<tool_call>{{"name": "exec_command", "arguments": {{"cmd": "{_COMMAND}"}}}}</tool_call>',
    "<end>": "The numbers are all there.",
}
AGENT_TEMPLATE = (
    TEMPLATE
    + """
{%- set names = (tools or []) | map(attribute="function.name") | list %}
{%- if not add_generation_prompt %}
{%- elif messages | selectattr("role", "equalto", "tool") | list | length >= 3 %}<end>
{%- elif "Bash" in names %}<claude>
{%- elif "exec_command" in names %}<codex>
{%- else %}<end>
{%- endif %}"""
)
WIDTH, VOCABULARY = 128, 49216


def write_scripted_models(models, source):
    _write(models / "scripted", source, [SCRIPT], TEMPLATE, context=2048)
    _write(models / "agent", source, list(AGENT_ANSWERS.items()), AGENT_TEMPLATE, context=131_072)


def _write(folder, source, scripts, template, *, context):
    """Each text of a script is one token, and leads to the next. Any other token leads to the very first."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([text for script in scripts for text in script])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)

    end = tokenizer.eos_token_id
    said = [token for script in scripts for token in (*tokenizer.convert_tokens_to_ids(list(script)), end)]
    places = np.zeros(VOCABULARY, int)  # in `said`, of the token that follows each token
    places[said] = range(1, len(said) + 1)
    places[end] = 0
    head = np.zeros((VOCABULARY, WIDTH))
    head[said, range(len(said))] = 10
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
        "max_position_embeddings": context,
        "eos_token_id": tokenizer.eos_token_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
