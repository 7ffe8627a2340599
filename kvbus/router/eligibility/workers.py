"""Describes a request to the selector: which workers may take it now, and how much of it each has cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvbus.base.terms import TierMatch
from kvbus.consumer.prompts import HashPrompt, TokenPrompt
from kvbus.consumer.view import View
from kvbus.http.errors import Forbidden, NotFound, RequestError, Unavailable
from kvbus.router.context import RequestContext, Reservation
from kvbus.router.eligibility import context_lengths
from kvbus.router.eligibility.roles import Roles, sort_by_role
from kvbus.router.fleet.cohorts import Members
from kvbus.router.fleet.fleet import Fleet, without_frozen
from kvbus.router.fleet.worker import FleetWorker
from kvbus.selection import Request
from kvbus.selection.jobs import Job, Pair
from kvbus.upstream.plugin_calls import own_routes
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.splitting import Splitting, pairings

_BYTES_PER_TOKEN = 4  # to estimate the load of a prompt that was not tokenized
_MOST_ESTIMATED = 32_768  # tokens; most of a larger body is images or audio
_MOST_LATE = 2  # hand-offs that come too late, after which the request is not split again
_MOST_TRIES_WHILE_UNHEALTHY = 2  # after so many engines, workers that are known to be unhealthy are not tried


@dataclass(frozen=True, kw_only=True)
class Eligibility:
    """It reads the fleet and the index as they are at each call. If no worker will do, it raises a RequestError.

    Its rules look at the leader of each cohort, so a large fleet costs no more than a small one.
    """

    fleet: Fleet
    index: View
    clock: Callable[[], float]
    hash_tokens: int  # as in the selector's settings
    secret: bytes = field(repr=False)  # of the canonical hash
    splits_requests: bool  # False if the front end can have no hand-off run
    engines_by_path: dict[str, set[str]] = field(default_factory=own_routes)

    def job_for(self, request: RequestContext, *, with_matches: bool = True) -> Job:
        """Every way in which the fleet could serve the request now."""
        if request.reservation:
            return Job(self._describe_reservation(request, request.reservation, with_matches))
        names = partial(self._names, request)
        if request.only_worker or not self.fleet.is_disaggregated:
            return Job(self.describe(request, names(self._leaders(request)), with_matches))
        roles = self._roles(request)
        if not roles.prefill:
            return Job(self.describe(request, names([*roles.aggregated, *roles.alone]), with_matches))
        pairs = [
            Pair(names(prefill), names(decode)) for prefill, decode in pairings(roles.prefill, roles.decode)
        ]
        return Job(self.describe(request, names(roles.aggregated), with_matches), pairs, names(roles.alone))

    def workers(self, request: RequestContext) -> Sequence[FleetWorker]:
        """The workers of any role among which to choose now."""
        leaders = self._leaders(request)
        return leaders if _singles_out_workers(request) else self.fleet.cohorts.members(leaders).workers

    def sample(self, request: RequestContext) -> Sequence[FleetWorker]:
        """Enough of its `workers` to find one that can tokenize it."""
        leaders = self._leaders(request)
        return leaders if _singles_out_workers(request) else self.fleet.cohorts.sample(leaders)

    def alike(self, request: RequestContext, chosen: FleetWorker) -> list[FleetWorker]:
        """The workers of other engines that could be sent the very same request as this one. There may be none."""

        def shape(worker: FleetWorker) -> object:
            return worker.kind, worker.role, worker.headers, worker.aliases

        try:
            return [w for w in self.workers(request) if w.url != chosen.url and shape(w) == shape(chosen)]
        except RequestError:
            return []

    def capable(self, body: RequestBody) -> Sequence[FleetWorker]:
        """The leaders that could take part in a request with this body, whatever their health."""
        fleet = self.fleet
        workers = fleet.cohorts.leaders if body.model is None else fleet.leaders(body.model)
        if not (capable := [worker for worker in workers or fleet.serving("") if worker.url]):
            raise Unavailable("the proxy needs a worker with a `url`, and this model has none")
        if body.adapter and not (capable := list(filter(body.can_be_sent_to, capable))):
            raise _why_no_adapter(body, workers)
        if engines := self.engines_by_path.get(body.path):
            capable = [worker for worker in capable if worker.engine in engines] or capable
        return keeping_tenants_apart(body, capable)

    def with_adapter_of(self, reservation: Reservation) -> list[FleetWorker]:
        """The model's leaders that may have its adapter. Those of an engine with no URL were never discovered."""
        adapter = reservation.adapter
        workers = self.fleet.leaders(reservation.prompt.model)
        return [worker for worker in workers if not adapter or adapter in worker.adapters or not worker.url]

    def describe(
        self, request: RequestContext, allowed: frozenset[str] = frozenset(), with_matches: bool = True
    ) -> Request:
        """The request as one of the workers with these names would serve it whole."""
        body = request.body
        estimate = min(len(body.raw) // _BYTES_PER_TOKEN, _MOST_ESTIMATED)
        return Request(
            request.booking_id,
            tokens=max((len(tokens.ids) for tokens in request.tokens.values()), default=estimate),
            matches=self._matches(request) if with_matches else {},
            hashes=request.hashes,
            allowed=allowed,
            turns=request.turns,
            is_seen_by_index=request.is_seen_by_index,
            session=request.session,
            streamed=request.sees_response and (body.is_streamed or not body.api.by_cache),
            whole_on_decode=True,
            tenant=request.tenant or request.fairness_id,
            weight=request.allowance.weight,
            priority=body.priority.level,
        )

    def prefix_hashes(self, prompt: TokenPrompt | HashPrompt) -> Sequence[int]:
        """The hashes by which the selector sees that requests in flight share a prefix."""
        return prompt.hashes(self.hash_tokens, self.fleet.serving(prompt.model)[0].model, self.secret)

    def _describe_reservation(
        self, request: RequestContext, reservation: Reservation, with_matches: bool
    ) -> Request:
        if not (capable := self.with_adapter_of(reservation)):
            raise NotFound(f"no worker has the `lora_name` {reservation.adapter!r:.200}; see GET /workers")
        capable = [worker for worker in capable if worker.role == reservation.role]
        if self.fleet.has_mixed_contexts and reservation.worker is None:
            capable = context_lengths.for_prompt(reservation.prompt.length, capable)
        usable = without_frozen([worker for worker in capable if worker.is_usable])
        allowed = self.fleet.cohorts.members(usable).names
        if (named := reservation.worker) is not None:
            if named not in allowed:
                raise Unavailable(f"the worker {named!r} is unknown, draining or not allowed; select another")
            allowed = frozenset([named])
        prompt = reservation.prompt
        return Request(
            request.booking_id,
            tokens=prompt.length,
            matches=prompt.match(self.index) if with_matches else {},
            hashes=self.prefix_hashes(prompt) if with_matches else (),
            allowed=allowed,
            role=reservation.role,
            tenant=request.fairness_id,
            priority=request.assigned_priority or 0,
        )

    def _matches(self, request: RequestContext) -> dict[str, TierMatch]:
        # Engines may tokenize one request differently, so each worker is matched on its engine's tokens.
        fleet = self.fleet
        known = fleet.workers
        matches: dict[str, TierMatch] = {}
        for engine in request.tokens:
            prompt = request.prompt_for(engine)
            assert prompt
            if prompt.model not in self.index.follower.models_by_name:  # none of its engines has events
                continue
            found = prompt.match(self.index)
            if fleet.adapters and not prompt.adapter and prompt.model in fleet.models:
                self._match_adapters_named_as_model(request.body, prompt, found)
            if fleet.engines == {engine}:
                return found
            matches |= {
                name: tiers for name, tiers in found.items() if name in known and known[name].engine == engine
            }
        return matches

    def _match_adapters_named_as_model(
        self, body: RequestBody, prompt: TokenPrompt, found: dict[str, TierMatch]
    ) -> None:
        """Correct the matches of the workers on which an adapter has taken the model's name."""
        for leader in self.fleet.leaders(prompt.model):
            if adapter := body.adapter_on(leader):
                with_adapter = prompt._replace(adapter=adapter).match(self.index)
                for name in self.fleet.cohorts.members([leader]).names:
                    found.pop(name, None)
                    if name in with_adapter:
                        found[name] = with_adapter[name]

    def _leaders(self, request: RequestContext) -> Sequence[FleetWorker]:
        """The leaders of its `workers`, or else all of them if it singles out workers."""
        if request.only_worker:
            return [request.only_worker]
        if not self.fleet.is_disaggregated:
            return self._worth_trying(request, _serving(request, self._able_to_hold(request)))
        roles = self._roles(request)
        return list(dict.fromkeys([*roles.aggregated, *roles.alone, *roles.prefill, *roles.decode]))

    def _names(self, request: RequestContext, leaders: Sequence[FleetWorker]) -> frozenset[str]:
        members = (
            Members.of(leaders) if _singles_out_workers(request) else self.fleet.cohorts.members(leaders)
        )
        return members.names

    def _able_to_hold(self, request: RequestContext) -> Sequence[FleetWorker]:
        capable = self.capable(request.body)
        if _singles_out_workers(request):
            capable = self.fleet.cohorts.members(capable).workers
        if not self.fleet.has_mixed_contexts or request.awaits_tokens:  # its length is not known yet
            return capable
        return context_lengths.long_enough(request, capable)

    def _roles(self, request: RequestContext) -> Roles:
        capable = self._able_to_hold(request)
        return sort_by_role(
            Splitting(request.body, is_watched=request.watches_hand_off),
            capable=capable,
            serving=_serving(request, capable),
            best_of=partial(self._worth_trying, request),
            may_split=self.splits_requests and request.may_split and request.late_hand_offs < _MOST_LATE,
        )

    def _worth_trying(self, request: RequestContext, workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
        """The best of the workers whose engine this request has not tried.

        Busy and unhealthy workers are a last resort, since what is known of them may be out of date. They are
        none for a request that an engine has refused, because that refusal is an answer for the client.
        """
        tried = set(request.tried_urls)
        now = self.clock()
        healthy = without_frozen([worker for worker in workers if worker.healthy])
        untried = [worker for worker in healthy if worker.url not in tried] if tried else healthy
        free = [worker for worker in untried if worker.busy_until <= now]
        if trusted := [worker for worker in free if worker.health.yields_until <= now]:
            return trusted
        if free and not request.failed_before:  # a worker in doubt is no use for telling who is at fault
            return free
        if not untried and len(tried) < _MOST_TRIES_WHILE_UNHEALTHY:
            untried = [worker for worker in workers if worker.url not in tried]
        if request.was_refused or not untried:
            why = (
                "has refused the request or is busy"
                if request.was_refused
                else "is drained, asleep or unreachable"
            )
            raise Unavailable(f"every worker for this model {why}; see GET /workers")
        return untried


def keeping_tenants_apart(body: RequestBody, workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
    """Those of the workers on which other tenants could not find this request's prompt. Some must be."""
    if not (rules := body.tenant_rules):
        return workers
    if kept := [worker for worker in workers if rules.allow(body.fields, worker)]:
        return kept
    worker = workers[0]
    remedies = ["use another route", "upgrade the engine", "install its plugin beside the router"]
    if not worker.release:
        remedies.insert(0, "make its release known by upgrading its bridge or with the option `version`")
    raise Forbidden(
        f"{worker.engine} {worker.release or 'of an unknown release'} may drop a cache salt on {body.path}, so "
        f"tenants could see each other's prompts there; {', or '.join(remedies)}. An operator who accepts that "
        f"can give --client-route {body.path}"
    )


def _why_no_adapter(body: RequestBody, workers: Sequence[FleetWorker]) -> NotFound:
    if having := next((worker for worker in workers if body.adapter in worker.adapters), None):
        return NotFound(
            f"{having.engine} has the adapter {body.adapter!r:.200}, but would serve the base model for this request "
            f"to {body.path}; ask on chat or completions, and install the engine's plugin beside the router"
        )
    listed = ", ".join(sorted({name for worker in workers for name in worker.adapters})[:50])
    return NotFound(
        f"no worker can be sent the adapter {body.adapter!r:.200} (listed: {listed or 'none'}); load "
        "it, name it in the engine's own way, and install the engine's plugin beside the router",
    )


def _serving(request: RequestContext, capable: Sequence[FleetWorker]) -> list[FleetWorker]:
    """Those of the `capable` workers that take requests, whatever their health."""
    if allows := request.allows:
        destinations = [worker for worker in capable if worker.role != "prefill"]
        capable = [worker for worker in capable if worker.role == "prefill" or allows(worker)]
        if destinations and not any(map(allows, destinations)):
            raise Unavailable(
                "no worker of this model is among the endpoints that are allowed; see GET /workers"
            )
    return [worker for worker in capable if worker.takes_requests]


def _singles_out_workers(request: RequestContext) -> bool:
    """Whether it treats the workers of one cohort differently, so that each must be looked at."""
    is_restricted = request.allows and not (request.allows_all and request.allows_all())
    return bool(request.only_worker or request.tried_urls or is_restricted)
