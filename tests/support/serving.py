"""A stand-in for an OpenAI server with a prefix cache and vLLM's events, and the real router before it."""

import asyncio
import http.client
import json
import threading
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE, START_PATIENCE, listening, until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import batch, stored

BLOCK = 16


def tokenize(body):
    """A token for each byte of the prompt."""
    if "messages" in body:
        turns = "".join(f"<{turn['role']}>{turn['content']}" for turn in body["messages"])
        return list(f"{json.dumps(body.get('tools'))}{turns}<assistant>".encode())
    return list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]


class Seen(NamedTuple):
    raw: bytes
    headers: Mapping

    @property
    def body(self):
        return json.loads(self.raw)


class Server:
    """`fault` is None, an HTTP status, "hold", "hang_up", or "hold" or "hang_up" followed by "_midway"."""

    def __init__(self, model=MODEL, adapters=(), ranks=1, routes=None, address=None):
        self._host, self.port = address or ("127.0.0.1", free_ports(1))
        self.name, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.port}"
        self.fault, self.tokenize, self.events_on, self.api_key = None, tokenize, True, None
        self.seen, self.tokenized, self.cancelled = [], [], 0
        endpoints = (free_endpoint().replace("127.0.0.1", self._host) for _ in range(2 * ranks))
        self.ranks = [ZmqEngine(next(endpoints), next(endpoints)) for _ in range(ranks)]
        self.caches = [set() for _ in range(ranks)]
        self._adapters = adapters
        cards = [{"id": model}, *({"id": name, "parent": model} for name in adapters)]
        self.routes = {"/v1/models": {"data": cards}, "/version": {"version": "0.35.0"}} | (routes or {})
        self.routes.setdefault("/kv_event_sources", self._sources)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start())

    def stop(self):
        """As on SIGTERM: it stops listening, and finishes what it has."""
        if self._thread.is_alive():
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            for rank in self.ranks:
                rank.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    async def _start(self):
        @web.middleware
        async def check_key(request, handler):
            if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
                raise web.HTTPUnauthorized
            return await handler(request)

        app = web.Application(client_max_size=1 << 26, middlewares=[check_key])
        app.router.add_post("/v1/{_:(chat/)?}completions", self._complete)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_route("*", "/{_:.*}", self._other)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self.port).start()

    def _sources(self):
        on = {"enable_kv_cache_events": self.events_on}
        return {
            number: on
            | {
                "endpoint": rank.events.replace(self._host, "*"),
                "replay_endpoint": rank.replay and rank.replay.replace("0.0.0.0", "*"),
            }
            for number, rank in enumerate(self.ranks)
        }

    async def _other(self, request):
        found = self.routes.get(request.path)
        found = found() if callable(found) else found
        if isinstance(found, bytes):
            return web.Response(body=found)
        return web.json_response(found, status=404 if found is None else 200)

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

    async def _suffer(self, request, when):
        while self.fault == f"hold{when}":
            await asyncio.sleep(0.001)
        if self.fault == f"hang_up{when}":
            request.transport.close()
            await asyncio.Event().wait()

    async def _answer(self, request, body):
        await self._suffer(request, "")
        if isinstance(self.fault, int):
            return web.Response(
                status=self.fault, text="the engine's own words", headers={"Retry-After": "7"}
            )
        tokens, chat = tokenize(body), "messages" in body
        cached = self.cache(tokens, body, int(request.headers.get("X-data-parallel-rank", 0)))
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": cached}}
        head = {"id": "1", "created": 0, "model": body["model"]}

        def choices(text, key):
            return {"choices": [{"index": 0, **({key: {"content": text}} if chat else {"text": text})}]}

        if not body.get("stream"):
            return web.json_response(head | choices("one two", "message") | {"usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in (choices("one", "delta"), choices(" two", "delta"), {"choices": [], "usage": usage}):
            await response.write(f"data: {json.dumps(head | part)}\n\n".encode())
            await self._suffer(request, "_midway")
        await response.write(b"data: [DONE]\n\n")
        return response

    def cache(self, tokens, body, rank):
        adapter, salt = body["model"] if body["model"] in self._adapters else None, body.get("cache_salt")
        ends = range(BLOCK, len(tokens) + 1, BLOCK)
        names = [hash((adapter, salt, *tokens[:end])) % 2**63 for end in ends]
        held = sum(name in self.caches[rank] for name in names)
        if new := names[held:]:
            keys = [[adapter] if adapter else [] for _ in new]
            keys[0] += [salt] if salt and not held else []
            event = stored(new, tokens[held * BLOCK : ends[-1]], names[held - 1] if held else None)
            event |= {"lora_name": adapter, "extra_keys": [each or None for each in keys]}
            self.caches[rank].update(new)
            self.ranks[rank].publish(batch(event, rank=rank))
        return min(held, (len(tokens) - 1) // BLOCK) * BLOCK


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)


class Router:
    def __init__(self, processes, *arguments, bus=None, env=None):
        self.port, self.bus, self.headers = free_ports(1), bus or free_endpoint(), {}
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = processes.start("router", "--bus", self.bus, "--port", self.port, *arguments, env=env)
        until(lambda: listening(self.port) or self.process.poll() is not None, timeout=START_PATIENCE)
        assert self.process.poll() is None, self.process.log

    def send(self, method, path, body=None, **headers):
        """Gives the connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"Content-Type": "application/json"} | self.headers | headers)
        return connection

    def call(self, method, path, body=None, **headers):
        return finish(self.send(method, path, body, **headers))

    def get(self, path):
        return self.call("GET", path)

    def post(self, path, **body):
        return self.call("POST", path, body)

    def complete(self, prompt="a prompt that is long enough to fill some blocks", **fields):
        return self.post("/v1/completions", **{"model": MODEL, "prompt": prompt} | fields)

    def workers(self):
        return self.get("/workers").json

    def wait_for(self, count, state="live"):
        until(lambda: sum(each["state"] == state for each in self.workers().values()) == count, self.workers)
        return self

    def booked(self):
        return sum(each["load"]["requests"] for each in self.workers().values())

    def wait_until_cached(self, body, **scope):
        tokens = tokenize(body)
        whole = (len(tokens) - 1) // BLOCK * BLOCK
        ask = {"model": MODEL, "token_ids": tokens} | scope
        until(lambda: any(each["tokens"] == whole for each in self.post("/match", **ask).json.values()))

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").raw.decode())
            for sample in family.samples
            if sample.name == f"kvbus_router_{name}" and labels.items() <= sample.labels.items()
        )


def finish(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()
