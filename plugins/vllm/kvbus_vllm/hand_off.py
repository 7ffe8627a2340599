"""vLLM's hand-off with NixlConnector: the prefill worker's answer tells the decode worker where to pull from."""

from collections.abc import Mapping
from typing import Any

from kvbus.plugin import Body, HandOff, PrefillWorker, api_of
from kvbus_vllm.from_responses import is_run_by_client
from kvbus_vllm.options import LEASE_SECONDS, Options

_FIELD = "kv_transfer_params"
_LIMITS = {"responses": ("max_output_tokens",), "chat": ("max_tokens", "max_completion_tokens")}


class NixlHandOff(HandOff):
    fields = (_FIELD, "ec_transfer_params")

    def settings(self, options: Options) -> Mapping[str, float]:
        return {"lease_seconds": options.kv_lease_duration or LEASE_SECONDS}

    def splits(self, path: str, body: Body) -> bool:
        # A hand-off holds one sequence's blocks, and the first pull frees them. vLLM would give the same one to
        # every sequence of a request, so the others would read the wrong blocks.
        return api_of(body) != "other" and _is_one_sequence(body) and not _needs_the_whole_prompt(body)

    def works_between(self, release: str, other: str) -> bool:
        # The connector's handshake refuses a peer of another release.
        return release == other or not (release and other)

    def prefill(self, body: Body, worker: PrefillWorker) -> Body:
        one_token = dict.fromkeys(_LIMITS.get(api_of(body), ("max_tokens",)), 1)
        changes = {
            _FIELD: {"do_remote_decode": True},
            "stream": False,
            "stream_options": None,
            "min_tokens": None,
        }
        return changes | one_token | ({"store": False} if api_of(body) == "responses" else {})

    def decode(self, body: Body, prefill: Body, answer: Any) -> Body | None:
        return {_FIELD: answer[_FIELD]} if answer.get(_FIELD) else None

    def lease_seconds(self, worker: PrefillWorker) -> float:
        return float(worker.settings.get("lease_seconds", LEASE_SECONDS))

    def reads_late(self, release: str) -> bool:
        return Options(version=release).older_than(35) is not False


def _is_one_sequence(body: Body) -> bool:
    if api_of(body) == "responses":
        # The server runs a built-in tool itself and then generates again, and does a background request later.
        tools = body.get("tools") or []
        return isinstance(tools, list) and all(map(is_run_by_client, tools)) and not body.get("background")
    return all(body.get(key) in (None, 1) for key in ("n", "best_of")) and not body.get("use_beam_search")


def _needs_the_whole_prompt(body: Body) -> bool:
    """Whether the decode worker has to compute the prompt, or could cut it elsewhere than the prefill worker."""
    given = ("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens")
    return (
        echoes_logprobs(body)
        or body.get("truncation") == "auto"
        or any(body.get(k) is not None for k in given)
    )


def echoes_logprobs(body: Body) -> bool:
    """Chat's `echo` always asks for the prompt's logprobs, as `top_logprobs` is 0 by default and not None."""
    asked = body.get("top_logprobs", 0) if api_of(body) == "chat" else body.get("logprobs")
    return bool(body.get("echo")) and asked is not None
