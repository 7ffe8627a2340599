"""What became of a request, for the observers. A record holds no token, salt or key. Times are in seconds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from kvbus.analytics.causes.account import Account
from kvbus.router.evidence.witness import Watch
from kvbus.router.fleet.worker import FleetWorker
from kvbus.selection.terms import WaitReason
from kvbus.upstream.responses import Outcome
from kvbus.upstream.tokenizer.asking import Reason
from kvbus.upstream.tokenizer.routes import Guess


class TracedPrompt(NamedTuple):
    """A prompt's hashes under the trace's own key."""

    timestamp: int  # in milliseconds since 1970
    length: int
    hashes: Sequence[int]


class Prediction(NamedTuple):
    """What a worker should report for a prompt."""

    prompt_tokens: int
    cached_tokens: int
    guesses: Sequence[Guess]  # on which the prompt's tokens rest
    watch: Watch | None = None  # if the comparison may be evidence for the worker's bridge


class Failure(NamedTuple):
    """A worker that has failed a request, and how many others it had answered by then."""

    worker: FleetWorker
    answers: int


class LegRecord(Struct, frozen=True, kw_only=True):
    """One worker's part in a request. A request has several legs if it is split, or is tried again.

    Observers get it at once, because other requests must avoid a dead worker before this one has ended elsewhere.
    """

    worker: FleetWorker
    outcome: (
        Outcome | None
    )  # None if the other leg decided the request, so that nothing is known of this worker
    runs_model: bool = True  # False for a request that a server could answer with its model broken
    is_comparable: bool = True  # whether the worker's peers should give this request the same status
    had_output: bool = False
    failed_before: Sequence[Failure] = ()  # the request's earlier tries
    advice: str = ""  # a remedy to log with a failure
    prediction: Prediction | None = None  # None if the engine's figures cannot be compared with one
    prompt_tokens: int | None = None  # this and the next are the engine's
    cached_tokens: int | None = None
    hand_off: str | None = None  # for a decode worker, what became of the hand-off
    prefill_worker: str | None = None


class RequestRecord(Struct, frozen=True, kw_only=True):
    """A whole request, including one that was refused at the door.

    A field is None if it is not known. The workers, the outcome and the counts of tokens are those of the last try.
    """

    id: str
    tenant: str | None
    method: str
    route: str
    status: int
    seconds: float
    model: str | None  # as the client named it, once the fleet is known to have it
    fleet_model: str | None  # the fleet's own name for it, if the request is routed by cache
    adapter: str | None
    worker: str | None
    prefill_worker: str | None
    outcome: Outcome | None
    was_streamed: bool
    prompt_tokens: int | None
    predicted_tokens: int | None
    reported_tokens: int | None
    output_tokens: int | None
    tries: int
    retries: Sequence[str]  # what came of each that was wanted
    untokenized: Sequence[tuple[str, Reason]]  # the kinds of engine for which it went by load, and why
    tokenize_seconds: float | None
    queue_seconds: float = 0.0  # for which the router held it
    wait_reason: WaitReason | None = None  # why it did, at the last
    first_token_seconds: float | None
    traced_prompt: TracedPrompt | None
    account: Account | None  # of its cache hit and misses, if an engine accepted its prompt


LegObserver: TypeAlias = Callable[[LegRecord], None]
RequestObserver: TypeAlias = Callable[[RequestRecord], None]
