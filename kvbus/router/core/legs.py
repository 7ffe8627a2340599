"""Turns a request and the workers that were booked for it into a lease: what to send, and what to expect."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from multidict import CIMultiDict

from kvbus.base.terms import TierMatch
from kvbus.plugin import Prompt
from kvbus.router.core.booking import Booking, Figures
from kvbus.router.core.errors import PluginFailed, Unavailable
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.lease import Lease, Placer, Watching
from kvbus.router.core.prefill_leg import PrefillLeg
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.rank_headers import RankTrial
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.routing import Routing
from kvbus.selection import Choice
from kvbus.selection.terms import Matches


class Legs:
    """Makes the legs of each try at one request.

    Attributes:
        prompts: The request's tokens by engine name, once they are known.
    """

    def __init__(
        self, routing: Routing, request: ClientRequest, headers: Mapping[str, str], started: float
    ) -> None:
        self._routing, self._request, self._headers, self._started = routing, request, headers, started
        self.figures, self.ranks = Figures(request.model, request.adapter), RankTrial(request)
        self.prompts: Mapping[str, TokenPrompt] = {}

    def matches(self) -> Matches:
        # Engines may tokenize one request differently, so each worker is matched on its engine's tokens.
        index, fleet, request = self._routing.index, self._routing.fleet, self._request
        known = fleet.workers
        matches: dict[str, TierMatch] = {}
        for engine, prompt in self.prompts.items():
            found = prompt.match(index)
            for worker in fleet.models.get(prompt.model, ()) if fleet.adapters and not prompt.adapter else ():
                if adapter := request.adapter_on(worker):
                    found.pop(worker.name, None)
                    if own := prompt._replace(adapter=adapter).match(index).get(worker.name):
                        found[worker.name] = own
            matches |= {
                n: tiers for n, tiers in found.items() if n in known and known[n].description.engine == engine
            }
        return matches

    def prefill(self, choice: Choice) -> PrefillLeg:
        booking = self._booking(choice)
        if not (hand_off := self._request.hand_off_of(booking.worker)):
            raise Unavailable(f"{choice.worker} has just changed its role; try again")
        return PrefillLeg(booking, self._headers_for(booking.worker), self.figures, self._request, hand_off)

    def lease(self, choice: Choice, placer: Placer, prefill: PrefillLeg | None = None) -> Lease:
        routing, request, figures = self._routing, self._request, self.figures
        booking = self._booking(choice)
        worker, prompt = booking.worker, self.prompts.get(booking.worker.description.engine)
        body = request.body_for(worker)
        figures.worker, figures.tries = worker.name, figures.tries + 1
        figures.prefill_worker, figures.reported_tokens = prefill.worker if prefill else None, None
        figures.predicted_tokens = (prefill.booking if prefill else booking).predicted if prompt else None
        note_id = routing.stored.note if request.api.stores(request.body) else None
        trace, write_trace = routing.trace, None
        if trace and prompt and self._is_whole(prompt):
            write_trace = partial(trace.write, trace.begin(prompt, worker.description.model))
        watching = Watching(self._started, request.is_streamed, note_id, write_trace)
        headers = self._headers_for(worker)
        return Lease(booking, headers, body, figures, watching=watching, placer=placer, prefill=prefill)

    def _booking(self, choice: Choice) -> Booking:
        routing, request = self._routing, self._request
        if not (worker := routing.fleet.workers.get(choice.worker)):
            raise Unavailable(f"{choice.worker} has just left the fleet; try again")
        engine = worker.description.engine
        dialect, prompt = request.dialect(engine), self.prompts.get(engine)
        is_text = not request.facts.has_media
        told = Prompt(prompt.ids, request.adapter_on(worker), prompt.salt) if prompt and is_text else None
        routing.bridge.routed(worker.name, told, dialect.call("notices", request.body))
        length = None
        with suppress(PluginFailed):
            if prompt and self._is_whole(prompt) and dialect.call("reports_hit", request.body):
                length = prompt.length
        return Booking(
            *(choice.request, worker, request.api, routing.dispatcher, routing.outcomes),
            *(choice.cached_tokens, length, request.length_listeners.get(engine, ())),
        )

    def _is_whole(self, prompt: TokenPrompt) -> bool:
        """Without its images' hashes, the router's match stops at the first one and the engine's does not."""
        return not self._request.facts.has_media or bool(prompt.media)

    def _headers_for(self, worker: FleetWorker) -> CIMultiDict[str]:
        headers = self._routing.engines.client_headers(worker.url, self._headers)
        if hand_off := self._request.hand_off_of(worker):
            for name in hand_off.unguarded.headers:
                headers.popall(name, None)
        headers.update(self.ranks.headers_for(worker))
        return headers
