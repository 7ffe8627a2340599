"""How TensorRT-LLM's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Sequence
from typing import Any

from kvbus.plugin import Body, Dialect, KvbusError, api_of
from kvbus_trtllm.hand_off import ContextHandOff


class TrtllmDialect(Dialect):
    apis = ("completions", "chat", "responses", "messages")
    adapter_field = "lora_request"
    hand_off = ContextHandOff()
    # Chat refuses a field that it does not know, and `prompt_cache_key` is only for the router.
    hints = ("kv_hints", "prompt_token_ids", "prompt_token_ids_b64", "prompt_cache_key")

    def keeps_salt(self, path: str, body: Body, release: str) -> bool:
        return api_of(body) == "chat"  # the other routes drop it or refuse it, by release

    def adapter(self, value: Any) -> tuple[str, int]:
        fields = value if isinstance(value, dict) else {}
        name, number = fields.get("lora_name"), fields.get("lora_int_id")
        if not (isinstance(name, str) and name and type(number) is int and 0 <= number < 2**63):
            raise KvbusError("needs a `lora_name`, and a whole number as its `lora_int_id`")
        return name, number

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        if not adapter:
            return {"model": model}
        # The engine loads an adapter by the id and path in the request, which only the client knows.
        # Only completions and chat have the field.
        given = body.get("lora_request") if api_of(body) in ("completions", "chat") else None
        return None if given is None else {"model": model, "lora_request": given}

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        if api_of(body) != "completions" or body.get("add_special_tokens") is False:
            return None
        return "/_internal/tokenize", {"prompt": body["prompt"]}

    def reads_cache(self, body: Body) -> bool:
        # Some releases drop a salt outside chat, so its scope is not known.
        return api_of(body) == "chat" or not body.get("cache_salt")
