"""How vLLM's OpenAI server names adapters, tokenizes and uses its cache."""

from collections.abc import Sequence

from kvbus.plugin import Body, Dialect, api_of

_TEXT = ("model", "prompt", "add_special_tokens")
_CHAT = (
    *("model", "messages", "tools", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "response_format", "media_io_kwargs", "mm_processor_kwargs"),
)
_OTHER_PROMPT = ("prompt_embeds", "truncate_prompt_tokens")

FULL_REPORTS = "full_reports"  # a notice: the request asks the engine to announce the blocks that it hits


class VllmDialect(Dialect):
    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        return {"model": adapter or model} if not adapter or adapter in adapters else None

    def tokenize(self, body: Body) -> tuple[str, Body]:
        if api_of(body) == "completions":
            return "/tokenize", {key: body[key] for key in _TEXT if key in body}
        asked = {key: body[key] for key in _CHAT if key in body}
        if arguments := _template_arguments(body):
            asked["chat_template_kwargs"] = arguments
        return "/tokenize", asked

    def reads_cache(self, body: Body) -> bool:
        # Logprobs for the prompt need all of it computed.
        echoed = body.get("echo") and body.get("logprobs") is not None and body["logprobs"] is not False
        return not echoed and all(body.get(key) is None for key in ("prompt_logprobs", *_OTHER_PROMPT))

    def notices(self, body: Body) -> Sequence[str]:
        extra = body.get("vllm_xargs")
        return (
            (FULL_REPORTS,) if isinstance(extra, dict) and extra.get("kv_cache_report_mode") == "full" else ()
        )


def _template_arguments(body: Body) -> Body:
    """Chat hands these fields to the template, and /tokenize lacks some or all, by release."""
    given = body.get("chat_template_kwargs")
    arguments = dict(given) if isinstance(given, dict) else {}
    arguments |= {key: body[key] for key in ("documents", "reasoning_effort") if body.get(key) is not None}
    if body.get("reasoning_effort") is not None:
        arguments.setdefault("enable_thinking", body["reasoning_effort"] != "none")
    if body.get("tools"):
        arguments.setdefault("tool_choice", body.get("tool_choice") or "auto")
    return arguments
