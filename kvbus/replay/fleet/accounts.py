"""Runs the router's own explainer on a simulated fleet, and adds up its accounts."""

from kvbus.analytics.causes.explainer import Explainer, RoutedPrompt
from kvbus.analytics.report import Report
from kvbus.analytics.tally import Tally
from kvbus.consumer.prompts import TokenPrompt
from kvbus.replay.fleet.events import MODEL, SimulatedIndex
from kvbus.replay.fleet.request import SimulatedRequest
from kvbus.replay.spec import Spec


class Accounts:
    def __init__(self, spec: Spec, index: SimulatedIndex) -> None:
        self._index = index
        self._block_size = spec.engine.block_size
        self._capacity = sum(map(sum, next(iter(spec.pools.values())))) * self._block_size
        self._explainer = Explainer(index.canonical, index.native, index.history, id_tokens=self._block_size)
        self._tally = Tally(start=0.0)

    def routed(self, request: SimulatedRequest, worker: str) -> None:
        """A request's hit is that of the first worker to schedule it, whatever retries follow."""
        if request.cached_tokens is not None:
            return
        index, entry = self._index, request.entry
        matches = index.last_match(request)
        ids = request.content[: entry.prompt // self._block_size]
        routed = RoutedPrompt(
            prompt=TokenPrompt(ids, MODEL, *index.scope(entry.scope)),
            length=entry.prompt,
            worker=worker,
            description=index.description,
            predicted=matches.get(worker, 0),
            matches=matches,
            earlier=entry.earlier,
        )
        request.lookup = self._explainer.look_up(routed, request.lookup)

    def ended(self, request: SimulatedRequest) -> None:
        if request.wait_reason and request.routed_ms is not None:
            self._tally.add_wait(
                (request.routed_ms - request.sent_ms) / 1000, request.wait_reason, tenant=request.entry.tenant
            )
        if request.lookup and request.cached_tokens is not None:
            account = request.lookup.account(request.cached_tokens)
            request.misses = account.misses
            at = self._index.clock.now / 1000
            self._tally.add(account, at=at, model="", worker=request.worker, tenant=request.entry.tenant)
        request.lookup = None

    def report(self) -> Report:
        """The fleet's size is that at the start."""
        report = self._tally.report(end=self._index.clock.now / 1000, capacities={"": self._capacity})
        report.source = "replay"
        return report
