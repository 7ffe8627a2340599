"""Gets a request's token ids within a deadline, once for each kind of engine that might serve it."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec

from kvbus.base.throttle import Throttle
from kvbus.router.client.exchange import EngineFailure, Payload
from kvbus.router.client.pool import OutOfSockets
from kvbus.router.client.watchdog import Deadline
from kvbus.router.core import token_routes
from kvbus.router.core.engines import Engines
from kvbus.router.core.errors import PluginFailed, RouterError
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.local_tokenizer import ANY_MODEL, LocalTokenizer
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.core.offload import Offloader
from kvbus.router.core.parsing import as_token_ids, parse_json
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.rewrites import Rewrites
from kvbus.router.core.start_tokens import StartTokens
from kvbus.router.core.token_routes import Tokens

log = logging.getLogger("kvbus")

# Why a request has no tokens, as the metric's label. "batch" is a request that holds several prompts.
_Reason = Literal["no_route", "timeout", "failed", "batch", "unpredictable", "plugin_error"]

_MOST_TRIES = 2  # engines that are asked, not counting those that cannot be reached
_RENDER_RECHECK = 60.0  # seconds before an engine that has its render route off is asked again
_NO_ROUTE = (403, 404, 405, 501)
_LARGEST_FOR_LOCAL = 4 << 20  # bytes; a local tokenizer needs the body parsed in this process
_REMEDIES: dict[_Reason, str] = {
    "no_route": "the engine has no route for it; give a --tokenizer that can render it",
    "timeout": "it took too long; raise --tokenize-timeout",
    "failed": "the tokenizer refused it, or could not be reached",
}


@dataclass(frozen=True)
class TokenizerSettings:
    timeout: float  # seconds, after which a request is routed by load
    local: Mapping[str, LocalTokenizer] = field(default_factory=dict)  # by model, or under ANY_MODEL
    prefer_local: bool = False  # whether to try those before asking an engine


class _NoTokens(Exception):
    def __init__(self, reason: _Reason, *, refused: bool = False) -> None:
        self.reason, self.refused = reason, refused


@dataclass(slots=True)
class _Job:
    """The tokenizing of one request."""

    request: ClientRequest
    headers: Mapping[str, str]
    turn: int  # spreads the work over an engine's workers
    local_run: asyncio.Future[list[int] | None] | None = None  # one run serves every kind of engine


class PromptTokenizer:
    """Asks an engine's render route, or else its tokenize route, or a local tokenizer."""

    def __init__(
        self,
        settings: TokenizerSettings,
        engines: Engines,
        offloader: Offloader,
        fleet: Fleet,
        metrics: RouterMetrics,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._engines, self._offloader = settings, engines, offloader
        self._fleet, self._metrics, self._clock = fleet, metrics, clock
        self._turns, self._warnings = itertools.count(), Throttle()
        self._start_tokens: dict[tuple[str, str, str], StartTokens] = {}  # by engine, model and API
        self._rewrites: dict[tuple[str, str, str], Rewrites] = {}  # by the same

    async def prompts(
        self, request: ClientRequest, workers: Sequence[FleetWorker], headers: Mapping[str, str]
    ) -> dict[str, TokenPrompt]:
        """The prompt by engine name. An engine whose tokens cannot be known is left out."""
        by_engine: dict[str, list[FleetWorker]] = {}
        for worker in workers:
            by_engine.setdefault(worker.description.engine, []).append(worker)
        job = _Job(request, headers, next(self._turns))
        try:
            # `gather` makes a task for each engine, which the usual fleet of one kind can do without.
            runs = [self._prompt(job, each) for each in by_engine.values()]
            found = await asyncio.gather(*runs) if len(runs) > 1 else [await runs[0]]
        finally:
            # A run that nobody waits for would hold up the thread pool, and later runs would time out.
            if job.local_run:
                job.local_run.cancel()
        return {engine: each for engine, each in zip(by_engine, found, strict=True) if each is not None}

    async def _prompt(self, job: _Job, workers: Sequence[FleetWorker]) -> TokenPrompt | None:
        request, engine = job.request, workers[0].description.engine
        try:
            if not request.dialect(engine).call("reads_cache", request.body):
                raise _NoTokens("unpredictable")
            with Deadline(self._settings.timeout):
                ids, media = await self._given_tokens(request, engine) or await self._tokenize(job, workers)
            return TokenPrompt(ids, request.model or "", request.adapter, request.salt, media)
        except _NoTokens as error:
            reason = error.reason
        except TimeoutError:
            reason = "timeout"
        except RouterError as error:
            reason = "plugin_error" if isinstance(error, PluginFailed) else "failed"
        self._metrics.untokenized.labels(engine, reason).inc()
        if reason in _REMEDIES and self._warnings.allows((engine, reason), self._clock()):
            log.warning(
                "a request could not be tokenized for %s, so it is routed by load only, without the cache: %s",
                engine,
                _REMEDIES[reason],
            )
        return None

    async def _given_tokens(self, request: ClientRequest, engine: str) -> Tokens | None:
        ids, own = request.facts.token_ids, request.dialect(engine).call("prompt_ids", request.body)
        if isinstance(own, list):
            ids = as_token_ids(own)
        elif isinstance(own, msgspec.Raw):
            ids = await self._offloader.run(len(own), token_routes.read_token_ids, bytes(own))
        return None if ids is None else Tokens(ids)

    async def _tokenize(self, job: _Job, workers: Sequence[FleetWorker]) -> Tokens:
        if not job.request.facts.is_single:
            raise _NoTokens("batch")
        settings, described = self._settings, workers[0].description
        names = (described.model, *described.aliases, ANY_MODEL)
        local = (
            next((settings.local[name] for name in names if name in settings.local), None)
            if settings.local
            else None
        )
        if local and settings.prefer_local:
            with suppress(_NoTokens):
                return await self._with_start_tokens(job, workers, await _run_locally(job, local))
        with suppress(_NoTokens, PluginFailed):
            return await self._render(job, workers)
        try:
            tokens = await self._ask_tokenize_route(job, workers)
        except (_NoTokens, PluginFailed):
            if not local or settings.prefer_local:
                raise
            tokens = await _run_locally(job, local)
        return await self._with_start_tokens(job, workers, tokens)

    async def _render(self, job: _Job, workers: Sequence[FleetWorker]) -> Tokens:
        """Have an engine render the very request. That is exact, and gives the hashes of any images."""
        request, engine, now = job.request, workers[0].description.engine, self._clock()
        path = request.dialect(engine).call("render", request.body)
        if not path or not (workers := [w for w in workers if now >= w.no_render_until.get(path, now)]):
            raise _NoTokens("no_route")
        worker, status, answer = await self._post(job, workers, path, request.body_for)
        if status == 200:
            read = token_routes.read_rendered
            if tokens := await self._offloader.run(len(answer), read, engine, request.api, answer):
                worker.no_render_until[path] = now
                return tokens
        # An engine that has rendered before and now answers 404 has more likely lost the request's adapter.
        lost_adapter = status == 404 and request.adapter and path in worker.no_render_until
        if status in (200, *_NO_ROUTE) and not lost_adapter:
            worker.no_render_until[path] = now + _RENDER_RECHECK
        raise _NoTokens("failed")

    async def _ask_tokenize_route(self, job: _Job, workers: Sequence[FleetWorker]) -> Tokens:
        request, described = job.request, workers[0].description
        if not (rewrites := self._rewrites.get(key := (described.engine, described.model, request.api.name))):
            rewrites = self._rewrites[key] = Rewrites()
        applied = rewrites.applied
        call = await self._call_for(request, workers[0], "tokenize", applied)
        try:
            tokens = await self._tokens_from(job, workers, call)
        except _NoTokens as error:
            if not (error.refused and call.possible_rewrites):
                raise
            # The engine may refuse a chat without the change that it would make itself.
            applied = applied ^ frozenset(call.possible_rewrites)
            tokens = await self._tokens_from(
                job, workers, await self._call_for(request, workers[0], "tokenize", applied)
            )
            rewrites.applied = applied
        if not tokens.ids:
            raise _NoTokens("failed")
        if possible := call.possible_rewrites:
            length = len(tokens.ids)
            listeners = request.length_listeners.setdefault(described.engine, [])
            listeners.append(lambda reported: rewrites.note(possible, applied, reported == length))
        return tokens

    async def _with_start_tokens(self, job: _Job, workers: Sequence[FleetWorker], tokens: Tokens) -> Tokens:
        """Put before these tokens any that earlier responses have shown this engine to add."""
        request, described = job.request, workers[0].description
        if request.dialect(described.engine).call("start_tokens", request.body) is None:
            return tokens
        start = self._start_tokens.setdefault(
            (described.engine, described.model, request.api.name), StartTokens()
        )
        request.length_listeners.setdefault(described.engine, []).append(partial(start.note, len(tokens.ids)))
        if start.needs_candidates:
            try:
                call = await self._call_for(request, workers[0], "start_tokens", frozenset())
                start.candidates = list((await self._tokens_from(job, workers, call)).ids)
            except _NoTokens as error:  # an engine that has the route is asked again with the next request
                start.candidates = [] if error.reason == "no_route" else None
        return Tokens(start.complete(tokens.ids))

    async def _call_for(
        self, request: ClientRequest, worker: FleetWorker, method: str, rewrites: frozenset[str]
    ) -> token_routes.TokenizeCall:
        engine, model = worker.description.engine, worker.served_name(request.model or "")
        body = request.body if request.is_parsed else request.raw
        make = token_routes.tokenize_call
        if call := await self._offloader.run(
            len(request.raw), make, engine, request.api, body, model, method, rewrites
        ):
            return call
        raise _NoTokens("no_route")

    async def _tokens_from(
        self, job: _Job, workers: Sequence[FleetWorker], call: token_routes.TokenizeCall
    ) -> Tokens:
        # The call names the model as the first worker does, so only workers that agree can be asked.
        model, engine = job.request.model or "", workers[0].description.engine
        alike = [worker for worker in workers if worker.served_name(model) == workers[0].served_name(model)]
        _, status, answer = await self._post(job, alike, call.path, lambda _: [call.json])
        if status in (404, 405):
            raise _NoTokens("no_route")
        read = token_routes.read_tokenized
        if status == 200 and (
            tokens := await self._offloader.run(len(answer), read, engine, job.request.api, answer)
        ):
            return tokens
        raise _NoTokens("failed", refused=status in (400, 500))

    async def _post(
        self, job: _Job, workers: Sequence[FleetWorker], path: str, body_for: Callable[[FleetWorker], Payload]
    ) -> tuple[FleetWorker, int, bytearray]:
        """Post to one of the workers, and to another if it fails. Return the last worker's status and answer."""
        last, tries = None, 0
        for step in range(len(workers)):
            worker = workers[(job.turn + step) % len(workers)]
            headers = self._engines.client_headers(worker.url, job.headers)
            try:
                status, answer = await self._engines.post(worker.url, path, headers, body_for(worker), None)
                last = worker, status, answer
                if status < 500 and status != 429:
                    break
            except OutOfSockets:
                break
            except EngineFailure as failure:
                if failure.fault == "unreachable":
                    self._fleet.set_reachable(worker.url, False, self._clock())
                    continue
            if (tries := tries + 1) == _MOST_TRIES:
                break
        if not last:
            raise _NoTokens("failed")
        return last


async def _run_locally(job: _Job, tokenizer: LocalTokenizer) -> Tokens:
    request = job.request

    def run() -> list[int] | None:
        body = request.api.single_prompt(
            request.body if request.is_parsed else parse_json(request.raw, dict[str, Any])
        )
        return request.api.tokenize_locally(tokenizer, body or {})

    if len(request.raw) <= _LARGEST_FOR_LOCAL:
        job.local_run = job.local_run or asyncio.get_running_loop().run_in_executor(None, run)
        if ids := as_token_ids(await asyncio.shield(job.local_run)):
            return Tokens(ids)
    raise _NoTokens("failed")
