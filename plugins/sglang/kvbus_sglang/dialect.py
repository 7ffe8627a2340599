"""How SGLang's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Sequence
from typing import Any

from kvbus.plugin import Body, Dialect, KvbusError, api_of, as_chat

# /tokenize passes every other field on to the chat request that it renders, and which of them shape the prompt
# depends on the model. So a chat is posted whole, except for these.
_NOT_FOR_TOKENIZE = {
    *("add_generation_prompt", "add_special_tokens", "prompt"),  # chat ignores them, and /tokenize does not
    *("stream", "stream_options"),  # /tokenize refuses to stream
    *("cache_salt", "extra_key", "lora_path"),  # they select a scope, and change no token
}


class SglangDialect(Dialect):
    apis = ("completions", "chat", "responses", "messages", "other")
    routes = (
        "/generate",
        "/encode",
        "/classify",
        "/v1/classify",
        "/v1/tokenize",
        "/v1/detokenize",
        "/invocations",
    )
    lists_adapters = True
    adapter_field = "lora_path"

    def adapter(self, value: Any) -> tuple[str, None]:
        if not (isinstance(value, str) and value):
            raise KvbusError("must be the name of one adapter")
        return value, None

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        # The server lists a bare adapter name as a model, but serves the base model for it.
        if adapter and adapter not in adapters:
            return None
        fields = {"model": f"{model}:{adapter}" if adapter else model}
        # The routes that are SGLang's own have no `model`.
        return fields | {"lora_path": adapter} if adapter and api_of(body) == "other" else fields

    def prompt_ids(self, body: Body) -> Any:
        return body.get("input_ids") if api_of(body) == "chat" else None

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        if api_of(body) == "completions":
            return "/tokenize", {key: body[key] for key in ("model", "prompt") if key in body}
        if not (chat := _as_chat(body)):
            return None
        return "/tokenize", {key: value for key, value in chat.items() if key not in _NOT_FOR_TOKENIZE}

    def start_tokens(self, body: Body) -> tuple[str, Body] | None:
        # For most multimodal models, chat decodes the rendered ids and encodes the text again. That adds the
        # tokenizer's start token, which is all that an empty text comes to, before the template's own.
        return (
            None
            if api_of(body) == "completions"
            else ("/tokenize", {"model": body.get("model"), "prompt": ""})
        )

    def reads_cache(self, body: Body) -> bool:
        # An `extra_key` is a scope that events do not name, and logprobs for the prompt need it computed.
        return not body.get("extra_key") and not (body.get("echo") and body.get("logprobs") is not None)

    def reports_hit(self, body: Body) -> bool:
        # For several samples SGLang first caches the prompt, and then reports the hit that the samples had.
        return body.get("n") in (None, 1)


def _as_chat(body: Body) -> Body | None:
    chat = as_chat(body, separator="\n", join_results=False)
    if not chat or api_of(body) != "messages":
        return chat
    more: dict[str, Any] = {}
    if isinstance(thinking := body.get("thinking"), dict):
        more["thinking"] = {"type": "disabled" if thinking.get("type") == "disabled" else "enabled"}
    if chat.get("reasoning_effort") == "xhigh":  # chat has another name for the highest effort
        more["reasoning_effort"] = "max"
    return {**chat, **more}
