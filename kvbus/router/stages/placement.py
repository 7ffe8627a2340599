"""Books the best worker or pair for an admitted request, and works out what to send there and what to expect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from multidict import CIMultiDict

from kvbus.analytics.causes.explainer import Explainer, Lookup, RoutedPrompt
from kvbus.base.terms import TierMatch
from kvbus.consumer.prompts import TokenPrompt
from kvbus.http.errors import Unavailable
from kvbus.plugin import Prompt
from kvbus.router.context import Leg, RequestContext
from kvbus.router.eligibility.workers import Eligibility
from kvbus.router.evidence.witness import Watch, Witness
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.record import Prediction, TracedPrompt
from kvbus.selection import Choice, NoWorker
from kvbus.selection.dispatcher import Booking, Dispatcher, decode_leg_of, prefill_leg_of
from kvbus.upstream.client import EngineClient
from kvbus.upstream.plugin_calls import PluginFailed
from kvbus.upstream.splitting import Splitting

_NO_MATCH = TierMatch(0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The methods that book for a lease set the request's `leg` and `prefill_leg`. If they fail, nothing is booked."""

    fleet: Fleet
    eligibility: Eligibility
    dispatcher: Dispatcher
    engines: EngineClient
    bridge: OwnBridge | None
    witness: Witness
    explainer: Explainer
    hash_for_trace: Callable[[TokenPrompt, str], TracedPrompt] | None

    def choose(self, request: RequestContext) -> None:
        assert request.job
        if request.only_worker:
            booking = Booking(self._book_on(request, request.only_worker, is_split=False))
        else:
            with _unavailable_if_no_worker():
                booking = self.dispatcher.book(request.job)
        self._make_legs(request, booking)

    def repeat(self, request: RequestContext) -> None:
        """Book the workers of the last try again, even if they are busy or drained."""
        assert request.leg
        prefill = request.prefill_leg
        choice = self._book_on(request, request.leg.worker, is_split=prefill is not None)
        try:
            prefill_choice = self._book_on(request, prefill.worker, is_split=True) if prefill else None
        except BaseException:
            self.dispatcher.release(choice.request, failed=True)
            raise
        self._make_legs(request, Booking(choice, prefill_choice))

    def move(self, request: RequestContext, worker: FleetWorker) -> None:
        """Book this worker in place of the last one. Any prefill leg stays as it is."""
        prefill = request.prefill_leg
        choice = self._book_on(request, worker, is_split=prefill is not None)
        self._make_legs(request, Booking(choice), kept_prefill=prefill)

    def reserve(self, request: RequestContext) -> Choice:
        assert request.job
        with _unavailable_if_no_worker():
            return self.dispatcher.book(request.job, expires=True).choice

    def select(self, request: RequestContext) -> Choice:
        with _unavailable_if_no_worker():
            return self.dispatcher.select(self.eligibility.job_for(request))

    def _book_on(self, request: RequestContext, worker: FleetWorker, *, is_split: bool) -> Choice:
        asked = self.eligibility.describe(request)
        if worker.role == "prefill":
            asked = prefill_leg_of(asked)
        elif is_split:
            asked = decode_leg_of(asked)
        with _unavailable_if_no_worker():
            return self.dispatcher.book_on(worker.name, asked)

    def _make_legs(self, request: RequestContext, booking: Booking, kept_prefill: Leg | None = None) -> None:
        try:
            prefill = self._leg(request, booking.prefill) if booking.prefill else kept_prefill
            leg = self._leg(request, booking.choice)
            # The hit of a split request is in its prefill worker's answer.
            may_ask = request.filters_response and not prefill
            for_usage = request.body.asking_for_usage(leg.worker) if may_ask else None
            payload = request.body.for_worker(leg.worker, for_usage)
            if for_usage and "Accept-Encoding" in leg.headers:  # a compressed stream could not be filtered
                leg.headers = CIMultiDict(leg.headers)
                del leg.headers["Accept-Encoding"]
            if leg.worker.role == "decode" and not prefill and request.body.api.by_cache:
                leg.why_alone = "cached" if booking.skips_hand_off else _why_no_pair(request, leg.worker)
        except BaseException:
            for choice in filter(None, (booking.choice, booking.prefill)):
                self.dispatcher.release(choice.request, failed=True)
            raise
        request.leg = leg
        request.prefill_leg = prefill
        request.payload = payload
        request.asks_for_usage = bool(for_usage)
        request.tries += 1
        if request.body.api.by_cache:
            request.fleet_model = leg.worker.model
        if not kept_prefill:
            request.lookup = self._look_up(request, prefill or leg)
        if self.hash_for_trace and (prompt := _whole_prompt(request, leg.worker)):
            request.traced_prompt = self.hash_for_trace(prompt, leg.worker.model)

    def _leg(self, request: RequestContext, choice: Choice) -> Leg:
        body = request.body
        worker = self.fleet.workers[choice.worker]
        dialect = body.dialect(worker.engine)
        tokens = request.tokens.get(worker.engine)
        if notices := dialect.notices(body.fields):
            self.witness.notice(worker.name, notices)
        if self.bridge:
            is_text = not body.facts.has_media
            told = Prompt(tokens.ids, body.adapter_on(worker), body.salt) if tokens and is_text else None
            self.bridge.routed(worker.name, told, notices)
        prediction = None
        with suppress(PluginFailed):
            if tokens and _whole_prompt(request, worker) and dialect.reports_hit(body.fields):
                watch = self._watch(request, worker, choice)
                prediction = Prediction(len(tokens.ids), choice.cached_tokens, tokens.guesses, watch)
        return Leg(
            booking_id=choice.request,
            worker=worker,
            headers=self._headers_for(request, worker),
            predicted_tokens=choice.cached_tokens if tokens else None,
            prediction=prediction,
        )

    def _look_up(self, request: RequestContext, leg: Leg) -> Lookup | None:
        body, worker = request.body, leg.worker
        if not (prompt := _whole_prompt(request, worker)):
            return None
        routed = RoutedPrompt(
            prompt=prompt._replace(adapter=body.adapter_on(worker)) if worker.adapters else prompt,
            length=prompt.length,
            worker=worker.name,
            description=worker.description,
            predicted=leg.predicted_tokens or 0,
            matches=request.job.request.matches if request.job else {},
            tenant_salt=body.tenant_salt,
            turns=body.turns,
        )
        return self.explainer.look_up(routed, request.lookup)

    def _watch(self, request: RequestContext, worker: FleetWorker, choice: Choice) -> Watch | None:
        prompt = request.prompt_for(worker.engine)
        # On a later try, the job's matches may be older than the choice.
        if not (prompt and request.job) or request.tries:
            return None
        match = request.job.request.matches.get(worker.name, _NO_MATCH)
        if not isinstance(match, TierMatch) or match.remote != choice.cached_tokens:
            return None
        prompt = prompt._replace(adapter=request.body.adapter_on(worker))
        return self.witness.watch(worker.name, prompt, request.tokens[worker.engine].origin, match)

    def _headers_for(self, request: RequestContext, worker: FleetWorker) -> CIMultiDict[str]:
        headers = self.engines.client_headers(worker.url, request.headers)
        for name in request.body.hint_headers_for(worker):
            headers.popall(name, None)
        headers.update(request.body.priority_headers_for(worker))
        trial = request.rank_trial
        headers.update(trial.headers if trial and trial.worker is worker else worker.headers)
        return headers


@contextmanager
def _unavailable_if_no_worker() -> Iterator[None]:
    try:
        yield
    except NoWorker as error:
        raise Unavailable(str(error)) from None


def _whole_prompt(request: RequestContext, worker: FleetWorker) -> TokenPrompt | None:
    """Without its images' hashes, the router's match stops at the first one and the engine's does not."""
    prompt = request.prompt_for(worker.engine)
    return prompt if prompt and (prompt.media or not request.body.facts.has_media) else None


def _why_no_pair(request: RequestContext, worker: FleetWorker) -> str:
    splitting = Splitting(request.body, is_watched=request.watches_hand_off)
    if splitting.may_be_read_late_on(worker):
        return "may_read_late"
    can_split = not request.only_worker and splitting.splits_on(worker)
    return "no_usable_pair" if can_split else "cannot_split"
