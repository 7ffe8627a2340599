"""Gets a request's token ids within a deadline, once for each kind of engine that might serve it."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import aiohttp
import msgspec
from multidict import CIMultiDict

from kvbus.base.throttle import Throttle
from kvbus.plugin import Body
from kvbus.router.core.errors import PluginFailed
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.local_tokenizer import ANY_MODEL, LocalTokenizer
from kvbus.router.core.metrics import RouterMetrics
from kvbus.router.core.own_bridge import OwnBridge
from kvbus.router.core.parsing import as_token_ids
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.start_tokens import StartTokens

log = logging.getLogger("kvbus")

# Why a request has no tokens, as the metric's label. "batch" is a request that holds several prompts.
_Reason = Literal["no_route", "timeout", "failed", "batch", "unpredictable", "plugin_error"]

_MOST_TRIES = 2  # engines that are asked, not counting those that cannot be reached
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
    def __init__(self, reason: _Reason) -> None:
        self.reason = reason


@dataclass
class _Attempt:
    """The tokenizing of one request."""

    request: ClientRequest
    headers: Mapping[str, str]
    local_run: asyncio.Future[list[int] | None] | None = None  # one run serves every kind of engine


class PromptTokenizer:
    """Asks an engine's tokenize route, or a local tokenizer, or both in turn."""

    def __init__(
        self,
        settings: TokenizerSettings,
        session: aiohttp.ClientSession,
        bridge: OwnBridge,
        fleet: Fleet,
        metrics: RouterMetrics,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._session, self._bridge = settings, session, bridge
        self._fleet, self._metrics, self._clock = fleet, metrics, clock
        self._turns = itertools.count()  # spreads the work over an engine's workers
        self._warnings = Throttle()
        self._start_tokens: dict[tuple[str, str, str], StartTokens] = {}  # by engine, model and API

    async def prompts(
        self, request: ClientRequest, workers: Sequence[FleetWorker], headers: Mapping[str, str]
    ) -> dict[str, TokenPrompt]:
        """The prompt by engine name. An engine whose tokens cannot be known is left out."""
        by_engine: dict[str, list[FleetWorker]] = {}
        for worker in workers:
            by_engine.setdefault(worker.description.engine, []).append(worker)
        given, attempt = request.api.token_ids(request.body), _Attempt(request, headers)

        async def prompt(engine: str) -> TokenPrompt | None:
            dialect = request.dialect(engine)
            try:
                if not dialect.call("reads_cache", request.body):
                    raise _NoTokens("unpredictable")
                ids = given
                if isinstance(own := dialect.call("prompt_ids", request.body), list):
                    ids = as_token_ids(own)
                if ids is None:
                    ids = await self._tokenize(attempt, by_engine[engine])
            except _NoTokens as error:
                self._report(engine, error.reason)
                return None
            except PluginFailed:
                self._report(engine, "plugin_error")
                return None
            return TokenPrompt(ids, request.model, request.adapter, request.salt)

        try:
            # `gather` makes a task for each engine, which the usual fleet of one kind can do without.
            several = len(by_engine) > 1
            found = await asyncio.gather(*map(prompt, by_engine)) if several else [await prompt(*by_engine)]
        finally:
            # A run that nobody waits for would hold up the thread pool, and later runs would time out.
            if attempt.local_run:
                attempt.local_run.cancel()
        return {engine: each for engine, each in zip(by_engine, found, strict=True) if each is not None}

    async def _tokenize(self, attempt: _Attempt, workers: Sequence[FleetWorker]) -> list[int]:
        body = attempt.request.api.single_prompt(attempt.request.body)
        if body is None:
            raise _NoTokens("batch")
        settings, described = self._settings, workers[0].description
        names = (described.model, *described.aliases, ANY_MODEL)
        ask = partial(self._ask_engine, attempt, body, workers, "tokenize")
        ways: list[Callable[[], Awaitable[list[int]]]] = [ask]
        if local := next((settings.local[name] for name in names if name in settings.local), None):
            ways.insert(0 if settings.prefer_local else 1, partial(_run_locally, attempt, body, local))
        try:
            async with asyncio.timeout(settings.timeout):
                return await self._with_start_tokens(attempt, body, workers, await _first_to_work(ways))
        except TimeoutError:
            raise _NoTokens("timeout") from None

    async def _with_start_tokens(
        self, attempt: _Attempt, body: Body, workers: Sequence[FleetWorker], ids: list[int]
    ) -> list[int]:
        """Put before `ids` any tokens that earlier responses have shown this engine to add."""
        request, described = attempt.request, workers[0].description
        if request.dialect(described.engine).call("start_tokens", request.body) is None:
            return ids
        key = described.engine, described.model, request.api.name
        start = self._start_tokens.setdefault(key, StartTokens())
        request.length_listeners[described.engine] = partial(start.note, len(ids))
        if start.needs_candidates:
            try:
                start.candidates = await self._ask_engine(
                    attempt, body, workers, "start_tokens", may_be_empty=True
                )
            except _NoTokens as error:  # an engine that has the route is asked again with the next request
                start.candidates = [] if error.reason == "no_route" else None
        return start.complete(ids)

    async def _ask_engine(
        self,
        attempt: _Attempt,
        body: Body,
        workers: Sequence[FleetWorker],
        method: str,
        *,
        may_be_empty: bool = False,
    ) -> list[int]:
        """Post what this `method` of the dialect asks for, and return the tokens in the answer."""
        request, dialect = attempt.request, attempt.request.dialect(workers[0].description.engine)
        headers = CIMultiDict(attempt.headers)
        headers.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        turn, tries = next(self._turns), 0
        for step in range(len(workers) + 1):
            worker = workers[(turn + step) % len(workers)]
            url = worker.description.url or ""
            try:
                asked = request.api.for_dialect({**body, "model": worker.served_name(request.model)})
                if (route := dialect.call(method, asked)) is None:
                    raise _NoTokens("no_route")
                async with self._session.post(
                    url + route[0],
                    data=msgspec.json.encode(route[1]),
                    headers=headers,
                    allow_redirects=False,
                    **self._bridge.tls_options(url),
                ) as response:
                    answer = await response.read()
                if response.status in (404, 405):
                    raise _NoTokens("no_route")
                if response.status == 200:
                    tokens = dialect.call("tokens", msgspec.json.decode(answer))
                    if (ids := as_token_ids(tokens)) or (may_be_empty and tokens == []):
                        return ids or []
                if response.status < 500:
                    break
            except aiohttp.ClientConnectorError:
                self._fleet.set_reachable(url, False, self._clock())
                continue
            except aiohttp.ClientError:
                pass
            except (ValueError, RecursionError):
                break  # the engine's answer is not JSON
            if (tries := tries + 1) == _MOST_TRIES:
                break
        raise _NoTokens("failed")

    def _report(self, engine: str, reason: _Reason) -> None:
        self._metrics.untokenized.labels(engine, reason).inc()
        if reason in _REMEDIES and self._warnings.allows((engine, reason), self._clock()):
            log.warning(
                "a request could not be tokenized for %s, so it is routed by load only, without the cache: %s",
                engine,
                _REMEDIES[reason],
            )


async def _first_to_work(ways: Sequence[Callable[[], Awaitable[list[int]]]]) -> list[int]:
    for way in ways[:-1]:
        with suppress(_NoTokens, PluginFailed):
            return await way()
    return await ways[-1]()


async def _run_locally(attempt: _Attempt, body: Body, tokenizer: LocalTokenizer) -> list[int]:
    if not attempt.local_run:
        tokenize = attempt.request.api.tokenize_locally
        attempt.local_run = asyncio.get_running_loop().run_in_executor(None, tokenize, tokenizer, body)
    if (ids := await asyncio.shield(attempt.local_run)) is None:
        raise _NoTokens("failed")
    return ids
