"""The HTTP server of a simulated engine, whose ranks run on the wall clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Self
from uuid import uuid4

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvbus.base.errors import KvbusError
from kvbus.net.listening import serving
from kvbus.plugin import Body, CacheEvent, RankState, ServerState
from kvbus.plugin.registry import installed
from kvbus.sim.answers import ANSWERS, Answer
from kvbus.sim.model import NotFoundError, SimulatedModel
from kvbus.sim.publisher import EventPublisher
from kvbus.sim.rank import Generation, Rank
from kvbus.sim.tokenizer import prompt_tokens
from kvbus.sim.wall_clock import WallClock

_LARGEST_BODY = 64 << 20
_HOST = "127.0.0.1"


class EngineServer:
    """Serves `model` as the engine with this plugin name would, inside `async with server.running()`.

    Args:
        port: The port to listen on, or 0 for any free one.
        publishers: One for each rank, not yet open. By default they take free ports.

    Attributes:
        url: Its root URL, once it is running.
    """

    url: str

    def __init__(
        self, engine: str, model: SimulatedModel, *, port: int = 0, publishers: Sequence[EventPublisher] = ()
    ) -> None:
        if not (imitation := installed().engine(engine).imitation):
            raise KvbusError(
                f"the {engine} plugin has no `imitation`; simulate an engine whose plugin has one"
            )
        self.model = model
        self.imitation = imitation
        any_port = f"tcp://{_HOST}:*"
        self.publishers = list(publishers) or [
            EventPublisher(events=any_port, replay=any_port) for _ in range(model.engine.ranks)
        ]
        self.ranks: list[Rank] = []
        self._port = port

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            for publisher in self.publishers:
                publisher.open()
                stack.callback(publisher.close)
            self.start_ranks()
            self.url = await stack.enter_async_context(serving(self.application(), _HOST, self._port, "port"))
            yield self

    def start_ranks(self) -> None:
        """Give each rank an empty cache, and a scheduler on the running event loop."""
        self.ranks = [
            Rank(WallClock(), self.model.engine, self.model.timing, partial(self._publish, number))
            for number in range(len(self.publishers))
        ]

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_LARGEST_BODY, middlewares=[_refusals])
        app.add_routes(web.get(path, self._get_page) for path in self.imitation.pages)
        app.add_routes(web.post(path, self._tokenize) for path in self.imitation.tokenizing_routes)
        app.add_routes(web.post(path, self._generate) for path in ANSWERS)
        return app

    def page(self, path: str) -> Any:
        ranks = [
            RankState(rank.load(), publisher.events, publisher.replay)
            for rank, publisher in zip(self.ranks, self.publishers, strict=True)
        ]
        state = ServerState(self.model.name, self.model.adapters, self.model.engine.block_size, ranks)
        return self.imitation.page(path, state)

    def choose_rank(self, http: web.Request, body: Body) -> Rank:
        """Return the rank that the request names, or else the one with the fewest requests."""
        header = self.imitation.rank_header
        if (named := http.headers.get(header)) is None:
            return min(self.ranks, key=len)
        if named not in map(str, range(len(self.ranks))):
            raise KvbusError(f"there is no such rank; give {header} a number below {len(self.ranks)}")
        return self.ranks[int(named)]

    def plan_answer(self, path: str, body: Body) -> Answer:
        """Return the answer to a request at this path, which has yet to be computed."""
        form = ANSWERS[path]
        options = body.get("stream_options")
        asks_for_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        return form(
            id=form.id_prefix + uuid4().hex,
            request=self.model.read(form.api, body),
            model=body.get("model") or self.model.name,
            created=int(time.time()),
            streams_usage=asks_for_usage,
        )

    async def compute(self, rank: Rank, request: Generation) -> None:
        """Return when the rank has generated the request's last token."""
        with _submitted(rank, request) as wait_for_tokens:
            await wait_for_tokens(request.output)

    async def respond(self, http: web.Request, body: Body, answer: Answer) -> web.StreamResponse:
        rank = self.choose_rank(http, body)
        if not body.get("stream"):
            await self.compute(rank, answer.request)
            return _json_response(answer.whole())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        if opening := answer.opening():
            await self.send(http, response, opening)
        last = answer.request.output - 1
        with _submitted(rank, answer.request) as wait_for_tokens:
            for index in range(last):
                await wait_for_tokens(index + 1)
                await self.send(http, response, answer.token(index))
            await wait_for_tokens(last + 1)
        await response.write_eof(answer.token(last) + answer.closing())
        return response

    async def send(self, http: web.Request, response: web.StreamResponse, chunk: bytes) -> None:
        """Send a chunk of a stream that is not its last."""
        await response.write(chunk)

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        body = await _read_body(http)
        return await self.respond(http, body, self.plan_answer(http.path, body))

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await _read_body(http)
        api = self.imitation.tokenizing_routes[http.path] or ("chat" if "messages" in body else "completions")
        tokens = prompt_tokens(self.model.tokenizer, api, body)
        return _json_response(self.imitation.tokenized(http.path, tokens))

    async def _get_page(self, http: web.Request) -> web.Response:
        page = self.page(http.path)
        return web.Response(text=page) if isinstance(page, str) else _json_response(page)

    def _publish(self, rank: int, events: Sequence[CacheEvent]) -> None:
        self.publishers[rank].publish(self.imitation.encode(events, rank, time.time()))


async def serve_forever(servers: Sequence[EngineServer]) -> None:
    """Run these servers until cancelled."""
    async with AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server.running())
        await asyncio.Event().wait()


@contextmanager
def _submitted(rank: Rank, request: Generation) -> Iterator[Callable[[int], Awaitable[None]]]:
    """Give a function that waits for so many output tokens. Leaving early aborts the request."""
    has_advanced = asyncio.Event()

    async def wait_for_tokens(count: int) -> None:
        while request.generated < count:
            has_advanced.clear()
            await has_advanced.wait()

    rank.submit(request, has_advanced.set)
    try:
        yield wait_for_tokens
    finally:
        rank.abort(request)


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except KvbusError as error:
        status = 404 if isinstance(error, NotFoundError) else 400
        return _json_response({"error": {"message": str(error), "code": status}}, status)


async def _read_body(http: web.Request) -> Body:
    try:
        return msgspec.json.decode(await http.read(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        raise KvbusError("the body is not a JSON object; send one") from None


def _json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
