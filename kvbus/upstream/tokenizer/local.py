"""Hugging Face tokenizers, run in this process."""

import json
from collections.abc import Iterable
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.plugin import Body, as_chat
from kvbus.upstream.apis import Api, Completions

ANY_MODEL = ""  # the key of a tokenizer that was given without a model


class LocalTokenizer:
    """Encoding a long prompt takes a while, so call `encode` on a thread."""

    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise KvbusError(
                "--tokenizer needs an extra; in a kvbus checkout, run: pip install '.[tokenizer]'"
            ) from None
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise KvbusError(
                f"--tokenizer: cannot load {name!r}; give a model's folder or its hub name ({cause})"
            ) from None

    def encode(self, api: Api, body: Body) -> list[int] | None:
        """The token ids of a request with one prompt, or None if this tokenizer cannot give them."""
        single = api.single_prompt(body) or {}
        if isinstance(api, Completions):
            return self._encode_text(single)
        chat = as_chat(single, api=api.name)
        return self._encode_chat(chat) if chat else None

    def _encode_text(self, body: Body) -> list[int] | None:
        """The token ids of a completion's `prompt`, or None if it cannot be tokenized."""
        try:
            return self._ids(body["prompt"], body.get("add_special_tokens", True))
        except Exception:  # the engine will tell the client what is wrong
            return None

    def _encode_chat(self, body: Body) -> list[int] | None:
        """The token ids of a chat's `messages` under the model's template, or None if it cannot render them."""
        if body.get("chat_template"):  # a client's template is code, so the router does not run it
            return None
        try:
            continues = body.get("continue_final_message", False)
            arguments = dict(body.get("chat_template_kwargs") or {})
            if body.get("reasoning_effort") is not None:  # some templates write it into the system prompt
                arguments["reasoning_effort"] = body["reasoning_effort"]
            text = self._tokenizer.apply_chat_template(
                [_for_template(message) for message in body["messages"]],
                tools=body.get("tools"),
                documents=body.get("documents"),
                add_generation_prompt=body.get("add_generation_prompt", not continues),
                continue_final_message=continues,
                chat_template=None,
                tokenize=False,
                **arguments,
            )
            return self._ids(text, body.get("add_special_tokens", False))
        except Exception:  # a template can raise anything; the engine will tell the client what is wrong
            return None

    def _ids(self, text: str, special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))


def load(given: Iterable[str]) -> dict[str, LocalTokenizer]:
    """Load tokenizers that are given as NAME or MODEL=NAME, and return them by model."""
    return {model: LocalTokenizer(name) for model, _, name in (text.rpartition("=") for text in given)}


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the content as one text, and a tool call's arguments as an object."""
    content = message.get("content") or ""
    plain = message | {
        "content": content if isinstance(content, str) else "\n".join(p["text"] for p in content)
    }
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [call | {"function": _with_arguments(call["function"])} for call in calls]
    return plain


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
