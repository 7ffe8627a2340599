"""How SGLang's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from kvbus.plugin import Body, Dialect, KvbusError, Media, PriorityForm, api_of, as_chat
from kvbus_sglang import from_messages, from_responses
from kvbus_sglang.hand_off import BootstrapHandOff
from kvbus_sglang.options import Options
from kvbus_sglang.releases import release_of

# /tokenize passes every other field on to the chat request that it renders, and which of them shape the prompt
# depends on the model. So a chat is posted whole, except for these.
_NOT_FOR_TOKENIZE = {
    *("add_generation_prompt", "add_special_tokens", "prompt"),  # chat ignores them, and /tokenize does not
    *("stream", "stream_options"),  # /tokenize refuses to stream
    *("cache_salt", "extra_key", "lora_path"),  # they select a scope, and change no token
}
_RENDER_ROUTES = {  # the tap adds them
    "chat": "/v1/chat/completions/render",
    "responses": "/v1/responses/render",
    "messages": "/v1/messages/render",
}
EXTRA_KEY = "extra_key"  # a notice: the default format announces such a request's blocks as plain text


class _Converted(dict[str, Any]):
    """The JSON for /tokenize of a Responses or Messages `request`, whose system turns the server may move."""

    def __init__(self, asked: Body, request: Body) -> None:
        super().__init__(asked)
        self.request = request


class SglangDialect(Dialect):
    apis = ("completions", "chat", "responses", "messages", "other")
    priority = PriorityForm(("completions", "chat"), "X-Override-Priority")
    uncached_routes = ("/v1/tokenize", "/v1/detokenize")
    routes = (
        "/generate",
        "/encode",
        "/classify",
        "/v1/classify",
        "/invocations",
        "/v1/decisions",
        "/v1/systemone",
        *uncached_routes,
    )
    lists_adapters = True
    routes_without_adapters = ("/v1/rerank", "/v1/classify", "/v1/audio/transcriptions")
    adapter_field = "lora_path"
    hand_off = BootstrapHandOff()
    hints = (
        *("kv_hints", "encoder_urls", "encoder_handoff", "http_worker_ipc"),  # these name a host or a socket
        "session_params",  # it continues a prompt that the server holds
        "lora_id",  # it selects an adapter that the router knows nothing of
    )
    response_id_field = "request_id"

    def release(self, options: Options) -> str:
        return options.version or ""

    def keeps_salt(self, path: str, body: Body, release: str) -> bool:
        if api_of(body) in ("completions", "chat", "responses"):
            return True
        if path == "/invocations":  # it is served as a chat or a completion if it has their field
            return "messages" in body or "prompt" in body
        # 0.5.15 has no salt on these two. Embeddings, scores and the rest have none in any release.
        return path in ("/v1/messages", "/generate") and (release_of(release) or (0,)) >= (1, 0, 1)

    def adapter(self, value: Any) -> tuple[str, None]:
        if not (isinstance(value, str) and value):
            raise KvbusError("must be the name of one adapter")
        return value, None

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        # The server lists a bare adapter name as a model, but serves the base model for it.
        # Responses accepts any adapter's name, and serves the base model too.
        if adapter and (adapter not in adapters or api_of(body) == "responses"):
            return None
        fields = {"model": f"{model}:{adapter}" if adapter else model}
        # The routes that are SGLang's own have no `model`.
        return fields | {"lora_path": adapter} if adapter and api_of(body) == "other" else fields

    def prompt_ids(self, body: Body) -> Any:
        return body.get("input_ids") if api_of(body) == "chat" else None

    def render(self, body: Body) -> str | None:
        return _RENDER_ROUTES.get(api_of(body))

    def rendered(self, answer: Any) -> tuple[Any, Sequence[Media]] | None:
        return (answer["token_ids"], ()) if isinstance(answer, dict) and "token_ids" in answer else None

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        if api_of(body) == "completions":
            return "/tokenize", {key: body[key] for key in ("model", "prompt") if key in body}
        if not (chat := _as_chat(body)):
            return None
        asked = {key: value for key, value in chat.items() if key not in _NOT_FOR_TOKENIZE}
        return "/tokenize", asked if api_of(body) == "chat" else _Converted(asked, body)

    def rewrites(self, asked: Body) -> Mapping[str, Callable[[Body], Body]]:
        # The server moves them if the model's template takes a system turn only at the start.
        if not isinstance(asked, _Converted) or all(
            turn["role"] != "system" for turn in asked["messages"][1:]
        ):
            return {}
        if api_of(request := asked.request) == "responses":
            return {"one_system_turn": from_responses.with_one_system_turn}
        return {"one_system_turn": partial(from_messages.with_system_first, request=request)}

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

    def notices(self, body: Body) -> Sequence[str]:
        return (EXTRA_KEY,) if body.get("extra_key") else ()

    def reports_hit(self, body: Body) -> bool:
        # For several samples SGLang first caches the prompt, and then reports the hit that the samples had.
        return body.get("n") in (None, 1)


def _as_chat(body: Body) -> Body | None:
    convert = {"responses": from_responses.chat_of, "messages": from_messages.chat_of}.get(
        api_of(body), as_chat
    )
    try:
        return convert(body)
    except (LookupError, TypeError, AttributeError):  # the engine will tell the client what is wrong
        return None
