"""The values that a selector takes and returns."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import fields

from kvbus.base.errors import KvbusError
from kvbus.base.terms import Accuracy, Role, TierMatch

Matches: TypeAlias = Mapping[str, int | TierMatch]
WaitReason: TypeAlias = Literal[
    "busy",  # every worker that could serve it had all that it can take
    "own_worker",  # so had the worker on which most of its prompt is cached
    "cache_space",  # it would have evicted conversations that were about to come back
]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[int, Meta(ge=1)]


class NoWorker(KvbusError):
    """No worker can take the request: each is draining, has another role, or is not allowed."""


class QueueFull(KvbusError):
    """The request would have to wait, and `Settings.queue_limit` requests are waiting already."""


class Worker(Struct, frozen=True):
    """A worker that a selector may choose: one data-parallel rank of one engine.

    Attributes:
        name: Its name, as in the index's matches.
        instance: The name of the running engine that it is a rank of.
        role: "aggregated", "prefill" or "decode". It takes only requests of the same role.
        accuracy: The accuracy of its matches. Those that may be too high are discounted.
        addressable: False if the engine, and not the router, picks which of its ranks serves a request.
        model: The name of its model. Each model has its own queue, and its own speeds.
    """

    name: str
    instance: str = ""
    role: Role = "aggregated"
    accuracy: Accuracy = "exact"
    addressable: bool = True
    model: str = ""


class Request(Struct, frozen=True):
    """A request that needs a worker.

    Attributes:
        id: A name that no other reserved or waiting request has.
        tokens: The length of its prompt. An estimate will do.
        matches: The result of `Index.match` or `Index.match_by_tier` for its prompt.
        hashes: The prompt's `kvbus.block_hashes`, with `Settings.hash_tokens` as the block size. Without
            them, the selector cannot see that requests share a prefix, and makes no guesses.
        allowed: The names of the workers that can serve it, or None for all.
        role: The role of the worker that it needs.
        turns: For a prompt that the index cannot match, such as one with media or with no tokens: a digest of
            its first message, one of its first two messages, and so on. The request is expected to find its
            prefix on the worker that got the longest of these.
        session: The client's name for its conversation, if it gave one. It is used as `turns` is.
        streamed: False if its first token will not be seen, so that `Selector.prefill_complete` comes late.
        whole_on_decode: True if a decode worker may serve it as an aggregated worker would, with no hand-off.
        is_seen_by_index: True if `matches` can be trusted. Its `turns` are then only remembered, in case a later
            turn's cannot be.
        tenant: Whose it is. While requests wait, tenants get equal shares of the workers' time.
        weight: How many of those shares its tenant gets.
        priority: Of the requests that wait, those with the highest go first.
    """

    id: str
    tokens: int
    matches: Matches = {}
    hashes: Sequence[int] = ()
    allowed: Collection[str] | None = None
    role: Role = "aggregated"
    turns: Sequence[Hashable] = ()
    session: Hashable = None
    streamed: bool = True
    whole_on_decode: bool = False
    is_seen_by_index: bool = False
    tenant: Hashable = None
    weight: float = 1.0
    priority: float = 0

    def __post_init__(self) -> None:
        if not self.weight > 0:
            raise ValueError("`weight` must be above 0; correct it, or leave it out")


class Choice(Struct, frozen=True):
    """The worker that was chosen for a request.

    Attributes:
        request: The request's id.
        worker: The worker's name.
        cached_tokens: The tokens that the index says the worker would reuse, from any tier.
        guessed_tokens: The tokens that it would reuse if the prompts sent to it earlier are cached.
        prefill_tokens: The prefill work that a reservation books on it.
        cost: The cost that the policy gave it.
    """

    request: str
    worker: str
    cached_tokens: int
    guessed_tokens: int
    prefill_tokens: int
    cost: float


class Load(Struct, frozen=True):
    """The load that one selector has booked on a worker. Other routers' requests are not in it.

    Attributes:
        requests: How many requests are in flight.
        prefill_tokens: The prefill that is booked and not done yet.
        decode_tokens: The tokens in those requests' prompts, with a shared prefix counted once.
        draining: Whether the worker is being sent no new requests.
        prefixes: Only from `Selector.changed_loads`: the key and length of each conversation that has just been
            sent there. A key is a session, a digest of turns or a hash.
        segments: Only from there too, and while the caches are short of space: pieces of the prompts just used there.
    """

    requests: int
    prefill_tokens: int
    decode_tokens: int
    draining: bool
    prefixes: Sequence[tuple[int, int]] = ()
    segments: Sequence[tuple[int, int]] = ()


class Settings(Struct, frozen=True, kw_only=True):
    """The settings of a selector, which apply whatever its policy is.

    Attributes:
        cpu_credit: What a token cached in CPU memory is worth, as a fraction of one on the GPU.
        disk_credit: The same for a token on disk.
        remote_credit: The same for a token in remote storage.
        doubt_credit: The factor applied to the matches of a worker whose answers may be too high.
        hash_tokens: The tokens for each of `Request.hashes`. A shorter shared prefix is neither guessed nor hot.
        hot_requests: A prefix is hot while this many requests that share it are in flight.
        guess_seconds: How long a prompt is assumed to be cached where it was sent. 0 turns guesses off.
        prefill_tokens_per_second: The rate at which booked prefill is assumed to get done. With 0, it stays
            booked until `Selector.prefill_complete`. With None, it is learned, and used where that is not called.
        unstreamed_tokens_per_second: The rate that is assumed for the prefill of a request that is not streamed.
            With None, it is learned.
        cache_tokens: The size that is assumed for a worker's cache while no engine has reported one.
        remembered_prefixes: The most prefixes and sessions whose worker is remembered. 0 remembers none.
        decode_tail_tokens: The most tokens at a prompt's end that a decode worker computes itself, in place of a
            hand-off. They count once for the request and once for each other that is in flight there.
        reservation_seconds: How long a reservation lasts unless it is renewed or released.
        temperature: Above 0, workers are sampled by cost, and the lowest does not always win.
        queue: With "auto", requests wait while engines are full or caches are short of space, and with "none" they
            never do. "first_come" and "least_work" add the `busy_` thresholds. The second puts a tenant's request with
            the fewest uncached tokens first.
        queue_limit: The most requests that may wait.
        busy_requests: A worker is busy once it has this many requests in flight. It needs the `queue` "first_come" or
            "least_work".
        busy_prefill_tokens: The same threshold for its booked prefill.
        busy_decode_tokens: The same threshold for its decode tokens.

    Raises:
        ValueError: A value is out of range, or the `queue` and the `busy_` thresholds do not agree.
    """

    cpu_credit: Fraction = 0.75
    disk_credit: Fraction = 0.25
    remote_credit: Fraction = 0.1
    doubt_credit: Fraction = 0.8
    hash_tokens: Positive = 64
    hot_requests: Positive = 8
    guess_seconds: Amount = 5.0
    prefill_tokens_per_second: Amount | None = None
    unstreamed_tokens_per_second: Annotated[float, Meta(ge=1, le=1e12)] | None = None
    cache_tokens: Positive = 500_000
    remembered_prefixes: Annotated[int, Meta(ge=0)] = 200_000
    decode_tail_tokens: Annotated[int, Meta(ge=0)] = 256
    reservation_seconds: Annotated[float, Meta(gt=0)] = 600.0
    temperature: Amount = 0.0
    queue: Literal["auto", "none", "first_come", "least_work"] = "auto"
    queue_limit: Positive = 10_000
    busy_requests: Positive | None = None
    busy_prefill_tokens: Positive | None = None
    busy_decode_tokens: Positive | None = None

    @property
    def has_limits(self) -> bool:
        """Whether the `busy_` thresholds are in use."""
        return self.queue in ("first_come", "least_work")

    def __post_init__(self) -> None:
        for field in fields(self):  # a struct that is built directly checks no bounds
            try:
                convert(getattr(self, field.name), field.type)
            except ValidationError as error:
                raise ValueError(f"`{field.name}`: {error}; correct its value") from None
        names = ("busy_requests", "busy_prefill_tokens", "busy_decode_tokens")
        given = [name for name in names if getattr(self, name) is not None]
        if not self.has_limits and given:
            raise ValueError(f"`{given[0]}` needs an order; set `queue` to first_come or least_work")
        if self.has_limits and not given:
            raise ValueError(f"`queue` needs a load threshold; set one of: {', '.join(names)}")
