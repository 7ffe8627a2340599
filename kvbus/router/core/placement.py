"""Places one request: gives it a lease on the best worker or pair, and on others while a retry is safe."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from kvbus.router.core.dispatch import RoutingJob
from kvbus.router.core.errors import RouterError, Unavailable
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.lease import Lease
from kvbus.router.core.legs import Legs
from kvbus.router.core.outcomes import Outcome
from kvbus.router.core.prefill_leg import PrefillLeg
from kvbus.router.core.prompts import TokenPrompt
from kvbus.router.core.request import ClientRequest
from kvbus.router.core.retries import workers_to_try
from kvbus.router.core.roles import Roles, kind_of, sort_by_role
from kvbus.router.core.routing import Routing
from kvbus.selection import Choice, Request, Role

Allowed: TypeAlias = Callable[[FleetWorker], bool]
"""Says whether a request may be sent to a worker. It does not limit the choice of a prefill worker."""

_Workers: TypeAlias = Callable[[], Sequence[FleetWorker]]

_BYTES_PER_TOKEN = 4  # to estimate the load of a prompt that was not tokenized
_MOST_ESTIMATED = 32_768  # tokens; most of a larger body is images or audio
_MOST_LATE = 2  # hand-offs that come too late, after which the request is not split again
_request_numbers = itertools.count()


class Placement:
    """One request on its way to a worker. It is dropped, with the prompt, once an engine accepts the request."""

    def __init__(
        self,
        routing: Routing,
        request: ClientRequest,
        headers: Mapping[str, str],
        started: float,
        only: FleetWorker | None = None,
        allowed: Allowed | None = None,
        sees_response: bool = True,
    ) -> None:
        """A request that `only` one worker can serve is never moved to another."""
        if only and allowed and not allowed(only):
            raise Unavailable(f"only {only.name} can serve this request, and it is not among those allowed")
        self._routing, self._request, self._headers = routing, request, headers
        self._only, self._allowed, self._sees_response = only, allowed, sees_response
        self._id = f"#{next(_request_numbers)}"  # no reservation over HTTP can have this id
        self._legs = Legs(routing, request, headers, started)
        self.figures = self._legs.figures
        self._hashes: Sequence[int] = ()
        self._turns: Sequence[bytes] = ()
        self._tried: set[str] = set()  # engines' URLs
        self._was_refused, self._late_hand_offs = False, 0

    def workers(self) -> Sequence[FleetWorker]:
        """The workers of any role among which to choose now. There is at least one."""
        if self._only:
            return [self._only]
        if not self._routing.fleet.is_disaggregated:
            return self._serving_whole()
        return list(dict.fromkeys(itertools.chain(*self._roles())))

    async def first_lease(
        self, prompts: Mapping[str, TokenPrompt], hashes: Sequence[int], turns: Sequence[bytes] = ()
    ) -> Lease:
        """`prompts` are by engine name. `hashes` and `turns` are for `kvbus.selection.Request`."""
        self._legs.prompts, self._hashes, self._turns = prompts, hashes, turns
        self._routing.retries.note_request()
        return self._lease_on(self._only) if self._only else await self._lease()

    def on_accept(self, lease: Lease) -> None:
        for leg in (lease, lease.prefill) if lease.prefill else (lease,):
            self._legs.ranks.confirm(leg.booking.worker, self._routing.fleet)

    def alternatives(self, lease: Lease, count: int) -> Sequence[FleetWorker]:
        chosen, loads = lease.booking.worker, self._routing.dispatcher.loads()

        def shape(worker: FleetWorker) -> object:
            return kind_of(worker), worker.description.role, worker.headers, worker.description.aliases

        try:
            alike = [w for w in self.workers() if w.url != chosen.url and shape(w) == shape(chosen)]
        except RouterError:
            return ()
        return sorted(alike, key=lambda worker: loads[worker.name].requests)[:count]

    def move(self, worker: FleetWorker, prefill: PrefillLeg | None) -> Lease:
        try:
            return self._lease_on(worker, prefill)
        except BaseException:
            if prefill:
                prefill.end("abandoned")
            raise

    async def retry(self, lease: Lease, worker: FleetWorker, outcome: Outcome) -> Lease:
        """Make new legs for both roles. A hand-off is never sent twice, as its blocks may be freed by then."""
        routing = self._routing
        if outcome == "rejected" and self._legs.ranks.begin(worker):
            return self._lease_again(lease)
        if outcome == "late":
            self._late_hand_offs += 1
            return await self._lease()
        self._tried.add(worker.url)
        if outcome == "not_found" and not self._only:
            routing.listings.refresh_soon(self._headers)
        # In any other case the request may have run, or would fail anywhere, or may be what killed the engine.
        is_safe = outcome in ("unreachable", "busy", "gateway_error")
        if not (is_safe or (outcome == "not_found" and self._request.adapter)):
            raise Unavailable(f"the request ended as `{outcome}` on {worker.name}, so it is not sent again")
        if self._only:
            raise Unavailable(f"only {worker.name} can serve this request, and it is {outcome}; try again")
        if outcome != "unreachable":  # a failed connect has cost no engine anything
            if self._was_refused:
                routing.retries.note_wasted_retry()
            self._was_refused = True
            if not routing.retries.allows(routing.clock()):
                routing.outcomes.metrics.retries.labels("over_budget").inc()
                raise Unavailable("too many retries have been refused; try again later")
        if outcome == "not_found":
            try:
                self.workers()
            except RouterError:  # the adapter may have moved to a worker that is not yet known to have it
                await routing.listings.refresh(self._headers)
        try:
            lease = await self._lease()
        except RouterError:
            routing.outcomes.metrics.retries.labels("no_worker").inc()
            raise
        routing.outcomes.metrics.retries.labels("sent").inc()
        return lease

    def _serving(self) -> list[FleetWorker]:
        """The workers that take requests, whatever their health."""
        capable = self._request.capable_workers()
        if allowed := self._allowed:
            destinations = [worker for worker in capable if worker.description.role != "prefill"]
            capable = [w for w in capable if w.description.role == "prefill" or allowed(w)]
            if destinations and not any(map(allowed, destinations)):
                raise Unavailable(
                    "no worker of this model is among the endpoints that are allowed; see GET /workers"
                )
        return list(filter(self._routing.dispatcher.takes_requests, capable))

    def _best_of(self, workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
        return workers_to_try(workers, self._tried, self._routing.clock(), was_refused=self._was_refused)

    def _roles(self) -> Roles:
        may_split = self._routing.splits_requests and self._late_hand_offs < _MOST_LATE
        return sort_by_role(self._request, self._serving(), self._best_of, may_split=may_split)

    async def _lease(self) -> Lease:
        if not self._routing.fleet.is_disaggregated:
            return await self._lease_whole(self._serving_whole)
        roles, fleet, dispatcher = self._roles(), self._routing.fleet, self._routing.dispatcher
        if not roles.prefill:
            return await self._lease_whole(self._serving_whole)
        if holder := dispatcher.decode_holder(self._job(lambda: roles.alone)):
            return self._lease_on(fleet.workers[holder], why_alone="cached")
        first = roles.prefill[0]
        if roles.aggregated or len(set(map(kind_of, roles.prefill))) > 1:
            first = fleet.workers[dispatcher.prompt_worker(self._job(self.workers))]
        if first.description.role == "aggregated":
            return await self._lease_whole(lambda: self._roles().aggregated or self._serving_whole())
        try:
            return await self._lease_pair(kind_of(first))
        except Unavailable:  # the prefill workers may have gone while the request waited
            if self._roles().prefill:
                raise
            return await self._lease_whole(self._serving_whole)

    def _serving_whole(self) -> Sequence[FleetWorker]:
        """The workers that can serve the request with no hand-off."""
        if not self._routing.fleet.is_disaggregated:
            return self._best_of(self._serving())
        roles = self._roles()
        return [*roles.aggregated, *roles.alone]

    async def _lease_whole(self, workers: _Workers) -> Lease:
        choice = await self._routing.dispatcher.reserve(self._job(workers))
        with self._holding(choice):
            return self._note_if_alone(self._legs.lease(choice, self))

    async def _lease_pair(self, kind: tuple[str, str]) -> Lease:
        """Any waiting is done here, before either leg is sent, and for the decode worker first."""

        def of_role(role: Role) -> Sequence[FleetWorker]:
            roles = self._roles()
            if found := [
                w for w in (roles.prefill if role == "prefill" else roles.decode) if kind_of(w) == kind
            ]:
                return found
            raise Unavailable(f"no {role} worker can take the request any longer; try again")

        reserve = self._routing.dispatcher.reserve
        decode = await reserve(self._job(partial(of_role, "decode"), "decode"))
        with self._holding(decode):
            prefill = await reserve(self._job(partial(of_role, "prefill"), "prefill"))
            with self._holding(prefill):
                return self._legs.lease(decode, self, self._legs.prefill(prefill))

    def _lease_on(self, worker: FleetWorker, prefill: PrefillLeg | None = None, why_alone: str = "") -> Lease:
        """Book this very worker, even if it is busy or drained."""
        role = worker.description.role
        job = self._job(lambda: [worker], "aggregated" if role == "decode" and not prefill else role)
        with self._holding(choice := self._routing.dispatcher.reserve_at_once(job, worker)):
            return self._note_if_alone(self._legs.lease(choice, self, prefill), why_alone)

    def _lease_again(self, ended: Lease) -> Lease:
        """Book the workers of a lease that has ended."""
        if not ended.prefill:
            return self._lease_on(ended.booking.worker)
        worker = ended.prefill.booking.worker
        choice = self._routing.dispatcher.reserve_at_once(self._job(lambda: [worker], "prefill"), worker)
        with self._holding(choice):
            return self._lease_on(ended.booking.worker, self._legs.prefill(choice))

    @contextmanager
    def _holding(self, choice: Choice) -> Iterator[None]:
        """Keep a reservation until its leg ends it, or release it if the block makes no leg."""
        self._routing.dispatcher.renew_until_released(choice.request)
        try:
            yield
        except BaseException:
            self._routing.dispatcher.release(choice.request, failed=True)
            raise

    def _note_if_alone(self, lease: Lease, why: str = "") -> Lease:
        worker = lease.booking.worker
        if worker.description.role == "decode" and not lease.prefill and self._request.api.by_cache:
            can_split = not self._only and self._request.splits_on(worker)
            why = why or ("no_usable_pair" if can_split else "cannot_split")
            self._routing.outcomes.record_hand_off(worker, "", why)
        return lease

    def _job(self, workers: _Workers, role: Role = "aggregated") -> RoutingJob:
        request = self._request
        estimate = min(len(request.raw) // _BYTES_PER_TOKEN, _MOST_ESTIMATED)
        asked = Request(
            f"{self._id} prefill" if role == "prefill" else self._id,
            max((prompt.length for prompt in self._legs.prompts.values()), default=estimate),
            hashes=self._hashes,
            role=role,
            turns=self._turns,
            session=self._session(),
            # The end of a prefill leg is seen, whether or not the request is streamed.
            streamed=self._sees_response
            and (request.is_streamed or not request.api.by_cache or role == "prefill"),
            whole_on_decode=role == "aggregated",
        )
        return RoutingJob(asked, workers, dict if role == "decode" else self._legs.matches)

    def _session(self) -> int | None:
        """A client's name for its conversation, as a number, so that a long one takes no more room."""
        header, request = self._routing.session_header, self._request
        name = self._headers.get(header) if header and request.api.by_cache else None
        return hash((name, request.model, request.adapter, request.salt)) if name else None
