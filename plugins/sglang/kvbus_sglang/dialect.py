"""How SGLang's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Sequence
from typing import Any

from kvbus.plugin import Body, Dialect, KvbusError, api_of

_CHAT = (
    *("model", "messages", "tools", "tool_choice", "response_format", "reasoning_effort"),
    *("continue_final_message", "chat_template_kwargs"),
)


class SglangDialect(Dialect):
    adapter_field = "lora_path"

    def adapter(self, value: Any) -> tuple[str, None]:
        if not (isinstance(value, str) and value):
            raise KvbusError("must be the name of one adapter")
        return value, None

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        # The server lists a bare adapter name as a model, but serves the base model for it.
        if adapter and adapter not in adapters:
            return None
        return {"model": f"{model}:{adapter}" if adapter else model}

    def tokenize(self, body: Body) -> tuple[str, Body]:
        # `add_generation_prompt` is left out: chat ignores it, and here it selects another way to render.
        keys = _CHAT if api_of(body) == "chat" else ("model", "prompt")
        return "/tokenize", {key: body[key] for key in keys if key in body}

    def reads_cache(self, body: Body) -> bool:
        # An `extra_key` is a scope that events do not name, and logprobs for the prompt need it computed.
        return not body.get("extra_key") and not (body.get("echo") and body.get("logprobs") is not None)
