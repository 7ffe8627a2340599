"""Gets a request's token ids, once for each kind of engine, within a deadline."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

import aiohttp
import msgspec

from kvbus.plugin import Body
from kvbus.router.fleet import Member
from kvbus.router.metrics import Metrics, Throttle
from kvbus.router.prompts import Tokens
from kvbus.router.proxy.completion import Completion, dialect_of, engine_model, token_ids
from kvbus.router.proxy.local_tokenizer import ANY_MODEL, LocalTokenizer
from kvbus.router.watch import Watch

log = logging.getLogger("kvbus")

_TRIES = 2
_REMEDIES = {
    "no_route": "the engine has no route for it; give a --tokenizer that can render it",
    "timeout": "it took too long; raise --tokenize-timeout",
    "failed": "the tokenizer refused it, or could not be reached",
}


class _NoTokens(Exception):
    """Its argument is the reason, as in the metric."""


class Tokenizing:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        watch: Watch,
        metrics: Metrics,
        local: Mapping[str, LocalTokenizer],
        prefer_local: bool,
        timeout: float,
    ) -> None:
        self._session, self._watch, self._metrics = session, watch, metrics
        self._local, self._prefer_local, self._timeout = local, prefer_local, timeout
        self._turns = itertools.count()
        self._warnings = Throttle()

    async def prompts(
        self, completion: Completion, members: Sequence[Member], headers: Mapping[str, str]
    ) -> dict[str, Tokens]:
        """By engine. Those whose prompt cannot be known are left out."""
        kinds: dict[str, list[Member]] = {}
        for member in members:
            kinds.setdefault(member.description.engine, []).append(member)
        given = completion.ids
        locally: list[asyncio.Future[list[int] | None]] = []  # one run serves every kind

        async def prompt(engine: str) -> Tokens | None:
            dialect = dialect_of(engine)
            try:
                if not dialect.reads_cache(completion.body):
                    raise _NoTokens("unpredictable")
                ids = (
                    given
                    if given is not None
                    else await self._ids(completion, kinds[engine], headers, locally)
                )
            except _NoTokens as error:
                self._count(engine, error.args[0])
                return None
            return Tokens(ids, completion.model, completion.adapter, completion.salt)

        try:
            found = await asyncio.gather(*map(prompt, kinds)) if len(kinds) > 1 else [await prompt(*kinds)]
        finally:
            for run in locally:
                run.cancel()  # or runs that nobody waits for would keep later ones past their deadline
        return {engine: tokens for engine, tokens in zip(kinds, found, strict=True) if tokens is not None}

    async def _ids(
        self,
        completion: Completion,
        members: Sequence[Member],
        headers: Mapping[str, str],
        locally: list[asyncio.Future[list[int] | None]],
    ) -> list[int]:
        body = completion.tokenizable
        if body is None:
            raise _NoTokens("batch")
        worker = members[0].description
        names = (worker.model, *worker.aliases, ANY_MODEL)
        local = next((self._local[name] for name in names if name in self._local), None)

        async def from_local(tokenizer: LocalTokenizer) -> list[int]:
            if not locally:
                locally.append(asyncio.get_running_loop().run_in_executor(None, tokenizer.encode, body))
            if (ids := await asyncio.shield(locally[0])) is None:
                raise _NoTokens("failed")
            return ids

        ways: list[Callable[[], Awaitable[list[int]]]] = [
            partial(self._from_engine, body, completion.model, members, headers)
        ]
        if local:
            ways.insert(0 if self._prefer_local else 1, partial(from_local, local))
        try:
            async with asyncio.timeout(self._timeout):
                for way in ways[:-1]:
                    with suppress(_NoTokens):
                        return await way()
                return await ways[-1]()
        except TimeoutError:
            raise _NoTokens("timeout") from None

    async def _from_engine(
        self, body: Body, model: str, members: Sequence[Member], headers: Mapping[str, str]
    ) -> list[int]:
        dialect, turn = dialect_of(members[0].description.engine), next(self._turns)
        tries = 0
        for step in range(len(members) + 1):
            member = members[(turn + step) % len(members)]
            url = member.description.url or ""
            try:
                route = dialect.tokenize({**body, "model": engine_model(member, model)})
                if route is None:
                    raise _NoTokens("no_route")
                async with self._session.post(
                    url + route[0],
                    data=msgspec.json.encode(route[1]),
                    headers=headers,
                    allow_redirects=False,
                    **self._watch.tls(url),
                ) as response:
                    answer = await response.read()
                if response.status in (404, 405):
                    raise _NoTokens("no_route")
                if response.status == 200 and (ids := token_ids(dialect.tokens(msgspec.json.decode(answer)))):
                    return ids
                if response.status < 500:
                    break
            except aiohttp.ClientConnectorError:
                self._watch.fleet.checked(url, False, monotonic())
                continue
            except aiohttp.ClientError:
                pass
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
                break  # the client's JSON, or the engine's, has another shape
            if (tries := tries + 1) == _TRIES:
                break
        raise _NoTokens("failed")

    def _count(self, engine: str, reason: str) -> None:
        self._metrics.untokenized.labels(engine, reason).inc()
        if reason in _REMEDIES and self._warnings.due((engine, reason), monotonic()):
            log.warning(
                "a request was not tokenized for %s, so it goes by load: %s", engine, _REMEDIES[reason]
            )
