"""Toy, a made-up engine: a prefix cache with no model behind it. It knows nothing of kvbus.

python toy_engine.py serve PORT     GET /info, POST /generate and POST /events, on loopback
python toy_engine.py record FILE    saves the events and the answers of 200 random prompts
"""

import base64
import gzip
import itertools
import json
import random
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

BLOCK_SIZE, CAPACITY = 4, 16
INFO = {"model": "toy/model", "block_size": BLOCK_SIZE}


class Cache:
    def __init__(self) -> None:
        self._blocks: dict[tuple[str | None, tuple[int, ...]], int] = {}  # least recently used first
        self._events: list[dict[str, Any]] = []
        self._numbers, self._ids = itertools.count(), itertools.count(1)

    def generate(self, tokens: list[int], salt: str | None = None) -> int:
        """Caches the prompt, and gives the tokens that were reused. The last one never is."""
        keys = [(salt, tuple(tokens[:end])) for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)]
        reused = BLOCK_SIZE * sum(key in self._blocks and len(key[1]) < len(tokens) for key in keys)
        parent = None
        for key in keys:
            if key not in self._blocks:
                block = self._blocks[key] = next(self._ids)
                self._announce("stored", block=block, parent=parent, tokens=key[1][-BLOCK_SIZE:], salt=salt)
            parent = self._blocks[key]
        for key in reversed(keys):  # so that a block is evicted before its parent
            self._blocks[key] = self._blocks.pop(key)
        while len(self._blocks) > CAPACITY:
            self._announce("evicted", block=self._blocks.pop(next(iter(self._blocks))))
        return reused

    def drain(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events

    def _announce(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "number": next(self._numbers), **fields})


def serve(port: str) -> None:
    cache = Cache()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer(INFO if self.path == "/info" else None)

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path == "/generate":
                self.answer({"cached_tokens": cache.generate(**json.loads(body))})
            else:
                self.answer(cache.drain() if self.path == "/events" else None)

        def answer(self, value: object) -> None:
            self.send_response(404 if value is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_: Any) -> None:
            pass

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


def record(file: str) -> None:
    cache, chance = Cache(), random.Random(1)
    lines: list[dict[str, Any]] = [{"type": "header", "engine": "toy", "origin": "toy_engine.py", **INFO}]
    for _ in range(200):
        tokens = [token for _ in range(6) for token in [chance.randrange(2)] * BLOCK_SIZE]
        tokens, salt = tokens[: chance.randint(1, len(tokens))], chance.choice([None, "tenant-a"])
        reused = cache.generate(tokens, salt)
        lines.append({"type": "probe", "tokens": tokens, "salt": salt, "cached_tokens": reused})
        lines.append(
            {"type": "message", "frames": [base64.b64encode(json.dumps(cache.drain()).encode()).decode()]}
        )
    with gzip.open(file, "wt") as output:
        output.writelines(f"{json.dumps(line)}\n" for line in lines)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", port]:
            serve(port)
        case ["record", file]:
            record(file)
        case _:
            sys.exit(__doc__)
