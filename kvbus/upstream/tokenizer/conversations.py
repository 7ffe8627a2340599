"""Gets a long conversation's tokens by building on those of its last request, and keeps them for the next."""

import asyncio
import copy
from array import array
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from typing import TypeAlias

from kvbus.http.errors import RequestError
from kvbus.upstream.offload import Offloader
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer import joining
from kvbus.upstream.tokenizer.asking import NoTokens
from kvbus.upstream.tokenizer.long_prompts import SHORTEST_KEPT, Found, KeptPrompt, LongPrompts, Trust
from kvbus.upstream.tokenizer.routes import Tokens
from kvbus.upstream.worker import EngineWorker

TokenizeWhole: TypeAlias = Callable[[RequestBody], Awaitable[Tokens]]

_SMALLEST_LEFT_RUNNING = 32 << 10  # bytes; a task of its own would only delay a smaller body
_MOST_LEFT_RUNNING = 4
_LONGEST_LEFT_RUNNING = 30.0  # seconds


class LongConversations:
    """Each `turns` are a body's digests, as `keyed` gives them. A `worker` stands for its kind of engine."""

    def __init__(self, offloader: Offloader, kept_bytes: int) -> None:
        self._offloader = offloader
        self._prompts = LongPrompts(kept_bytes)
        self._left_running: set[asyncio.Task[Tokens]] = set()

    def close(self) -> None:
        for task in self._left_running:
            task.cancel()

    def may_be_long(self, body: RequestBody, turns: Sequence[int]) -> bool:
        return bool(turns) and len(body.raw) >= SHORTEST_KEPT and body.turns.is_whole

    def most_tokens(self, body: RequestBody, worker: EngineWorker, turns: Sequence[int]) -> int:
        """A bound on the length of a prompt whose tokens are not known. Text has at most one for each byte."""
        if not (earlier := self._prompts.find(_all_but_the_turns(body, worker), turns)):
            return len(body.raw)
        return len(earlier.prompt.ids) + max(len(body.raw) - earlier.prompt.body_bytes, 0)

    async def tokens(
        self, body: RequestBody, worker: EngineWorker, turns: Sequence[int], tokenize_whole: TokenizeWhole
    ) -> Tokens:
        """If the caller stops waiting, the work goes on, or a prompt that is slow to tokenize would never be kept."""
        if len(body.raw) < _SMALLEST_LEFT_RUNNING:
            return await self._tokenize_and_keep(body, worker, turns, tokenize_whole)
        # The request frees its own body once it has been sent.
        task = asyncio.create_task(self._tokenize_and_keep(copy.copy(body), worker, turns, tokenize_whole))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._leave_running(task)
            raise

    def _leave_running(self, task: asyncio.Task[Tokens]) -> None:
        seconds = _LONGEST_LEFT_RUNNING if len(self._left_running) < _MOST_LEFT_RUNNING else 0
        deadline = asyncio.get_running_loop().call_later(seconds, task.cancel)

        def on_end(_: object) -> None:
            deadline.cancel()
            self._left_running.discard(task)
            if not task.cancelled():
                task.exception()  # nobody waits to hear of it

        self._left_running.add(task)
        task.add_done_callback(on_end)

    async def _tokenize_and_keep(
        self, body: RequestBody, worker: EngineWorker, turns: Sequence[int], tokenize_whole: TokenizeWhole
    ) -> Tokens:
        key = _all_but_the_turns(body, worker)
        earlier = self._prompts.find(key, turns)
        joined = None
        if earlier and earlier.prompt.trust.allows_join:
            with suppress(NoTokens, RequestError):  # an engine may refuse an excerpt, and take the whole
                joined = await self._joined(body, earlier, tokenize_whole)
        tokens = joined or await tokenize_whole(body)
        if (length := len(tokens.ids)) < SHORTEST_KEPT:
            return tokens
        trust = (
            earlier.prompt.trust.for_next_turn(length, is_joined=bool(joined))
            if earlier
            else Trust(length=length)
        )
        kept = KeptPrompt(
            ids=array("I", tokens.ids),
            media=tokens.media,
            rest_of_text=body.turns.rest_of_text,
            body_bytes=len(body.raw),
            trust=trust,
        )
        self._prompts.keep(key, turns[-1], kept)
        return tokens._replace(guesses=(*tokens.guesses, trust))

    async def _joined(
        self, body: RequestBody, earlier: Found, tokenize_whole: TokenizeWhole
    ) -> Tokens | None:
        prompt = earlier.prompt
        kept = Tokens(prompt.ids, prompt.media, origin="imitated")
        if earlier.turns == len(body.turns.digests) and prompt.rest_of_text == body.turns.rest_of_text:
            return kept
        whole = body.fields if body.is_parsed else body.raw
        excerpts = await self._offloader.run(
            len(body.raw), joining.excerpts, whole, earlier.turns, prompt.rest_of_text
        )
        if len(excerpts.old) + len(excerpts.new) > len(body.raw):
            return None

        async def tokens_of(raw: bytes) -> Tokens:
            return await tokenize_whole(await body.excerpt(raw, self._offloader))

        old, new = await asyncio.gather(*map(tokens_of, excerpts), return_exceptions=True)
        if isinstance(old, BaseException):
            raise old
        if isinstance(new, BaseException):
            raise new
        return joining.join(kept, old.ids, new, is_text=body.api.name == "completions")


def _all_but_the_turns(body: RequestBody, worker: EngineWorker) -> Hashable:
    """The rest of what a prompt's tokens depend on."""
    stamps = b"" if body.dialect(worker.engine).dropped_system_blocks else body.turns.stamps
    return worker.kind, body.api.name, body.turns.options, stamps
