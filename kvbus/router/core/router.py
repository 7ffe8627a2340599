"""The router core: a request goes in, and a lease on the best worker comes out."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Self
from uuid import uuid4

import aiohttp

from kvbus.consumer.follower import Follower
from kvbus.consumer.index import Index
from kvbus.plugin import Prompt, Scope
from kvbus.router.core.apis import APIS
from kvbus.router.core.dispatch import Dispatcher, RoutingJob
from kvbus.router.core.errors import NotFound, Unavailable
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.lease import Lease
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.core.outcomes import OutcomeRecorder
from kvbus.router.core.own_bridge import NoBridge, OwnBridge
from kvbus.router.core.prompts import HashPrompt, TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.tokenizing import PromptTokenizer, TokenizerSettings
from kvbus.router.core.tracking import FleetTracker
from kvbus.selection import Role, Selector
from kvbus.selection.terms import Matches
from kvbus.stream.messages import Description

_BYTES_PER_TOKEN = 4  # to estimate the load of a prompt that was not tokenized
_MOST_TRIES_WHILE_UNHEALTHY = 2  # after so many engines, workers that are known to be unhealthy are not tried

_Workers = Callable[[], Sequence[FleetWorker]]


@dataclass(frozen=True, kw_only=True)
class CoreSettings:
    """What a core needs besides its index."""

    selector: Selector
    tokenizer: TokenizerSettings
    bridge: OwnBridge = field(default_factory=NoBridge)
    secret: bytes = b""  # of the canonical hash
    clock: Callable[[], float] = time.monotonic


class RouterCore:
    """What every front end shares. It runs on one event loop, and refuses a request with a RouterError.

    Make it on that loop and use it in `async with`, which follows the fleet in the background meanwhile.
    """

    def __init__(self, index: Index, follower: Follower, settings: CoreSettings) -> None:
        bridge, clock = settings.bridge, settings.clock
        self._session = _open_session()
        self._tracker = FleetTracker(index, follower, bridge, self._session, clock)
        self.index, self.fleet = index, self._tracker.fleet
        self.dispatcher = Dispatcher(self.fleet, settings.selector, clock)
        self.metrics = RouterMetrics(self._tracker, self.dispatcher)
        self._tracker.on_sync += [self.dispatcher.follow_fleet, self.metrics.forget]
        self._tokenizer = PromptTokenizer(
            settings.tokenizer, self._session, bridge, self.fleet, self.metrics, clock
        )
        self._outcomes = OutcomeRecorder(self.fleet, self.metrics, clock)
        self._bridge, self._secret = bridge, settings.secret
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._exit_stack.enter_async_context(self._session)
        self._tracker.sync()
        # A task group ends the body of the `async with` if either task fails.
        tasks = await self._exit_stack.enter_async_context(asyncio.TaskGroup())
        for work in (self._tracker.keep_in_sync(), self._tracker.check_health()):
            self._exit_stack.callback(tasks.create_task(work).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        # The body's exception is kept from the task group, which would wrap it in an exception group.
        await self._exit_stack.aclose()

    def current_fleet(self) -> Fleet:
        """The fleet as the index has it at this moment. `fleet` may be a tenth of a second behind."""
        return self._tracker.current()

    def check_ready(self) -> None:
        """Raise Unavailable unless the index has loaded, and some worker is healthy and not drained."""
        workers = self.current_fleet().workers.values()
        if not self._tracker.loaded:
            raise Unavailable("the index is not loaded yet; check the bridge and the bus address")
        if not any(map(self.dispatcher.is_usable, workers)):
            raise Unavailable("no worker is usable; see GET /workers")

    def check_model(self, model: str) -> None:
        """Raise a RouterError unless some worker serves this model."""
        self._tracker.serving(model)

    def description(self, worker: str) -> Description | None:
        """The worker as the index has it at this moment."""
        return self._tracker.description(worker)

    async def lease(self, path: str, headers: Mapping[str, str], body: bytes) -> Lease:
        """Tokenize an inference request, choose a worker for it and book its load there.

        `headers` are those of the client's that an engine may see. They also go to its tokenize route.
        """
        if not (api := APIS.get(path)):
            raise NotFound(f"{path!r:.200} is not routed; use one of: {', '.join(APIS)}")
        request = ClientRequest(api, body, self.fleet)
        tried: set[str | None] = set()  # engines' URLs

        def workers() -> Sequence[FleetWorker]:
            return self._workers_to_try(request, tried)

        candidates = workers()
        if request.salt or request.adapter:
            self._bridge.learn(Scope(request.adapter, request.salt), request.adapter_id)
        prompts = await self._tokenizer.prompts(request, candidates, headers)
        job = self._job_for_request(request, prompts, workers)

        async def lease_another() -> Lease:
            choice = await self.dispatcher.reserve(job)
            self.dispatcher.renew_until_released(job.id)
            try:
                worker = self.fleet.workers[choice.worker]
                tried.add(worker.description.url)
                self._tell_bridge(request, worker, prompts.get(worker.description.engine))
                return Lease(
                    request,
                    headers,
                    worker,
                    choice,
                    prompts.get(worker.description.engine),
                    dispatcher=self.dispatcher,
                    outcomes=self._outcomes,
                    lease_another=lease_another,
                )
            except BaseException:
                self.dispatcher.release(job.id, failed=True)
                raise

        return await lease_another()

    def job_for_prompt(
        self, request_id: str, prompt: TokenPrompt | HashPrompt, adapter: str | None, role: Role
    ) -> RoutingJob:
        """A job for the dispatcher, for a caller that tokenizes and forwards its requests itself."""
        self.check_model(prompt.model)

        def workers() -> Sequence[FleetWorker]:
            # The adapters of an engine with no URL were never discovered, so it may have any.
            capable = [
                worker
                for worker in self.fleet.serving(prompt.model)
                if not adapter or adapter in worker.description.adapters or not worker.description.url
            ]
            if not capable:
                raise NotFound(f"no worker has the `lora_name` {adapter!r:.200}; see GET /workers")
            return [worker for worker in capable if worker.healthy]

        hashes = self._prefix_hashes(prompt)
        return RoutingJob(request_id, workers, lambda: prompt.match(self.index), prompt.length, hashes, role)

    def _tell_bridge(self, request: ClientRequest, worker: FleetWorker, prompt: TokenPrompt | None) -> None:
        text = Prompt(prompt.ids, prompt.adapter, prompt.salt) if prompt and not request.has_media else None
        self._bridge.routed(
            worker.name, text, request.dialect(worker.description.engine).call("notices", request.body)
        )

    def _workers_to_try(self, request: ClientRequest, tried: set[str | None]) -> Sequence[FleetWorker]:
        """The healthy workers, or else the others, since what is known of their health may be out of date."""
        untried = [
            worker
            for worker in request.capable_workers()
            if not self.dispatcher.is_drained(worker) and worker.description.url not in tried
        ]
        healthy = [worker for worker in untried if worker.healthy]
        if not healthy and (not untried or len(tried) >= _MOST_TRIES_WHILE_UNHEALTHY):
            raise Unavailable("every worker for this model is drained or unreachable; see GET /workers")
        return healthy or untried

    def _job_for_request(
        self, request: ClientRequest, prompts: Mapping[str, TokenPrompt], workers: _Workers
    ) -> RoutingJob:
        known = self.fleet.workers

        def matches() -> Matches:
            # Engines may tokenize one request differently, so each worker is matched on its engine's tokens.
            return {
                name: tiers
                for engine, prompt in prompts.items()
                for name, tiers in prompt.match(self.index).items()
                if name in known and known[name].description.engine == engine
            }

        if not prompts:
            return RoutingJob(uuid4().hex, workers, matches, len(request.raw) // _BYTES_PER_TOKEN, ())
        longest = max(prompts.values(), key=lambda prompt: prompt.length)
        # Skip the prefix hashes with media: different images have the same placeholder tokens.
        hashes = () if request.has_media else self._prefix_hashes(longest)
        return RoutingJob(uuid4().hex, workers, matches, longest.length, hashes)

    def _prefix_hashes(self, prompt: TokenPrompt | HashPrompt) -> Sequence[int]:
        """The hashes by which the selector sees that requests in flight share a prefix."""
        model = self.fleet.serving(prompt.model)[0].description.model
        return prompt.hashes(self.dispatcher.selector.settings.hash_tokens, model, self._secret)


def _open_session() -> aiohttp.ClientSession:
    """The session for tokenizing and health checks. They are safe to repeat, so connections are reused."""
    return aiohttp.ClientSession(
        # Engines close a connection that has been idle for 5 s, so the router drops it sooner.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=60, sock_connect=2),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
