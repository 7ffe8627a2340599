"""The JSON of the router's own routes. Docstrings and descriptions become the OpenAPI document."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from kvbus.base.terms import EngineLoad, Role
from kvbus.upstream.parsing import U32


def _about(text: str, **limits: Any) -> Meta:
    return Meta(description=text, **limits)


Hash = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern="^[0-9a-fA-F]{1,16}$")]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$(?!\n)", max_length=128)]


class MediaItem(Struct):
    id: Annotated[str, _about("The engine's identifier for an image or other item.")]
    offset: Annotated[U32, _about("The position of its first placeholder in the prompt.")]


class Query(Struct, kw_only=True):
    """A model, and either `token_ids`, or `hashes` with `block_size`. Unknown fields are ignored."""

    model: str | None = None
    model_name: Annotated[str | None, _about("Another name for `model`.")] = None
    token_ids: list[U32] | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    tenant: Annotated[str | None, _about("Ask about this tenant's cache.")] = None
    media: list[MediaItem] = []
    hashes: Annotated[list[Hash] | None, _about("Canonical hashes, as integers or in hex.")] = None
    block_size: Annotated[int, _about("Tokens between `hashes`.", ge=1, le=2**31)] | None = None
    length: Annotated[U32 | None, _about("Tokens in the prompt that `hashes` name.")] = None
    block_hashes: Annotated[Any, _about("Dynamo's hashes, which are refused.")] = None


class Prompt(Query, kw_only=True, forbid_unknown_fields=True):
    """A model, and either `token_ids`, or `hashes` with `block_size`. Unknown fields are refused."""


class Select(Prompt, kw_only=True):
    role: Role = "aggregated"


class Reserve(Select, kw_only=True):
    id: Annotated[Id | None, _about("By default the router makes one.")] = None
    worker: Annotated[str | None, _about("Book this worker, and choose none.")] = None
    priority: Annotated[
        int, _about("While requests wait, the highest goes first.", ge=-(2**31), le=2**31)
    ] = 0


class Drain(Struct, forbid_unknown_fields=True):
    worker: Annotated[str, _about("A worker, or an instance for all its ranks.")]
    drained: bool = True


class InstanceScores(Struct, gc=False):
    """Tokens, each the best of the instance's ranks. A tier includes the faster ones."""

    longest_matched: int
    gpu: int
    dp: Annotated[dict[str, int], _about("Tokens on the GPU, by rank.")]
    cpu: int
    disk: int


class Scores(Struct):
    """By instance: its `instance_id` if it has one, or else its name."""

    scores: Annotated[dict[str, dict[str, int]], _about("Tokens on the GPU, by instance and rank.")] = {}
    frequencies: Annotated[list[int], _about("Always empty.")] = []
    instances: dict[str, InstanceScores] = {}


class Match(Struct, gc=False):
    """Tokens that the worker would reuse: from any tier, and from each tier with the faster ones."""

    tokens: int
    gpu: int
    cpu: int
    disk: int
    remote: int
    accuracy: str


class Selection(Struct, omit_defaults=True):
    worker: str
    url: str | None
    headers: Annotated[dict[str, str], _about("They send a request to this worker's rank.")]
    cached_tokens: Annotated[int, _about("What the index says that it holds.")]
    prefill_tokens: Annotated[int, _about("The work that a reservation books.")]
    id: Annotated[str | None, _about("Of the reservation.")] = None


class Load(Struct):
    """What this router has booked on the worker."""

    requests: int
    prefill_tokens: int
    decode_tokens: int


class Worker(Struct, kw_only=True):
    """A worker's status, with its health and its load as this router sees them."""

    state: Annotated[str, _about("As in the library, or `unheard` while no bridge reports the worker.")]
    healthy: bool
    drained: bool
    asleep: bool
    load: Load
    engine_load: Annotated[
        EngineLoad | None, _about("What the engine last reported, of all who send it requests.")
    ]
    accuracy: str
    reasons: tuple[str, ...]
    engine: str
    model: str
    aliases: tuple[str, ...]
    adapters: tuple[str, ...]
    instance: str
    instance_id: int | None
    rank: int
    url: str | None
    headers: dict[str, str]
    role: str
    block_size: int
    lookahead: int
    reserve: int
    counters: dict[str, int]


class Status(Struct):
    status: str = "ok"
