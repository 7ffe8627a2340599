"""SGLang's hand-off: both workers get the request at once, and meet in a room on the prefill worker."""

import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from kvbus.plugin import Body, HandOff, PrefillWorker, api_of
from kvbus_sglang.options import Options

_BOOTSTRAP_PORT = 8998
_MEETING = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank")
_GENERATING_APIS = ("completions", "chat", "responses", "messages")


class BootstrapHandOff(HandOff):
    at_once = True
    # A rank that a client names would contradict the one that the decode worker is told.
    fields = (*_MEETING, "bootstrap_pair_key", "decode_tp_size", "routed_dp_rank", "data_parallel_rank")
    headers = (
        "X-data-parallel-rank",
        *(f"x-override-{field.replace('_', '-')}" for field in (*_MEETING, "routed_dp_rank")),
    )

    def settings(self, options: Options) -> Mapping[str, str | int]:
        given = {"host": options.bootstrap_host, "port": options.bootstrap_port}
        return {key: value for key, value in given.items() if value}

    def splits(self, path: str, body: Body) -> bool:
        return _generates(path, body) and _is_one_sample(body) and not _wants_prompt_logprobs(body)

    def decodes_alone(self, path: str, body: Body) -> bool:
        return not _generates(path, body)

    def prefill(self, body: Body, worker: PrefillWorker) -> Body:
        host = str(worker.settings.get("host") or urlsplit(worker.url).hostname).strip("[]")
        return {
            "bootstrap_host": f"[{host}]" if ":" in host else host,
            "bootstrap_port": worker.settings.get("port", _BOOTSTRAP_PORT),
            "bootstrap_room": 1 + secrets.randbits(62),  # a batch also takes the numbers that follow
            "disagg_prefill_dp_rank": worker.rank,
            "stream": False,
            "stream_options": None,
            **({"store": False, "background": None} if api_of(body) == "responses" else {}),
        }

    def decode(self, body: Body, prefill: Body, answer: Any) -> Body:
        return {field: prefill[field] for field in _MEETING}


def _generates(path: str, body: Body) -> bool:
    is_chat = path == "/invocations" and "messages" in body  # that route also takes embeddings
    return is_chat or path == "/generate" or api_of(body) in _GENERATING_APIS


def _is_one_sample(body: Body) -> bool:
    """Several would share one room, which the servers refuse."""
    sampling = body.get("sampling_params")
    holders = (body, *(sampling if isinstance(sampling, list) else [sampling]))
    return all(holder.get("n") in (None, 1) for holder in holders if isinstance(holder, dict))


def _wants_prompt_logprobs(body: Body) -> bool:
    """Only the prefill worker's answer has them, and the client gets the decode worker's."""
    is_echoed = body.get("echo") and body.get("logprobs") is not None
    return bool(is_echoed or (body.get("return_logprob") and body.get("logprob_start_len") not in (None, -1)))
