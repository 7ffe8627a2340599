"""How TensorRT-LLM's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Sequence
from typing import Any, ClassVar

from kvbus.plugin import Body, Dialect, KvbusError, Media, PriorityForm, api_of
from kvbus_trtllm.hand_off import ContextHandOff

# The newest releases have these, with TRTLLM_ENABLE_RENDER_ENDPOINTS=1.
_RENDER_ROUTES = {"chat": "/v1/chat/completions/render", "completions": "/v1/completions/render"}


class TrtllmDialect(Dialect):
    apis = ("completions", "chat", "responses", "messages")
    # A release without the field refuses it, so it is never added.
    priority = PriorityForm(usual=0.5, step=0.05, lowest=0, highest=1)
    adapter_field = "lora_request"
    hand_off = ContextHandOff()
    # Chat refuses a field that it does not know, and `prompt_cache_key` is only for the router.
    hints = ("kv_hints", "prompt_token_ids", "prompt_token_ids_b64", "prompt_cache_key")

    # Some releases put the usage in every chunk unless they are told not to.
    usage_options: ClassVar[Body] = {"include_usage": True, "continuous_usage_stats": False}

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

    def render(self, body: Body) -> str | None:
        # The server adds the start of a forced call to the prompt, and does not vouch for those tokens.
        return None if isinstance(body.get("tool_choice"), dict) else _RENDER_ROUTES.get(api_of(body))

    def rendered(self, answer: Any) -> tuple[Any, Sequence[Media]] | None:
        match answer:  # a completion's has an entry for each prompt
            case {"tokens_trusted": False} | [{"tokens_trusted": False}]:
                return None
            case {"token_ids": ids} | [{"token_ids": ids}]:
                return ids, ()
        return None

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        if api_of(body) != "completions" or body.get("add_special_tokens") is False:
            return None
        return "/_internal/tokenize", {"prompt": body["prompt"]}

    def reads_cache(self, body: Body) -> bool:
        # Some releases drop a salt outside chat, so its scope is not known.
        return api_of(body) == "chat" or not body.get("cache_salt")
