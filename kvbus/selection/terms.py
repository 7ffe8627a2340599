"""What a selector is told, and what it answers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import fields

from kvbus.base.errors import KvbusError
from kvbus.base.terms import Accuracy, Role, TierMatch

Matches: TypeAlias = Mapping[str, int | TierMatch]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[int, Meta(ge=1)]


class NoWorker(KvbusError):
    """No worker can take the request."""


class QueueFull(KvbusError):
    """Every worker is busy, and too many requests wait already."""


class Worker(Struct, frozen=True):
    name: str
    instance: str = ""  # the engine that it is one rank of
    role: Role = "aggregated"
    accuracy: Accuracy = "exact"
    addressable: bool = True  # false if the engine, and not the router, picks among the instance's ranks


class Request(Struct, frozen=True):
    id: str
    tokens: int  # in the prompt; an estimate will do
    matches: Matches = {}  # from `match` or `match_by_tier`
    hashes: Sequence[int] = ()  # `kvbus.block_hashes` at `Settings.hash_tokens`; without them, no guesses
    allowed: Collection[str] | None = None  # the workers that can serve it, if not all
    role: Role = "aggregated"


class Choice(Struct, frozen=True):
    request: str
    worker: str
    cached_tokens: int  # what the index says that it holds, in any tier
    guessed_tokens: int  # what it will hold if requests sent there lately are cached
    prefill_tokens: int  # the work that a reservation books
    cost: float


class Load(Struct, frozen=True):
    requests: int
    prefill_tokens: int
    decode_tokens: int  # in the prompts of its requests, with a shared prefix counted once
    draining: bool


class Settings(Struct, frozen=True, kw_only=True):
    cpu_credit: Fraction = 0.75  # what a token in each slower tier is worth, beside one on the GPU
    disk_credit: Fraction = 0.25
    remote_credit: Fraction = 0.1
    doubt_credit: Fraction = 0.8  # and one claimed by a worker whose answers may be too high
    hash_tokens: Positive = 64
    hot_requests: Positive = 8  # a prefix is hot while this many requests that share it are in flight
    guess_seconds: Amount = 5.0  # 0 turns guesses off
    prefill_tokens_per_second: Amount = 0.0  # booked prefill decays at this rate
    reservation_seconds: Annotated[float, Meta(gt=0)] = 600.0
    temperature: Amount = 0.0  # above 0, sample by cost instead of taking the lowest
    queue: Literal["none", "first_come", "least_work"] = "none"
    queue_limit: Positive = 10_000
    busy_requests: Positive | None = None
    busy_prefill_tokens: Positive | None = None
    busy_decode_tokens: Positive | None = None

    def __post_init__(self) -> None:
        for field in fields(self):  # a struct that is built directly checks no bounds
            try:
                convert(getattr(self, field.name), field.type)
            except ValidationError as error:
                raise ValueError(f"`{field.name}`: {error}; correct its value") from None
        names = ("busy_requests", "busy_prefill_tokens", "busy_decode_tokens")
        given = [name for name in names if getattr(self, name) is not None]
        if self.queue == "none" and given:
            raise ValueError(f"`{given[0]}` is used only by a queue; set `queue` to first_come or least_work")
        if self.queue != "none" and not given:
            raise ValueError(f"`queue` needs a load threshold; set one of: {', '.join(names)}")
