"""Gets a request's tokens from an engine's render route, or else its tokenize route, or a local tokenizer.

Of a long conversation, only the new turns are sent there.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from kvbus.http.client.watchdog import Deadline
from kvbus.http.errors import RequestError
from kvbus.upstream.client import EngineClient
from kvbus.upstream.offload import Offloader
from kvbus.upstream.parsing import as_token_ids, parse_json
from kvbus.upstream.plugin_calls import PluginFailed
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer import long_prompts, routes
from kvbus.upstream.tokenizer.asking import Asker, NoTokens, Question, Reason
from kvbus.upstream.tokenizer.conversations import LongConversations
from kvbus.upstream.tokenizer.local import ANY_MODEL, LocalTokenizer
from kvbus.upstream.tokenizer.rendering import Renderer
from kvbus.upstream.tokenizer.rewrites import Rewrites, RewritesGuess, alternatives
from kvbus.upstream.tokenizer.routes import Origin, TokenizeCall, Tokens
from kvbus.upstream.tokenizer.start_tokens import StartTokens, StartTokensGuess
from kvbus.upstream.worker import EngineWorker

_ORIGINS_BY_API: dict[str, Origin] = {"completions": "engine", "chat": "tokenized_chat"}  # by tokenize route
_LARGEST_FOR_LOCAL = 4 << 20  # bytes; a local tokenizer needs the body parsed in this process


@dataclass(slots=True)
class _Job:
    """The tokenizing of one request."""

    body: RequestBody
    headers: Mapping[str, str]
    timeout: float = math.inf
    turns: Sequence[int] = ()  # the body's digests, as `keyed` gives them
    local_run: asyncio.Future[list[int] | None] | None = None  # one run serves every kind of engine

    def key(self, worker: EngineWorker) -> tuple[str, str, str]:
        """What is learned about tokenizing holds for one kind of engine, one model and one API."""
        return worker.engine, worker.model, self.body.api.name


class Tokenizer:
    """Remembers what it has learned about the engines, so share one among requests.

    Args:
        client: Reaches the engines.
        offloader: Reads large bodies. By default they are read in this process.
        local: Tokenizers by model, or under ANY_MODEL, for when an engine cannot tokenize.
        prefer_local: Whether to try those before asking an engine.
        kept_bytes: The room for the tokens of long conversations.
    """

    def __init__(
        self,
        client: EngineClient,
        offloader: Offloader | None = None,
        local: Mapping[str, LocalTokenizer] | None = None,
        *,
        prefer_local: bool = False,
        kept_bytes: int = long_prompts.DEFAULT_BYTES,
    ) -> None:
        self._asker = Asker(client)
        self._offloader = offloader or Offloader(large=math.inf)
        self._local = local or {}
        self._prefer_local = prefer_local
        self._renderer = Renderer(self._asker, self._offloader)
        self.conversations = LongConversations(self._offloader, kept_bytes)
        self._start_tokens: dict[tuple[str, str, str], StartTokens] = defaultdict(StartTokens)
        self._rewrites: dict[tuple[str, str, str], Rewrites] = defaultdict(Rewrites)

    def close(self) -> None:
        self._asker.close()
        self.conversations.close()

    async def tokens_by_engine(
        self,
        body: RequestBody,
        workers: Sequence[EngineWorker],
        headers: Mapping[str, str],
        timeout: float,
        turns: Sequence[int] = (),
    ) -> dict[str, Tokens | Reason]:
        """The tokens that decide the request's cache hit on each kind of engine, or why they are not known.

        `turns` are the body's digests under its salt. Without them, a long conversation is tokenized whole.
        """
        by_engine: dict[str, list[EngineWorker]] = {}
        for worker in workers:
            by_engine.setdefault(worker.engine, []).append(worker)
        job = _Job(body, headers, timeout, turns)
        try:
            # `gather` makes a task for each engine, which the usual fleet of one kind can do without.
            runs = [self._tokens_or_reason(job, each) for each in by_engine.values()]
            found = await asyncio.gather(*runs) if len(runs) > 1 else [await runs[0]]
        finally:
            # A run that nobody waits for would hold up the thread pool, and later runs would time out.
            if job.local_run:
                job.local_run.cancel()
        return dict(zip(by_engine, found, strict=True))

    async def possible_tokens(self, body: RequestBody, worker: EngineWorker) -> list[Tokens]:
        """The request's tokens, and then the same with any that the engine may put before them.

        This is for a caller that sees no responses, and so cannot learn which is right. It raises NoTokens, or a
        RequestError.
        """
        job = _Job(body, {})
        tokens = await self._tokens(job, [worker])
        start: list[int] = []
        if any(isinstance(guess, StartTokensGuess) for guess in tokens.guesses):
            try:
                start = await self._ask_for_start_tokens(job, [worker])
            except NoTokens as error:
                if not error.is_refusal:
                    raise
        return [tokens, Tokens([*start, *tokens.ids])] if start else [tokens]

    async def _tokens_or_reason(self, job: _Job, workers: Sequence[EngineWorker]) -> Tokens | Reason:
        try:
            if not job.body.reads_cache_on(workers[0]):
                return "unpredictable"
            with Deadline(job.timeout):
                return await self._tokens(job, workers)
        except NoTokens as error:
            return error.reason
        except TimeoutError:
            return "timeout"
        except PluginFailed:
            return "plugin_error"
        except RequestError:
            return "failed"

    async def _tokens(self, job: _Job, workers: Sequence[EngineWorker]) -> Tokens:
        """The workers are of one kind of engine."""
        if (given := await self._given_ids(job.body, workers[0].engine)) is not None:
            return Tokens(given, origin="engine")
        if not job.body.facts.is_single:
            raise NoTokens("batch")
        if not self.conversations.may_be_long(job.body, job.turns):
            return await self._whole_prompt(job, workers)

        async def tokenize_whole(body: RequestBody) -> Tokens:
            return await self._whole_prompt(_Job(body, job.headers, job.timeout), workers)

        return await self.conversations.tokens(job.body, workers[0], job.turns, tokenize_whole)

    async def _whole_prompt(self, job: _Job, workers: Sequence[EngineWorker]) -> Tokens:
        """Try each source of tokens in turn."""
        local = self._local_for(workers[0]) if self._local else None
        if local and self._prefer_local:
            with suppress(NoTokens):
                return await self._with_start_tokens(job, workers, await _run_locally(job, local))
        with suppress(NoTokens, PluginFailed):
            if rendered := await self._renderer.render(job.body, workers, job.headers, job.timeout / 2):
                return rendered._replace(origin="engine")
        try:
            tokens = await self._ask_tokenize_route(job, workers)
        except (NoTokens, PluginFailed):
            if not local or self._prefer_local:
                raise
            return await self._with_start_tokens(job, workers, await _run_locally(job, local))
        tokens = await self._with_start_tokens(job, workers, tokens)
        return tokens._replace(origin=_ORIGINS_BY_API.get(job.body.api.name, "imitated"))

    def _local_for(self, worker: EngineWorker) -> LocalTokenizer | None:
        names = (worker.model, *worker.aliases, ANY_MODEL)
        return next((self._local[name] for name in names if name in self._local), None)

    async def _given_ids(self, body: RequestBody, engine: str) -> Sequence[int] | None:
        in_own_field = body.dialect(engine).prompt_ids(body.fields)
        if isinstance(in_own_field, list):
            return as_token_ids(in_own_field)
        if isinstance(in_own_field, msgspec.Raw):
            return await self._offloader.run(len(in_own_field), routes.read_token_ids, bytes(in_own_field))
        return body.facts.token_ids

    async def _ask_tokenize_route(self, job: _Job, workers: Sequence[EngineWorker]) -> Tokens:
        rewrites = self._rewrites[job.key(workers[0])]
        applied = first_guess = rewrites.applied
        call = await self._prepare(routes.tokenize_call, job.body, workers[0], applied)
        others = alternatives(applied, call.possible_rewrites)
        while True:
            try:
                tokens = await self._tokens_from(job, workers, call)
                break
            except NoTokens as error:
                # The engine may refuse a chat without the change that it would make itself.
                if not error.is_refusal or (other := next(others, None)) is None:
                    raise
            applied = other
            call = await self._prepare(routes.tokenize_call, job.body, workers[0], applied)
        if applied != first_guess:
            rewrites.applied = applied
        if not tokens.ids:
            raise NoTokens("failed", status=200)
        if not call.possible_rewrites:
            return tokens
        guess = RewritesGuess(rewrites, call.possible_rewrites, applied, len(tokens.ids))
        return Tokens(tokens.ids, guesses=(guess,))

    async def _with_start_tokens(self, job: _Job, workers: Sequence[EngineWorker], tokens: Tokens) -> Tokens:
        """Put before these tokens any that earlier responses have shown this engine to add."""
        if job.body.dialect(workers[0].engine).start_tokens(job.body.fields) is None:
            return tokens
        start = self._start_tokens[job.key(workers[0])]
        if start.needs_candidates:
            with suppress(NoTokens):  # the engine is asked again with the next request
                start.candidates = await self._ask_for_start_tokens(job, workers)
        guess = StartTokensGuess(start, len(tokens.ids))
        return Tokens(start.complete(tokens.ids), guesses=(*tokens.guesses, guess))

    async def _ask_for_start_tokens(self, job: _Job, workers: Sequence[EngineWorker]) -> list[int]:
        try:
            call = await self._prepare(routes.start_tokens_call, job.body, workers[0])
            return list((await self._tokens_from(job, workers, call)).ids)
        except NoTokens as error:
            if error.reason == "no_route":
                return []
            raise

    async def _prepare(
        self,
        make_call: Callable[..., TokenizeCall | None],
        body: RequestBody,
        worker: EngineWorker,
        *more: object,
    ) -> TokenizeCall:
        whole = body.fields if body.is_parsed else body.raw
        model = worker.served_name(body.model)
        if call := await self._offloader.run(
            len(body.raw), make_call, worker.engine, body.api, whole, model, worker.release, *more
        ):
            return call
        raise NoTokens("no_route")

    async def _tokens_from(self, job: _Job, workers: Sequence[EngineWorker], call: TokenizeCall) -> Tokens:
        # The call names the model as the first worker does, so only workers that agree can be asked.
        name = workers[0].served_name(job.body.model)
        alike = [worker for worker in workers if worker.served_name(job.body.model) == name]
        worker, status, answer = await self._asker.ask(
            alike, Question(call.path, job.headers, lambda _: [call.json])
        )
        if status == 200:
            tokens = await self._offloader.run(
                len(answer), routes.read_tokenized, worker.engine, job.body.api, answer
            )
            if tokens:
                return tokens
        raise NoTokens("no_route" if status in (404, 405) else "failed", status=status)


async def _run_locally(job: _Job, tokenizer: LocalTokenizer) -> Tokens:
    body = job.body

    def run() -> list[int] | None:
        fields = body.fields if body.is_parsed else parse_json(body.raw, dict[str, Any])
        return tokenizer.encode(body.api, fields)

    if len(body.raw) <= _LARGEST_FOR_LOCAL:
        job.local_run = job.local_run or asyncio.get_running_loop().run_in_executor(None, run)
        if ids := as_token_ids(await asyncio.shield(job.local_run)):
            return Tokens(ids)
    raise NoTokens("failed")
