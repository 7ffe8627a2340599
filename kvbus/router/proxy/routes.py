"""The OpenAI routes: tokenize, choose a worker, relay, and check the prediction."""

import logging
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from aiohttp import web

from kvbus.plugin import Scope
from kvbus.router import wire
from kvbus.router.dispatch import Dispatcher, Job
from kvbus.router.fleet import Member
from kvbus.router.metrics import Metrics, Throttle
from kvbus.router.prompts import Tokens
from kvbus.router.proxy.completion import Completion, dialect_of
from kvbus.router.proxy.proof import Comparison, Tail
from kvbus.router.proxy.relay import Ending, Relay, forwarded
from kvbus.router.proxy.tokenizing import Tokenizing
from kvbus.router.watch import Watch
from kvbus.router.wire import Refusal, Route
from kvbus.selection import Choice
from kvbus.selection.terms import Matches

log = logging.getLogger("kvbus")

WORKER_HEADER, PREDICTION_HEADER = "X-Kvbus-Worker", "X-Kvbus-Predicted-Tokens"

_BYTES_A_TOKEN = 4  # to guess at the load of a prompt that was not tokenized
_LAST_RESORTS = 2  # tries after which workers known to be unhealthy get no more


class Proxy:
    def __init__(
        self,
        watch: Watch,
        dispatcher: Dispatcher,
        tokenizing: Tokenizing,
        relay: Relay,
        metrics: Metrics,
        secret: bytes,
        learn: Callable[[Scope, int | None], None],
    ) -> None:
        self._watch, self._fleet, self._dispatcher = watch, watch.fleet, dispatcher
        self._tokenizing, self._relay, self._metrics = tokenizing, relay, metrics
        self._secret, self._learn = secret, learn
        self._warnings = Throttle()
        self.routes = [
            Route("POST", "/v1/completions", self.complete, dict[str, Any], dict[str, Any]),
            Route("POST", "/v1/chat/completions", self.complete, dict[str, Any], dict[str, Any]),
            Route("GET", "/v1/models", self.models, gives=dict[str, Any]),
            Route("GET", "/v1/models/{name:.+}", self.model, gives=dict[str, Any]),
        ]

    async def models(self, request: web.Request) -> web.Response:
        """The fleet's models and adapters, in OpenAI's shape."""
        return wire.answer({"object": "list", "data": list(self._cards().values())})

    async def model(self, request: web.Request) -> web.Response:
        """One of them."""
        name = request.match_info["name"]
        if card := self._cards().get(name):
            return wire.answer(card)
        raise Refusal(404, f"there is no model or adapter {name!r:.200}; GET /v1/models lists them")

    def _cards(self) -> dict[str, dict[str, Any]]:
        self._watch.sync()
        parents = {**self._fleet.adapters, **dict.fromkeys(self._fleet.models)}
        return {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "kvbus", "parent": parent}
            for name, parent in sorted(parents.items(), key=lambda card: (card[1] or "", card[0]))
        }

    async def complete(self, request: web.Request) -> web.StreamResponse:
        """OpenAI's route, served by the best worker."""
        completion = Completion(await wire.read_bytes(request), self._fleet)
        tried: set[str | None] = set()  # URLs

        def workers() -> Sequence[Member]:
            left = [m for m in completion.workers() if not m.drained and m.description.url not in tried]
            healthy = [member for member in left if member.healthy]
            if not healthy and (not left or len(tried) >= _LAST_RESORTS):
                raise Refusal(503, "every worker for this model is drained or unreachable; see GET /workers")
            return healthy or left

        members = workers()
        if completion.salt or completion.adapter:
            self._learn(Scope(completion.adapter, completion.salt), completion.adapter_id)
        asking = forwarded(request.headers)
        asking.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        prompts = await self._tokenizing.prompts(completion, members, asking)
        job = self._job(completion, prompts, workers)
        while True:
            choice = await self._dispatcher.reserve(job)
            self._dispatcher.keep(job.id)
            failed = True
            try:
                member = self._fleet.members[choice.worker]
                prompt = prompts.get(member.description.engine)
                how, response, _ = await self._attempt(request, completion, member, choice, prompt)
                failed = response is None or response.status >= 400
            finally:
                self._dispatcher.release(job.id, failed)
            if response is not None:
                return response
            if how != "unreachable":
                status, what = (504, "gave no answer in time") if how == "stalled" else (502, "hung up")
                refusal = wire.refuse(
                    request.path, status, f"{member.name} {what}; it may have had the request"
                )
                refusal.headers[WORKER_HEADER] = _header_text(member.name)
                return refusal
            tried.add(member.description.url)

    def _job(
        self, completion: Completion, prompts: Mapping[str, Tokens], workers: Callable[[], Sequence[Member]]
    ) -> Job:
        members = self._fleet.members

        def matches() -> Matches:
            return {
                name: tiers
                for engine, prompt in prompts.items()
                for name, tiers in prompt.match(self._watch.index).items()
                if name in members and members[name].description.engine == engine
            }

        if not prompts:
            return Job(uuid4().hex, workers, dict, len(completion.raw) // _BYTES_A_TOKEN, ())
        prompt = max(prompts.values(), key=lambda each: each.length)
        scope = self._fleet.serving(completion.model)[0].description.model
        # Different images have the same placeholders, so their requests are no siblings.
        every = self._dispatcher.selector.settings.hash_tokens
        hashes = () if completion.has_media else prompt.hashes(every, scope, self._secret)
        return Job(uuid4().hex, workers, matches, prompt.length, hashes)

    async def _attempt(
        self,
        request: web.Request,
        completion: Completion,
        member: Member,
        choice: Choice,
        prompt: Tokens | None,
    ) -> Ending:
        url, headers, tail = member.description.url or "", forwarded(request.headers), Tail()
        headers.update(member.description.headers)
        added = {WORKER_HEADER: _header_text(member.name)}
        if prompt is not None:
            added[PREDICTION_HEADER] = str(choice.cached_tokens)
        body, outcome = completion.spelt_for(member), "abandoned"
        try:
            ending = await self._relay.send(
                request,
                url,
                headers,
                body,
                added,
                tail,
                lambda: self._dispatcher.prefill_complete(choice.request),
            )
            outcome = "error" if ending.response is not None and ending.response.status >= 500 else ending.how
        finally:
            self._metrics.count(self._metrics.proxied, member.name, outcome)
        if outcome == "answered":
            member.failures = 0
            if prompt is not None and not completion.has_media:
                self._compare(member, prompt.length, choice.cached_tokens, tail)
        elif outcome != "abandoned":
            if outcome == "unreachable":
                self._fleet.checked(url, False, monotonic())
            else:
                self._fleet.failed(member, monotonic())
            if self._warnings.due((member.name, outcome), monotonic()):
                log.warning("%s: a request failed (%s)%s", member.name, outcome, ending.advice)
        return ending

    def _compare(self, member: Member, length: int, predicted: int, tail: Tail) -> None:
        worker, metrics = member.description, self._metrics
        usage = tail.usage() or {}
        try:
            whole, cached = usage["prompt_tokens"], dialect_of(worker.engine).cached_tokens(usage)
        except (LookupError, AttributeError):
            return
        # Some engines leave the figure out when it is 0, and all do unless they are told to report it.
        member.reports_hits |= cached is not None
        cached = 0 if cached is None and member.reports_hits else cached
        if not all(type(figure) is int and 0 <= figure < 2**32 for figure in (whole, cached)):
            return
        comparison = Comparison(length, predicted, worker.block_size, whole, cached)
        metrics.count(metrics.compared, member.name, comparison.verdict)
        for counter, amount in (
            (metrics.prompt, whole),
            (metrics.predicted, predicted),
            (metrics.reported, cached),
        ):
            metrics.count(counter, member.name, amount=amount)
        if comparison.verdict != "agrees" and self._warnings.due(
            (member.name, comparison.verdict), monotonic()
        ):
            log.warning("%s (%s, %s): %s", member.name, member.state, worker.accuracy, comparison)


def _header_text(name: str) -> str:
    return quote(name, safe="/:[]@", errors="replace")
