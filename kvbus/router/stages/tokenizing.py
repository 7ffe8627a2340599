"""Gets a request's token ids within a deadline, once for each kind of engine that might serve it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from kvbus.base.throttle import Throttle
from kvbus.http.pacing import Pacer
from kvbus.router.context import RequestContext
from kvbus.router.eligibility.workers import Eligibility
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.tokenizer.asking import Reason
from kvbus.upstream.tokenizer.tokenizer import Tokenizer
from kvbus.upstream.turns import keyed

log = logging.getLogger("kvbus")

_REMEDIES: dict[Reason, str] = {
    "no_route": "the engine has no route for it; give a --tokenizer that can render it",
    "timeout": "it took too long; raise --tokenize-timeout",
    "failed": "the tokenizer refused it, or could not be reached",
}


@dataclass(frozen=True, kw_only=True)
class Tokenizing:
    tokenizer: Tokenizer
    timeout: float  # seconds, after which a request is routed without its tokens
    secret: bytes = field(repr=False)  # of the canonical hash
    eligibility: Eligibility
    pacer: Pacer
    clock: Callable[[], float]
    warnings: Throttle = field(default_factory=Throttle)

    async def tokenize(self, request: RequestContext) -> None:
        if request.goes_by_cache:
            workers = self.eligibility.sample(request)
            request.turns = keyed(request.body.turns.digests, self.secret, request.body.salt)
            await self._get_tokens(request, workers)
            await self.pacer.wait()  # an engine's answers come in bursts too
            self._describe_prefixes(request, workers)
        request.body.forget_parsed_prompt()

    async def _get_tokens(self, request: RequestContext, workers: Sequence[FleetWorker]) -> None:
        started = perf_counter()
        found = await self.tokenizer.tokens_by_engine(
            request.body, workers, request.headers, self.timeout, request.turns
        )
        request.tokenize_seconds = perf_counter() - started
        request.fleet_model = workers[0].model
        for engine, tokens in found.items():
            if isinstance(tokens, str):
                request.untokenized += ((engine, tokens),)
                self._warn(engine, tokens)
                request.most_tokens = self.tokenizer.conversations.most_tokens(
                    request.body, workers[0], request.turns
                )
            else:
                request.tokens[engine] = tokens

    def _describe_prefixes(self, request: RequestContext, workers: Sequence[FleetWorker]) -> None:
        """Give the selector the means to see that requests share a prefix, where the index cannot show that yet."""
        has_media = request.body.facts.has_media
        engine = max(request.tokens, key=lambda name: len(request.tokens[name].ids), default="")
        longest = request.prompt_for(engine)
        # Skip the prefix hashes unless the media are known: different images have the same placeholder tokens.
        if longest and (longest.media or not has_media):
            request.hashes = self.eligibility.prefix_hashes(longest)
            doubted_until = self.eligibility.fleet.tokens_doubted_until.get(workers[0].model, 0.0)
            request.is_seen_by_index = not (
                request.untokenized
                or any(tokens.origin == "imitated" for tokens in request.tokens.values())
                or doubted_until > self.clock()
            )

    def _warn(self, engine: str, reason: Reason) -> None:
        if reason in _REMEDIES and self.warnings.allows((engine, reason), self.clock()):
            log.warning(
                "a request could not be tokenized for %s, so it is routed by load and by its earlier turns: %s",
                engine,
                _REMEDIES[reason],
            )
