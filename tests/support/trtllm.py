"""Hand-made TensorRT-LLM events, a server that gives them out, and the recordings. Blocks are of 4 tokens."""

import json
from collections import Counter
from pathlib import Path
from typing import ClassVar

from kvbus_trtllm import v1_hash, v2_hash
from kvbus_trtllm.salts import salt_id
from support.engines import CannedServer
from support.recordings import recordings
from support.rig import MODEL, Rig

RECORDINGS = recordings("trtllm/**/trtllm-*")
VECTORS = json.loads((Path(__file__).parents[2] / "plugins/trtllm/tests/hash-vectors.json").read_text())

PROMPT = list(range(1, 33))
FULL = 4096  # the window that stands for full attention


class Manager:
    """Writes events as one kind of cache manager does. They are numbered when they are sent."""

    def __init__(self, version, algo="v1_block_key", rule=None, width=4, size=4):
        self.version, self.algo, self.width, self.size = version, algo, width, size
        self.rule = rule or ("stdhash" if version == 1 else "sha256")

    def __repr__(self):
        return f"V{self.version}-{self.algo}-{self.rule}-{self.width}"

    def hashes(self, tokens, adapter=None, salt=None):
        hashed = salt and salt_id(salt, self.rule)
        if self.algo != "v1_block_key":
            keys = v2_hash.keys(v2_hash.root(adapter, hashed), tokens, self.size, self.width)
            return [key.hex() if self.algo == "v2_sha256" else v2_hash.shorten(key) for key in keys]
        chain = [0]
        for start in range(0, len(tokens), self.size):
            chain.append(v1_hash.block_hash(chain[-1], tokens[start : start + self.size], adapter, hashed))
        return chain[1:]

    def event(self, data, window=FULL, group=0):
        v2 = {"hash_algo": self.algo, "layer_group_id": group} if self.version == 2 else {}
        return {"data": data, "window_size": window} | v2

    def created(self, levels=(1000, 0), **where):
        return self.event({"type": "created", "num_blocks_per_cache_level": levels}, **where)

    def stored(self, tokens, only=None, adapter=None, salt=None, hashes=None, level=0, **where):
        """The prompt's blocks, or `only` those with these numbers."""
        hashes = hashes or self.hashes(tokens, adapter, salt)
        numbers = range(len(hashes)) if only is None else only
        blocks = [
            {
                "type": "stored_block",
                "block_hash": hashes[number],
                "tokens": [
                    {"type": "unique_token", "token_id": token, "token_extra_id": 0}
                    for token in tokens[number * self.size : (number + 1) * self.size]
                ],
                "cache_salt": salt if self.rule == "stdhash" else None,
                "cache_level": level,
                "priority": 35,
                "mm_keys": [],
            }
            for number in numbers
        ]
        parent = hashes[numbers[0] - 1] if numbers[0] else None
        return self.event({"type": "stored", "parent_hash": parent, "blocks": blocks}, **where)

    def removed(self, *hashes, **where):
        return self.event({"type": "removed", "block_hashes": hashes}, **where)

    def moved(self, block, old, new, **where):
        diff = {"type": "event_diff", "new_value": new, "old_value": old}
        return self.event(
            {"type": "updated", "block_hash": block, "cache_level": diff, "priority": None}, **where
        )


V1, V2 = Manager(1), Manager(2, "v2_sha256")


class Numbering(Counter):
    """Each rank's next `event_id`."""

    def number(self, events, rank=None):
        first = self[rank]
        self[rank] += len(events)
        tag = {} if rank is None else {"attention_dp_rank": rank}
        return [{"event_id": number} | event | tag for number, event in enumerate(events, first)]


class Trtllm(Rig):
    """A worker that is polled, with no sockets."""

    engine = "trtllm"
    usual_options: ClassVar = {"reuse_match_backoff": 0, "optional_groups": ()}

    def __init__(self, *events, **options):
        super().__init__(**{"tokens_per_block": 4} | options)
        self.ids = Numbering()
        self.send(*events)

    def configure(self, **options):
        super().configure(tokens_per_block=4, **options)

    def send(self, *events, rank=None):
        self.feed.on_message(None, json.dumps(self.ids.number(events, rank)).encode(), 0.0)
        self.pipeline.settle()


class TrtllmServer(CannedServer):
    """Each poll drains its queue."""

    def __init__(self, manager=V1, *, models=True, port=None):
        self.ids, self._queue = Numbering(), []
        routes = {
            "/server_info": {"kv_cache_hash_algo": manager.algo, "tokens_per_block": manager.size},
            "/v1/models": {"data": [{"id": MODEL}]} if models else None,
            "/kv_cache_events": self.drain,
        }
        super().__init__(routes, port)

    def send(self, *events, rank=None):
        self._queue += self.ids.number(events, rank)

    def drain(self):
        return [self._queue.pop(0) for _ in range(len(self._queue))]

    def worker(self, name="w", **options):
        """Its [[worker]] table."""
        options = {"reuse_match_backoff": 0} | options
        return {"name": name, "engine": "trtllm", "url": self.url, "model": MODEL, "options": options}
