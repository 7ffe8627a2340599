"""Turns the prompt of a request to the simulated engine into tokens."""

import json
from collections.abc import Sequence
from typing import Any, Protocol

from kvbus.base.errors import KvbusError
from kvbus.plugin import Body, as_chat


class Tokenizer(Protocol):
    def encode(self, text: str) -> Sequence[int]: ...

    def encode_chat(self, chat: Body) -> Sequence[int]:
        """Apply the chat template to the body of a chat request, and return the tokens of the result."""


class ByteTokenizer:
    """A token for each byte of UTF-8. Its template gives the tools, and then each turn after its role."""

    def encode(self, text: str) -> Sequence[int]:
        return list(text.encode())

    def encode_chat(self, chat: Body) -> Sequence[int]:
        turns = "".join(map(_turn, chat["messages"]))
        opening = "<assistant>" if chat.get("add_generation_prompt", True) else ""
        return self.encode(f"{json.dumps(chat.get('tools'))}{turns}{opening}")


def prompt_tokens(tokenizer: Tokenizer, api: str, body: Body) -> Sequence[int]:
    """Return the tokens of a request to this API, or raise a KvbusError if it has no prompt to tokenize."""
    try:
        if api != "completions":
            return tokenizer.encode_chat(as_chat(body, api=api) or {})
        prompt = body["prompt"]
        return tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
    except (LookupError, TypeError, AttributeError):
        raise KvbusError(
            f"the prompt is missing or malformed; send one as the {api} API defines it"
        ) from None


def _turn(message: Body) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(map(_part, content))
    calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
    return f"<{message['role']}>{text}{calls}"


def _part(part: Body) -> Any:
    return part["text"] if part["type"] == "text" else json.dumps(part)
