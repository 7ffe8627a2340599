"""Cuts the traffic for a release's folder out of the plugins' recordings."""

import gzip
import json
from base64 import b64decode, b64encode

from support import sglang, trtllm, vllm
from support.vllm import END, A, B, C, batch, removed, stored

_BEFORE, _AFTER = 70, 40  # roughly the steps on each side of the cut


def all_traffic():
    scopes = {"adapters": {"sql-lora": 7, "chat-lora": 8}, "salts": ["tenant-a", "tenant-b"]}
    # This one runs on for longer, until requests have extended some prefixes from before the cut.
    polled = _excerpt(trtllm.RECORDINGS["trtllm-v2-scopes"], after=120, tokens_per_block=16, **scopes)
    return {
        "vllm-scopes": _excerpt(vllm.RECORDINGS["vllm-scopes"], version="0.35.0", eagle=False),
        "vllm-windows": _excerpt(vllm.RECORDINGS["vllm-swa"], version="0.35.0", eagle=False),
        "vllm-media": _excerpt(vllm.RECORDINGS["vllm-media"], version="0.35.0", eagle=False),
        "vllm-offload": _offload(),
        "sglang-scopes": _excerpt(sglang.RECORDINGS["sglang-scopes"], version="1.0.1", lora=True),
        "sglang-windows": _excerpt(
            sglang.RECORDINGS["sglang-tap-1.0.1-rust"], version="1.0.1", sliding_window=True
        ),
        "trtllm-polled": polled | {"polled": True},
        # A polled engine has no replay, so a bridge drops its checkpoint's holds. To check those too, the same
        # JSON events are sent over ZMQ with replay, which no real TensorRT-LLM does.
        "trtllm-replayed": polled,
    }


def _excerpt(path, after=_AFTER, **options):
    with gzip.open(path) as lines:
        header, *records = map(json.loads, lines)
    steps = []
    for record in records:
        if record["type"] == "probe":
            scope = {key: record.get(key) for key in ("adapter", "salt")}
            media = [{"id": item["id"], "offset": item["offset"]} for item in record.get("media") or ()]
            steps.append(_probe(record["tokens"], record["cached_tokens"], media=media, **scope))
        elif header["engine"] == "trtllm":
            # Each of its events is a batch. With one to a message, messages and batches are numbered alike.
            events = json.loads(b64decode(record["frames"][-1]))
            steps += [_message(json.dumps([event]).encode()) for event in events]
        else:
            steps.append({"message": record["frames"][-1]})
    # The cut comes just before a hit, so that the engine's own answer shows what a checkpoint kept.
    places = range(_BEFORE, len(steps))
    cut = next(at for at in places if "message" in steps[at - 1] and steps[at].get("cached_tokens"))
    head = {"origin": path.name, "engine": header["engine"], "model": header["model"], "options": options}
    return head | {"polled": False, "cut": cut, "steps": steps[: cut + after]}


def _offload():
    """No recording has an offload tier, so these events are made up, and the answers follow from them."""
    scope, prompt = {"adapter": "sql", "salt": "tenant-a"}, A + B + C + END
    keys = [["sql", "tenant-a"], ["sql"], ["sql"]]
    steps = [
        _message(batch(stored([1, 2, 3], A + B + C, lora_name="sql", extra_keys=keys))),
        _message(batch(stored([2], [], block_size=32, medium="CPU"))),  # a chunk of the first two blocks
        _probe(prompt, 48, **scope),
        _message(batch(removed(3, 2, 1))),
        _probe(prompt, 32, **scope),
        _probe(prompt, 0, adapter="sql"),
        # Only the translator's saved state says that this hash stands for both blocks.
        _message(batch(removed(2, medium="CPU"))),
        _probe(prompt, 0, **scope),
    ]
    head = {"origin": "made up", "engine": "vllm", "model": "org/model", "options": {"version": "0.35.0"}}
    return head | {"polled": False, "cut": 4, "steps": steps}


def _message(payload):
    return {"message": b64encode(payload).decode()}


def _probe(tokens, cached, adapter=None, salt=None, media=()):
    return {"tokens": tokens, "adapter": adapter, "salt": salt, "media": media, "cached_tokens": cached}
