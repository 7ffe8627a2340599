"""The simulated engine as vLLM, with faults that a test can set and a record of what it was sent."""

import asyncio
import json
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from aiohttp import web

from harness.ports import free_endpoint
from kvbus.sim.answers import ANSWERS
from kvbus.sim.model import SimulatedModel
from kvbus.sim.server import EngineServer
from kvbus.sim.spec import EngineSpec, Timing
from kvbus.sim.tokenizer import ByteTokenizer, prompt_tokens
from support.engines import CannedServer, ZmqEngine
from support.rig import MODEL

BLOCK = 16
# A prompt is prefilled in one step, and so gives one batch of events. A short request takes about 2 ms.
ROOMY = EngineSpec(block_size=BLOCK, blocks=1 << 20, batch_tokens=1 << 24)
QUICK = Timing(prefill_ms=1, prefill_token_ms=1e-4, prefill_square_ms=0, decode_ms=1, decode_context_ms=0)


def tokenize(body, tokenizer=None):
    """The tokens of a chat or of a completion."""
    return prompt_tokens(tokenizer or ByteTokenizer(), "chat" if "messages" in body else "completions", body)


class Seen(NamedTuple):
    raw: bytes
    headers: Mapping

    @property
    def body(self):
        return json.loads(self.raw)


class _Interruptible(EngineServer):
    """Its `after_chunk(request, chunk)` is awaited after each chunk of a stream but the last."""

    async def send(self, http, response, chunk):
        await super().send(http, response, chunk)
        await self.after_chunk(http, chunk)


class Server(CannedServer):
    """Its answer is "one two". `settings` are those of a SimulatedModel, and `sockets` those of a ZmqEngine.

    Attributes:
        fault: None, an HTTP status, "hold", "hang_up", or "hold" or "hang_up" followed by "_midway".
        tokenize: What /tokenize does: a function from a body to its tokens, "hold", or None if it is off.
        routes: The engine's pages, which a test may replace or delete. /metrics is left out,
            because a load that was sampled during one request would sway the routing of the next.
        ranks: Each rank's ZmqEngine.
        adapters: A list that a test may change, as an operator would load and unload them.
        seen: The requests for inference. Of those, `cancelled` counts the ones whose connection was closed.
        tokenized: The requests to /tokenize.
    """

    def __init__(
        self,
        model=MODEL,
        adapters=(),
        ranks=1,
        routes=None,
        address=None,
        sockets=None,
        **settings,
    ):
        host, port = address or ("127.0.0.1", None)
        self.adapters = list(adapters)
        self.model = SimulatedModel(
            name=model,
            adapters=self.adapters,
            **{"engine": ROOMY, "timing": QUICK, "answer_tokens": 2} | settings,
        )
        self.fault = None
        self.tokenize = partial(tokenize, tokenizer=self.model.tokenizer)
        self.events_on = True
        self.seen = []
        self.tokenized = []
        self.cancelled = 0
        endpoints = (free_endpoint().replace("127.0.0.1", host) for _ in range(2 * ranks))
        self.ranks = [ZmqEngine(next(endpoints), next(endpoints), **sockets or {}) for _ in range(ranks)]
        self.simulated = _Interruptible("vllm", self.model, publishers=self.ranks)
        self.simulated.after_chunk = self._after_chunk
        pages = {path: partial(self.simulated.page, path) for path in self.simulated.imitation.pages}
        pages["/kv_event_sources"] = self._sources
        del pages["/metrics"]
        super().__init__(pages | (routes or {}), port, host)

    def stop(self):
        super().stop()
        for rank in self.ranks:
            rank.close()

    def cache(self, tokens, body, rank):
        """Serve these tokens with the body's model and salt, unseen, and return the cached tokens."""
        return self._call(self._compute(body | {"prompt": tokens}, self.simulated.ranks[rank]))

    def empty_caches_silently(self):
        async def restart():
            self.simulated.start_ranks()

        self._call(restart())

    async def _compute(self, body, rank):
        request = self.model.read("completions", body)
        await self.simulated.compute(rank, request)
        return request.cached_tokens

    def _application(self):
        self.simulated.start_ranks()
        return self.simulated.application()

    def _sources(self):
        sources = self.simulated.page("/kv_event_sources")
        return {rank: each | {"enable_kv_cache_events": self.events_on} for rank, each in sources.items()}

    async def _handle(self, request):
        if request.method == "POST" and request.path in ANSWERS:
            return await self._complete(request)
        return await (self._tokenize if request.path == "/tokenize" else super()._handle)(request)

    async def _tokenize(self, request):
        self.tokenized.append(Seen(await request.read(), request.headers))
        while self.tokenize == "hold":
            await asyncio.sleep(0.001)
        if not self.tokenize:
            raise web.HTTPNotFound
        return web.json_response({"tokens": self.tokenize(await request.json())})

    async def _complete(self, request):
        self.seen.append(Seen(await request.read(), request.headers))
        try:
            return await self._answer(request, await request.json())
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def _answer(self, request, body):
        await self._suffer(request, "")
        if isinstance(self.fault, int):
            return web.Response(
                status=self.fault, text="the engine's own words", headers={"Retry-After": "7"}
            )
        return await self.simulated.respond(request, body, self._plan_answer(request.path, body))

    def _plan_answer(self, path, body):
        return self.simulated.plan_answer(path, body)

    async def _after_chunk(self, request, chunk):
        await self._suffer(request, "_midway")

    async def _suffer(self, request, when):
        while self.fault == f"hold{when}":
            await asyncio.sleep(0.001)
        if self.fault == f"hang_up{when}":
            request.transport.close()
            await asyncio.Event().wait()
