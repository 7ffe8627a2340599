"""The made-up engine for which the plugin of 455d372 was written, and a router before a fleet of them.

The engine's tokens are a prompt's bytes.
"""

import itertools
import json
from contextlib import ExitStack, contextmanager

from aiohttp import web

from compatibility import RELEASES
from harness.waiting import PATIENCE
from support.engines import CannedServer
from support.router import Router

PROGRAMS = RELEASES / "455d372/programs"
# The dist-info folder among the programs shows the plugins' entry points.
ENVIRONMENT = {"PYTHONPATH": str(PROGRAMS), "KVBUS_ROUTER_TOKEN": "sesame"}
ENGINES = (
    ("a", "org/model", "aggregated"),
    ("b", "org/model", "aggregated"),
    ("p", "org/split", "prefill"),
    ("d", "org/split", "decode"),
)
_BLOCK = 16


def _tokens_of(body):
    if "messages" in body:
        return list("".join(turn["content"] for turn in body["messages"]).encode())
    prompt = body.get("ids") or body.get("prompt", [])
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


class Keepsake(CannedServer):
    """Each answer repeats the request, and a request whose `busy` is this engine's name gets a 503."""

    def __init__(self, name, model, role):
        self._blocks = {}
        self._events = []
        self._numbers = itertools.count()
        self._serve({"prompt": "a first batch, which shows that none was missed"})
        super().__init__(
            {"/about": {"model": model, "role": role, "dock": 7}, "/v1/models": {"data": [{"id": model}]}}
        )
        self.name = name

    async def _handle(self, request):
        if request.path in self.routes:
            return await super()._handle(request)
        body = json.loads(await request.read() or "{}")
        if body.get("busy") == self.name:
            return web.json_response({}, status=503)
        return web.json_response(self._answer(request.path, body, request.headers))

    def _answer(self, path, body, headers):
        if path == "/events":
            return [self._events.pop(0) for _ in range(len(self._events))]
        if path in ("/split", "/rehearse"):
            return {"pieces": _tokens_of(body)}
        seen = {
            "request": body,
            "authorization": headers.get("Authorization"),
            "x_ticket": headers.get("X-Ticket"),
        }
        return seen | {"engine": self.name, "ticket": f"from {self.name}", "usage": self._serve(body)}

    def _serve(self, body):
        tokens = _tokens_of(body)
        scope = {"charm": body.get("charm"), "salt": body.get("cache_salt")}
        prefixes = [(*scope.values(), *tokens[:end]) for end in range(_BLOCK, len(tokens) + 1, _BLOCK)]
        held = sum(prefix in self._blocks for prefix in prefixes)
        if held < len(prefixes):
            blocks = [self._blocks.setdefault(prefix, len(self._blocks)) for prefix in prefixes]
            stored = {
                "number": next(self._numbers),
                "blocks": blocks,
                "tokens": tokens[: _BLOCK * len(blocks)],
            }
            self._events.append(scope | stored)
        return {"prompt_tokens": len(tokens), "kept": _BLOCK * min(held, (len(tokens) - 1) // _BLOCK)}


@contextmanager
def fleet():
    """Gives a router's argument for each of `ENGINES`."""
    with ExitStack() as stack:
        engines = [stack.enter_context(Keepsake(*engine)) for engine in ENGINES]
        yield [f"keepsake={engine.url},name={engine.name}" for engine in engines]


class KeepsakeRouter(Router):
    def __init__(self, processes, *flags, bus=None):
        self.access_log = processes.folder / "access.jsonl"
        flags += ("--access-log", self.access_log, "--tokenize-timeout", PATIENCE)
        super().__init__(processes, *flags, bus=bus, env=ENVIRONMENT)
        self.headers["X-Kvbus-Token"] = "sesame"
        self.wait_for(len(ENGINES))

    def served(self, path, **body):
        """The reply to a request that must succeed."""
        reply = self.post(path, **body)
        assert reply.status == 200, reply.raw
        return reply
