"""How vLLM's OpenAI server names adapters and ranks, tokenizes and uses its cache."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kvbus.plugin import Body, Dialect, Media, PriorityForm, api_of, release_for
from kvbus_vllm import from_messages, from_responses
from kvbus_vllm.hand_off import NixlHandOff, echoes_logprobs
from kvbus_vllm.options import Options

_TEXT = ("model", "prompt", "add_special_tokens")
_CHAT = (
    *("model", "messages", "tools", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "response_format", "media_io_kwargs", "mm_processor_kwargs"),
    "reasoning_effort",  # gpt-oss reads it only here, and not among the template's arguments
)
_OTHER_PROMPT = ("prompt_embeds", "truncate_prompt_tokens")
RENDER_ROUTES = {
    "chat": "/v1/chat/completions/render",
    "responses": "/v1/responses/render",
    "messages": "/v1/messages/render",
}
_MISTRAL_ID_LENGTH = 9
# The engine also reads a hand-off's fields from a request's extra arguments.
_EXTRA_ARGUMENTS = ("vllm_xargs", "sampling_params.extra_args")
_ALWAYS_SALTED = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
# For other routes, the oldest minor release in whose source a salt was seen to reach the cache. Cohere's routes
# and the audio routes have none.
_SALTED_SINCE = {
    **dict.fromkeys(("/v1/messages", "/v1/chat/completions/batch", "/inference/v1/generate"), 30),
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify", "/invocations"), 30),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), 30),
    **dict.fromkeys(("/generative_scoring", "/v1/decisions", "/v1/systemone"), 35),
}

RANK_HEADER = "X-data-parallel-rank"
FULL_REPORTS = "full_reports"  # a notice: the request asks the engine to announce the blocks that it hits


class _FromMessages(dict[str, Any]):
    """The JSON for /tokenize of a Messages `request`."""

    def __init__(self, asked: Body, request: Body) -> None:
        super().__init__(asked)
        self.request = request


class VllmDialect(Dialect):
    apis = ("completions", "chat", "responses", "messages", "other")
    priority = PriorityForm(("completions", "chat", "responses"), "X-Vllm-Priority", step=-1)
    uncached_routes = (
        *("/v1/completions/render", *RENDER_ROUTES.values()),
        *("/v1/completions/derender", "/v1/chat/completions/derender"),
    )
    routes = (
        *("/rerank", "/v2/rerank", "/score", "/classify", "/pooling", "/v2/embed", "/generative_scoring"),
        *("/v1/chat/completions/batch", "/inference/v1/generate", "/cohere/v2/chat", "/invocations"),
        *("/v1/decisions", "/v1/systemone"),
        *uncached_routes,
    )
    lists_adapters = True
    hand_off = NixlHandOff()
    hints = (
        "kv_hints",
        *(f"{holder}.{field}" for holder in _EXTRA_ARGUMENTS for field in NixlHandOff.fields),
    )
    response_id_field = "request_id"
    media_id_fields = ("uuid", "mm_hashes")
    dropped_system_blocks = (from_messages.BILLING_LINE,)

    def release(self, options: Options) -> str:
        return options.version or ""

    def keeps_salt(self, path: str, body: Body, release: str) -> bool:
        options = Options(version=release)
        if path in _ALWAYS_SALTED:
            return not options.older_than(11)
        return path in _SALTED_SINCE and options.older_than(_SALTED_SINCE[path]) is False

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        return {"model": adapter or model} if not adapter or adapter in adapters else None

    def other_rank_headers(self, rank: int) -> Mapping[str, str]:
        # Discovery counts a node's ranks from 0, as the Python front end does. The Rust one takes global ranks.
        return {RANK_HEADER: str(rank)}

    def render(self, body: Body) -> str | None:
        return RENDER_ROUTES.get(api_of(body))

    def rendered(self, answer: Any) -> tuple[Any, Sequence[Media]] | None:
        if not isinstance(answer, dict) or "token_ids" not in answer:
            return None
        features = answer.get("features") or {}
        media = [
            Media(name, place["offset"])
            for kind, names in (features.get("mm_hashes") or {}).items()
            for name, place in zip(names, features["mm_placeholders"][kind], strict=True)
        ]
        return answer["token_ids"], media

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        if api_of(body) == "completions":
            return "/tokenize", {key: body[key] for key in _TEXT if key in body}
        if (asked := _for_tokenize(body, system_first=_moves_system_turns(body))) is None:
            return None
        return "/tokenize", _FromMessages(asked, body) if api_of(body) == "messages" else asked

    def rewrites(self, asked: Body) -> Mapping[str, Callable[[Body], Body]]:
        possible = _rewrites_of_messages(asked.request) if isinstance(asked, _FromMessages) else {}
        if asked.get("tools") and asked["chat_template_kwargs"].get("tool_choice") == "none":
            possible["tools_left_out"] = _without_tools  # --exclude-tools-when-tool-choice-none
        messages = asked.get("messages")
        if isinstance(messages, list) and any(_with_short_ids(each) != each for each in messages):
            possible["short_call_ids"] = _with_all_ids_short  # a Mistral tokenizer
        return possible

    def reads_cache(self, body: Body) -> bool:
        # Logprobs for the prompt need all of it computed.
        others = ("prompt_logprobs", *_OTHER_PROMPT)
        return not echoes_logprobs(body) and all(body.get(key) is None for key in others)

    def notices(self, body: Body) -> Sequence[str]:
        extra = body.get("vllm_xargs")
        return (
            (FULL_REPORTS,) if isinstance(extra, dict) and extra.get("kv_cache_report_mode") == "full" else ()
        )


def _for_tokenize(body: Body, *, system_first: bool) -> dict[str, Any] | None:
    options = Options(version=release_for(body))
    chat: Body | None = body if api_of(body) == "chat" else None
    with suppress(LookupError, TypeError, AttributeError):  # the engine will tell the client what is wrong
        if api_of(body) == "messages":
            chat = from_messages.chat_of(body, options, system_first=system_first)
        elif api_of(body) == "responses":
            chat = from_responses.chat_of(body, options)
    if not chat:
        return None
    asked = {key: chat[key] for key in _CHAT if chat.get(key) is not None}
    if isinstance(messages := chat.get("messages"), list):
        asked["messages"] = [_with_reasoning_renamed(message) for message in messages]
    if arguments := _template_arguments(chat, options):
        asked["chat_template_kwargs"] = arguments
    return asked


def _rewrites_of_messages(body: Body) -> dict[str, Callable[[Body], Body]]:
    """The server tries its template out at its start, and no route shows what it has found."""
    options = Options(version=release_for(body))
    possible: dict[str, Callable[[Body], Body]] = {}
    if from_messages.has_system_turns(body):
        system_first = not _moves_system_turns(body)
        name = "system_turns_first" if system_first else "system_turns_in_place"
        possible[name] = lambda asked: _for_tokenize(body, system_first=system_first) or asked
    if from_messages.turns_thinking_off(body, options):
        possible["low_effort"] = partial(_with_low_effort, body=body, options=options)
    return possible


def _moves_system_turns(body: Body) -> bool:
    """The first guess. Before 0.31, only a --chat-template could keep them in place."""
    return bool(Options(version=release_for(body)).older_than(31))


def _with_low_effort(asked: Body, *, body: Body, options: Options) -> Body:
    """For a template that ignores or refuses the effort "none"."""
    effort = {"reasoning_effort": "low"}
    arguments = _template_arguments(
        {"chat_template_kwargs": body.get("chat_template_kwargs"), **effort}, options
    )
    return {**asked, **effort, "chat_template_kwargs": {**asked.get("chat_template_kwargs", {}), **arguments}}


def _template_arguments(body: Body, options: Options) -> Body:
    """Chat hands these fields to the template, and /tokenize lacks some or all, by release."""
    given = body.get("chat_template_kwargs")
    arguments = dict(given) if isinstance(given, dict) else {}
    if body.get("documents") is not None:
        arguments["documents"] = body["documents"]
    # From 0.35 the route derives these itself, after it has applied any --reasoning-effort-map.
    if body.get("reasoning_effort") is not None and options.older_than(35) is not False:
        arguments["reasoning_effort"] = body["reasoning_effort"]
        arguments.setdefault("enable_thinking", body["reasoning_effort"] != "none")
    if body.get("tools"):
        arguments.setdefault("tool_choice", body.get("tool_choice") or "auto")
    return arguments


def _with_reasoning_renamed(message: Any) -> Any:
    """Chat takes `reasoning_content` as another name for `reasoning`, and /tokenize ignores it."""
    if not isinstance(message, dict) or "reasoning_content" not in message:
        return message
    renamed = {key: value for key, value in message.items() if key != "reasoning_content"}
    if renamed.get("reasoning") is None and message["reasoning_content"] is not None:
        renamed["reasoning"] = message["reasoning_content"]
    return renamed


def _without_tools(asked: Body) -> Body:
    return {key: value for key, value in asked.items() if key != "tools"}


def _with_all_ids_short(asked: Body) -> Body:
    return {**asked, "messages": [_with_short_ids(message) for message in asked["messages"]]}


def _with_short_ids(message: Any) -> Any:
    def cut(holder: Any, key: str) -> Any:
        is_text = isinstance(holder, dict) and isinstance(holder.get(key), str)
        return holder | {key: holder[key][-_MISTRAL_ID_LENGTH:]} if is_text else holder

    if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [cut(call, "id") for call in calls]}
    return cut(message, "tool_call_id")
