"""TensorRT-LLM's hand-off: a `context_only` request, and then a `generation_only` one made from its answer."""

import hmac
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any

from kvbus.plugin import Body, HandOff, PrefillWorker, api_of

_FIELD = "disaggregated_params"
_SIGNATURE_HEADER = "x-trtllm-disagg-auth"
_FIRST_SHARED_ID = 1 << 40  # a worker keeps the lower ids for its own requests
_UNFINISHED = ("length", "not_finished")


class ContextHandOff(HandOff):
    fields = (_FIELD,)
    headers = (_SIGNATURE_HEADER,)

    def splits(self, path: str, body: Body) -> bool:
        return api_of(body) in ("completions", "chat") and all(
            body.get(key) in (None, 1) for key in ("n", "best_of")
        )

    def prefill(self, body: Body, worker: PrefillWorker) -> Body:
        number = _FIRST_SHARED_ID + secrets.randbits(62)
        parameters = {"request_type": "context_only", "disagg_request_id": number}
        return {_FIELD: parameters, "stream": False, "stream_options": None}

    def decode(self, body: Body, prefill: Body, answer: Any) -> Body | None:
        if not (offered := _choice_in(answer).get(_FIELD)):
            return None
        parameters = offered | {"request_type": "generation_only"}
        if "ctx_usage" in offered:  # a release that lacks the field refuses it
            parameters["ctx_usage"] = answer.get("usage")
        changes = {_FIELD: parameters}
        if tokens := answer.get("prompt_token_ids"):
            changes["prompt_token_ids" if api_of(body) == "chat" else "prompt"] = tokens
        return changes

    def decode_headers(self, decode: Body) -> Mapping[str, str]:
        if not (key := os.environ.get("KVBUS_TRTLLM_AUTH_KEY")):
            return {}
        parameters = decode[_FIELD]
        signed = {name: parameters.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
        if isinstance(signed["ctx_info_endpoint"], list):
            signed["ctx_info_endpoint"] = next(iter(signed["ctx_info_endpoint"]), None)
        if parameters.get("multimodal_cache_salt") is not None:
            signed["multimodal_cache_salt"] = parameters["multimodal_cache_salt"]
        text = json.dumps(signed, sort_keys=True, separators=(",", ":"))
        return {_SIGNATURE_HEADER: f"sha256={hmac.new(key.encode(), text.encode(), 'sha256').hexdigest()}"}

    def finished(self, body: Body, answer: Any) -> str | None:
        choice = _choice_in(answer)
        if not choice or choice.get("finish_reason") in _UNFINISHED or _goes_on_elsewhere(choice):
            return None
        choice = _without(choice, _FIELD)
        if body.get("stream") is not True:
            return json.dumps(answer | {"choices": [choice]})
        head = _without(answer, "usage", "prompt_token_ids")
        if "message" in choice:
            head["object"] = "chat.completion.chunk"
            choice = _without(choice, "message") | {"delta": choice["message"]}
        events = [head | {"choices": [choice]}]
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            events.append(head | {"choices": [], "usage": answer.get("usage")})
        return "".join(f"data: {event}\n\n" for event in (*map(json.dumps, events), "[DONE]"))


def _choice_in(answer: Body) -> Body:
    match answer.get("choices"):
        case [dict(choice), *_]:
            return choice
    return {}


def _goes_on_elsewhere(choice: Body) -> bool:
    """Some models leave the end of the prompt itself to the decode worker."""
    return (choice.get(_FIELD) or {}).get("remote_tail_start") is not None


def _without(fields: Body, *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
