"""The one object that follows a request from the door to its end."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal, NamedTuple, TypeAlias

from kvbus.analytics.causes.account import UNCOUNTED, Account, unexplained
from kvbus.analytics.causes.explainer import Lookup
from kvbus.base.terms import Role
from kvbus.consumer.prompts import HashPrompt, TokenPrompt
from kvbus.http.client.exchange import Payload
from kvbus.router.fleet.rank_headers import RankTrial
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.record import Failure, Prediction, RequestRecord, TracedPrompt
from kvbus.selection.jobs import Job
from kvbus.selection.terms import WaitReason
from kvbus.upstream.apis import LISTED
from kvbus.upstream.parsing import Bytes
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.responses import Outcome
from kvbus.upstream.tokenizer.asking import Reason
from kvbus.upstream.tokenizer.routes import Tokens

Kind: TypeAlias = Literal[
    "inference",  # served by the best worker
    "stored",  # served by the worker that has the response
    "passed",  # served by any worker, with the body as it is
    "models",  # this and the next are answered for the whole fleet
    "model",
]

_numbers = itertools.count()
_NO_BODY = RequestBody(LISTED)


class Allowance(NamedTuple):
    """What a tenant may have while requests wait."""

    weight: float = 1.0
    highest_priority: float = math.inf


_WITHOUT_KEY = Allowance()


class Reservation(NamedTuple):
    """What a caller asks for that tokenizes and forwards its request itself."""

    prompt: TokenPrompt | HashPrompt
    adapter: str | None
    role: Role
    worker: str | None = None  # to book in place of a choice


@dataclass(slots=True, kw_only=True)
class Leg:
    """One worker's booked part in a request."""

    booking_id: str
    worker: FleetWorker
    headers: Mapping[str, str]  # to send it
    predicted_tokens: int | None  # None if the prompt could not be tokenized
    prediction: Prediction | None
    why_alone: str | None = None  # why a decode worker has no prefill worker


@dataclass(slots=True, weakref_slot=True, kw_only=True, eq=False)
class RequestContext:
    """Each part of the router fills in its own fields, and reads only those above them."""

    # The front end gives these.
    method: str = "POST"
    route: str  # its path as metrics show it, with only the names of any parameters
    id: str = ""  # the client's X-Request-Id, or a new one, if there is an access log
    tenant: str | None = None  # that of its API key, to which intake adds any that a gateway names
    allowance: Allowance = _WITHOUT_KEY
    fairness_id: str | None = None  # whose share of the workers it uses, if it has no tenant
    assigned_priority: float | None = None  # a level that overrides the client's own
    started: float = field(default_factory=perf_counter)
    kind: Kind = "inference"
    headers: Mapping[str, str] = field(default_factory=dict)  # those that an engine may see
    raw_body: Bytes = b""
    hold_parsed: Callable[[int], None] | None = None  # counts more bytes in flight, or refuses them
    response_id: str | None = None  # of the stored response that it is about
    worker_name: str | None = None  # the worker that a "passed" request names
    reservation: Reservation | None = None  # in place of a body
    allows: Callable[[FleetWorker], bool] | None = None  # which workers may give the response
    allows_all: Callable[[], bool] | None = None  # tells quickly whether, at present, that is all of them
    rewrite_model: Callable[[str], str] | None = (
        None  # a gateway's rules for the name in the body, which may be ""
    )
    may_split: bool = True  # False if nothing could tell a decode worker of its prefill worker
    sees_response: bool = True  # if not, the end of the prefill is estimated
    filters_response: bool = False  # whether it can keep usage from a client that has not asked for it
    watches_hand_off: bool = False  # whether it runs a hand-off itself, rather than leave that to a sidecar
    booking_id: str = field(
        default_factory=lambda: f"#{next(_numbers)}"
    )  # no reservation can have such an id

    # Intake.
    body: RequestBody = _NO_BODY
    shown_tenant: str | None = None  # `tenant` as people read it, if a header's bytes spell it otherwise
    only_worker: FleetWorker | None = None  # if no other can serve it
    goes_by_cache: bool = False
    session: int | None = None  # a number, so that a client's long name for it takes no more room

    # Tokenizing.
    tokens: dict[str, Tokens] = field(default_factory=dict)  # by kind of engine
    untokenized: tuple[tuple[str, Reason], ...] = ()
    most_tokens: int = 0  # a bound on its length, if tokenizing has failed
    tokenize_seconds: float | None = None
    fleet_model: str | None = None
    hashes: Sequence[int] = ()  # this and the next two are for `kvbus.selection.Request`
    turns: Sequence[int] = ()
    is_seen_by_index: bool = False

    # Admission.
    job: Job | None = None
    queue_seconds: float = 0.0
    wait_reason: WaitReason | None = None

    # Placement. `tries` counts the times that it has been placed.
    leg: Leg | None = None
    prefill_leg: Leg | None = None
    payload: Payload = ()  # the body for the worker of `leg`
    asks_for_usage: bool = False  # whether that body does, although the client's does not
    tries: int = 0
    trace_headers: Mapping[str, str] | None = None  # those of its headers that name this try's span
    traced_prompt: TracedPrompt | None = None
    lookup: Lookup | None = None  # why its tokens would miss, if they are known

    # The lease.
    outcome: Outcome | None = None
    was_error_event: bool = False  # whether that is from a stream's first event, and not from its status
    was_accepted: bool = False
    was_streamed: bool = False
    first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    reported_tokens: int | None = None
    output_tokens: int | None = None

    # Retries. Another try starts again at admission, with these.
    tried_urls: tuple[str, ...] = ()
    was_refused: bool = False
    failed_before: tuple[Failure, ...] = ()  # the tries whose worker is at fault if another answers
    late_hand_offs: int = 0
    rank_trial: RankTrial | None = None
    retries: tuple[str, ...] = ()

    @property
    def awaits_tokens(self) -> bool:
        return self.goes_by_cache and not (self.tokens or self.untokenized)

    @property
    def is_comparable(self) -> bool:
        """Whether every sound worker of its model would have given its last try the same outcome."""
        lacked_adapter = self.outcome == "not_found" and self.body.adapter
        return self.kind == "inference" and not (self.only_worker or lacked_adapter)

    def prompt_for(self, engine: str) -> TokenPrompt | None:
        """The prompt as this kind of engine will have it, if that is known."""
        if not (tokens := self.tokens.get(engine)):
            return None
        body = self.body
        return TokenPrompt(tokens.ids, body.model or "", body.adapter, body.salt, tokens.media)

    def forget_prompt(self) -> None:
        """Free all that grows with the prompt, once the request cannot be sent again."""
        self.body.forget_prompt()
        self.headers = {}
        self.tokens = {}
        self.payload = self.hashes = self.turns = ()
        self.job = None

    def start_new_record(self) -> None:
        """For a request that goes on after its record was made, so that nothing is counted twice."""
        self.tokenize_seconds = None
        self.untokenized = self.retries = ()
        self.queue_seconds = 0.0
        self.wait_reason = None

    def record(self, status: int) -> RequestRecord:
        leg = self.leg
        prompt_leg = self.prefill_leg or leg
        return RequestRecord(
            id=self.id,
            tenant=self.shown_tenant or self.tenant,
            method=self.method,
            route=self.route,
            status=status,
            seconds=perf_counter() - self.started,
            model=self.body.model if leg else None,
            fleet_model=self.fleet_model,
            adapter=self.body.adapter if leg else None,
            worker=leg.worker.name if leg else None,
            prefill_worker=self.prefill_leg.worker.name if self.prefill_leg else None,
            outcome=self.outcome,
            was_streamed=self.was_streamed,
            prompt_tokens=self.prompt_tokens,
            predicted_tokens=prompt_leg.predicted_tokens if prompt_leg else None,
            reported_tokens=self.reported_tokens,
            output_tokens=self.output_tokens,
            tries=self.tries,
            retries=self.retries,
            untokenized=self.untokenized,
            tokenize_seconds=self.tokenize_seconds,
            queue_seconds=self.queue_seconds,
            wait_reason=self.wait_reason,
            first_token_seconds=self.first_token_seconds,
            traced_prompt=self.traced_prompt,
            account=self._account(prompt_leg) if prompt_leg else None,
        )

    def _account(self, prompt_leg: Leg) -> Account | None:
        if not (self.was_accepted and self.body.api.by_cache):
            return None
        lookup, length, reported = self.lookup, self.prompt_tokens, self.reported_tokens
        if length is not None and (reported is not None or prompt_leg.worker.reports_hits):
            reported = min(reported or 0, length)  # some engines leave out a hit of 0
            if not lookup or lookup.length != length:
                return unexplained(length, reported)
        return lookup.account(reported) if lookup else UNCOUNTED
