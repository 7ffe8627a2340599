"""The report's shape, which is the JSON of `GET /report`.

Every figure is a count, so that the reports of several routers add up. Names of models, workers and tenants are
their owners' text, and may hold markup.

A router's report is read with `msgspec.json.decode(body, type=Report)`. The others come from:

- `kvbus.analytics.merging.merge(reports: Sequence[Report]) -> Report`, for several routers;
- `kvbus.replay.runner.report_of_trace(path: Path, warn: Callable[[str], None]) -> Report`;
- `kvbus.replay.runner.replay(spec)[policy].report`.
"""

from typing import Annotated, Final, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, field

from kvbus.base.terms import EngineLoad

Cause: TypeAlias = Literal[
    "new_text",  # the fleet has not had this text before
    "changed_prompt",  # the conversation's last prompt went on differently from here
    "other_scope",  # the same text came with another cache salt or adapter
    "evicted",  # it was cached, and then made room for other prompts
    "lost",  # it was cached on a worker that restarted, left or was cleared
    "elsewhere",  # another worker had it
    "no_state",  # the worker had the blocks, but not the sliding window or Mamba state to resume there
    "evicted_waiting",  # the worker had it when the request was routed, but not when it began to compute
    "partial_block",  # it follows text that was seen before, and engines reuse only whole blocks
    "unknown",  # there is no evidence, as when a worker is not `exact` or a prompt could not be tokenized
]
CAUSES: Final[tuple[Cause, ...]] = get_args(Cause)

# "template" means that the request's earlier parts are the same and their tokens are not. "prompt" is a prompt
# that has no parts, as in a completion or a trace.
Part: TypeAlias = Literal["system", "tools", "message", "template", "prompt"]

# The cache sizes of the curve, as multiples of today's.
SCALES: Final = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0)

# Stands for the tenants, models or workers beyond those that a report has room for.
OTHERS: Final = "(others)"


class CurvePoint(Struct, kw_only=True):
    """The hit rate that one cache size would have given.

    Attributes:
        scale: The size, as a multiple of today's. The point for today has 1.
        capacity_tokens: That size in tokens.
        prompt_tokens: The prompt tokens that the point rests on.
        cached_tokens: Those of them that would have been cached.
        hit_rate: The ratio of the two.
    """

    scale: float
    capacity_tokens: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float


class Totals(Struct, kw_only=True):
    """What the cache did for some requests.

    Attributes:
        requests: The requests whose tokens are counted here.
        prompt_tokens: Their prompts' tokens.
        cached_tokens: Those that came from the cache.
        misses: The other tokens by cause. It has every cause, and adds up to `prompt_tokens - cached_tokens`.
        best_cached_tokens: What one cache of endless size would have given, for the prompts as they were sent.
        predicted_requests: The requests whose hit is the router's prediction, because it saw no usage.
        predicted_prompt_tokens: Their share of `prompt_tokens`.
        uncounted_requests: Answered requests that are left out, because they had no usage and no prediction.
        curve: The hit rate by cache size, from the smallest. It is empty while no size is known.
    """

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    misses: dict[Cause, int] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0))
    best_cached_tokens: int = 0
    predicted_requests: int = 0
    predicted_prompt_tokens: int = 0
    uncounted_requests: int = 0
    curve: list[CurvePoint] = []


class WorkerLoad(Struct, kw_only=True):
    """What the reporting routers have booked on a worker now."""

    requests: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0


class WorkerState(Struct, kw_only=True):
    """A worker as it is now. `GET /workers` explains the fields."""

    model: str
    role: str
    state: str
    accuracy: str
    reasons: tuple[str, ...] = ()
    healthy: bool = True
    drained: bool = False
    asleep: bool = False
    load: WorkerLoad = field(default_factory=WorkerLoad)
    engine_load: EngineLoad | None = None


class WorkerTotals(Totals, kw_only=True):
    """The requests whose prompts one worker computed.

    Attributes:
        status: None if the worker has left, or was simulated.
    """

    status: WorkerState | None = None


class Period(Struct, kw_only=True):
    """The requests that ended in the `Report.period_seconds` from `start`. The counts are as in `Totals`."""

    start: float
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    best_cached_tokens: int = 0


class PromptChange(Struct, kw_only=True):
    """A place at which prompts keep changing. It holds no text.

    Attributes:
        tenant: None if the requests had none.
        part: The first part of the request that differed from its conversation's last one.
        message: If that part is a message, its index in the request's list.
        offset: The fewest tokens before the change in any such prompt, rounded down to a whole block.
        requests: The requests that changed there.
        tokens: The cached tokens that this cost them.
    """

    model: str
    tenant: str | None = None
    part: Part
    message: int | None = None
    offset: int
    requests: int
    tokens: int


class Waits(Struct, kw_only=True):
    """The requests that have waited in the router's queue.

    Attributes:
        seconds: Their waits, added up.
        reasons: How many of them waited for each reason.
    """

    requests: int = 0
    seconds: float = 0.0
    longest_seconds: float = 0.0
    reasons: dict[str, int] = {}


class Queue(Waits, kw_only=True):
    """The router's queue.

    Attributes:
        waiting: The requests in it now.
        tenants: The waits of each tenant's requests.
    """

    waiting: int = 0
    tenants: dict[str, Waits] = {}


class Report(Totals, kw_only=True):
    """What the cache did for all requests, and for those of each model, worker and tenant.

    Attributes:
        source: Where the figures are from. Those of a replay are simulated.
        routers: How many routers' reports were added up.
        start: When counting began, in seconds since 1970. For a replay it is 0, and other times count from there.
        end: When the report was made, or its trace or replay ended.
        capacity_tokens: Today's size of all the workers' caches, or 0 if that is not known.
        tenants: Requests with no tenant are not listed here.
        period_seconds: The length of each period in `history`. It doubles as the report gets older.
        history: The periods that had requests, from the earliest.
        changes: The places at which changed prompts cost most, from the costliest.
        notes: Sentences for the reader on what the figures rest on, such as predictions in place of usage.
    """

    source: Literal["router", "trace", "replay"] = "router"
    routers: int = 1
    start: float = 0.0
    end: float = 0.0
    capacity_tokens: int = 0
    models: dict[str, Totals] = {}
    workers: dict[str, WorkerTotals] = {}
    tenants: dict[str, Totals] = {}
    period_seconds: Annotated[float, Meta(ge=1)] = 1.0
    history: list[Period] = []
    changes: list[PromptChange] = []
    queue: Queue = field(default_factory=Queue)
    notes: list[str] = []
