"""The stream's messages. Their docstrings and descriptions become the JSON Schemas."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, TypeAlias

from msgspec import Meta, Struct

from kvbus.base.terms import MOST_SHARED_PREFIXES, EngineLoad

if TYPE_CHECKING:
    from kvbus.base.terms import Accuracy, Role, State
else:
    # A later bridge may publish a value that this release has not heard of, so the decoder takes any string.
    Accuracy = Role = State = str


def _about(text: str, **limits: Any) -> Meta:
    return Meta(description=text, **limits)


MOST_VERDICTS: Final = 256  # in one message

Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=0, le=2**31)]
Hashes = Annotated[bytes, _about("Canonical hashes, 8 little-endian bytes each.")]
Marks = Annotated[
    bytes,
    _about(
        "One byte for each hash. 0: removed. 1 to 4: resumable from gpu, cpu, disk or remote. "
        "5: resumable only further on. 8 is added for a prompt's first block."
    ),
]
Digest = Annotated[bytes, _about("A checksum of all entries, in any order, as 8 little-endian bytes.")]

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Sent = Annotated[
    Seconds | None, _about("When this was true at the bridge, in seconds by a steady clock of its own.")
]
Lag = Annotated[Seconds, _about("The seconds by which the bridge was then behind the engine.")]
Nonce = Annotated[Count, _about("Chosen by the consumer, to tell which ping a pong answers.")]


class Description(Struct, frozen=True, kw_only=True):
    """What a router needs to know about a worker."""

    engine: str
    model: Annotated[str, _about("The model's name in the canonical hash.")]
    fingerprint: Annotated[str, _about("Identifies the bridge's hash secret, in hex.")]
    state: Annotated[State, _about("connecting, syncing, live or down. Only a live worker matches.")]
    accuracy: Annotated[Accuracy, _about("exact, at_least, at_most or estimate.")]
    block_size: Annotated[Size, _about("Tokens between entries; 0 until the engine has stored a block.")]
    lookahead: Annotated[Size, _about("The prefix of n tokens is published as hash(n + lookahead).")] = 0
    reserve: Annotated[Size, _about("A prefix of n counts only in a prompt of n + reserve or more.")] = 1
    reasons: Annotated[tuple[str, ...], _about("Why the accuracy is not exact.")] = ()
    aliases: Annotated[tuple[str, ...], _about("The engine's own names for the model.")] = ()
    adapters: tuple[str, ...] = ()
    instance: Annotated[str, _about("The running engine that this worker is a rank of.")] = ""
    instance_id: Annotated[int | None, _about("The instance's number, for clients that need one.")] = None
    rank: int = 0
    url: Annotated[str | None, _about("Where to send requests.")] = None
    headers: Annotated[dict[str, str], _about("HTTP headers that send a request to this rank.")] = {}
    role: Annotated[Role, _about("aggregated, prefill or decode.")] = "aggregated"
    whole_prompts: Annotated[
        bool, _about("A prompt that ends on an entry of a tier below the GPU matches all but its last block.")
    ] = False
    drained: Annotated[bool, _about("An operator has asked that it be sent no new requests.")] = False
    asleep: Annotated[bool, _about("Its engine takes requests and does not run them, so send it none.")] = (
        False
    )
    hand_off: Annotated[
        dict[str, str | int | float], _about("What its engine's plugin needs to hand its prefills off.")
    ] = {}
    release: Annotated[str, _about("The engine's version, if it is known.")] = ""
    hints: Annotated[
        tuple[str, ...], _about("The fields to drop from a client's request. A dot leads into an object.")
    ] = ()
    context_length: Annotated[
        int, _about("The most tokens of a prompt and its output, if that is known.")
    ] = 0


class _WorkerMessage(Struct, tag=str.lower, omit_defaults=True, gc=False):
    worker: str
    epoch: Annotated[
        Count, _about("One life of the worker's ledger. It starts empty, and later ones are higher.")
    ]
    sequence: Annotated[Count, _about("The number of updates so far in this epoch.")]


class Update(_WorkerMessage):
    """Entries that are set or removed, in order. The first update of an epoch has a description."""

    hashes: Hashes
    marks: Marks
    description: Annotated[Description | None, _about("Present only if the description has changed.")] = None
    sent: Sent = None
    lag: Lag = 0.0


class Heartbeat(_WorkerMessage):
    """The worker's description, and the count and digest of its entries, as of `sequence`."""

    count: Count
    digest: Digest
    description: Description
    timeout: Annotated[float, _about("Seconds of silence after which to drop the worker.", gt=0, le=3600)]
    counters: dict[str, int] = {}
    sent: Sent = None
    lag: Lag = 0.0
    load: Annotated[EngineLoad | None, _about("The engine's latest report, unless that is old.")] = None
    load_at: Annotated[Seconds, _about("When the bridge asked for that report, by the clock of `sent`.")] = (
        0.0
    )
    challenge: Annotated[bytes, _about("What a proof must sign. Only a bridge with a secret has one.")] = b""


class Snapshot(_WorkerMessage):
    """One page of the worker's entries as of `sequence`."""

    count: Annotated[Count, _about("Entries in all pages.")]
    digest: Digest
    description: Description
    offset: Annotated[Count, _about("Entries in earlier pages.")]
    hashes: Hashes
    marks: Marks
    sent: Sent = None
    lag: Lag = 0.0


class Goodbye(_WorkerMessage):
    """The bridge no longer publishes this worker."""

    gone: Annotated[bool, _about("Its Pod has left the pool, so it must be sent no more requests.")] = False


class ModelRewrite(Struct, frozen=True):
    """A rule by which a picker changes the model that a request asks for."""

    names: Annotated[
        tuple[str, ...], _about("The names to change. With none, it is for any that no rule names.")
    ]
    targets: Annotated[
        tuple[tuple[str, Annotated[int, Meta(ge=1, le=2**31)]], ...],
        _about("Each new name, with its weight.", min_length=1),
    ]


class Pool(Struct, frozen=True, omit_defaults=True):
    """Engines that come and go: those of an InferencePool, a label selector or a DNS name."""

    name: str
    models: Annotated[
        dict[str, str], _about("The model for each name or adapter that it serves, or last served.")
    ] = {}
    rewrites: Annotated[tuple[ModelRewrite, ...], _about("In their order of precedence.")] = ()
    objectives: Annotated[
        dict[str, int], _about("The priority of each InferenceObjective, by its name.")
    ] = {}


class Pools(_WorkerMessage):
    """All the bridge's pools, even those that have no worker now. Its `worker` is empty."""

    pools: list[Pool]


class Fetch(_WorkerMessage):
    """Asks for a page of a snapshot. With offset 0, any snapshot as of `sequence` or later will do."""

    offset: Count


class Reset(_WorkerMessage):
    """Asks the bridge to clear the worker, or one adapter's blocks. It answers with a heartbeat."""

    adapter: str | None = None
    wants_outcome: Annotated[bool, _about("Whether to send an outcome after the heartbeat.")] = False


class Drain(_WorkerMessage):
    """Asks the bridge to set `drained` in the worker's description. It answers with an outcome."""

    drained: bool


class Outcome(_WorkerMessage):
    """How a drain or a reset went. Without this, a reset shows only as a rise in the counter `resets`."""

    error: Annotated[str, _about("Why it was refused or may not last. Empty if it succeeded.")] = ""
    warning: str = ""


class Booked(_WorkerMessage):
    """What one router has booked on the worker. The bridge passes it on to the stream, for other routers."""

    router: Annotated[Count, _about("A random number that the router chose when it started.")]
    requests: Annotated[int, Meta(ge=0, le=10**9)]
    prefill_tokens: Annotated[int, Meta(ge=0, le=10**15)]
    decode_tokens: Annotated[int, Meta(ge=0, le=10**15)]
    prefixes: Annotated[
        Sequence[tuple[Count, Size]],
        _about(
            "The key and length of conversations just sent there: a canonical hash, or a keyed digest.",
            max_length=MOST_SHARED_PREFIXES,
        ),
    ] = ()
    segments: Annotated[
        Sequence[tuple[Count, Size]],
        _about(
            "While caches are short of space, the first hash and length of each piece of the latest prompts there.",
            max_length=1024,
        ),
    ] = ()


class Verdict(Struct, frozen=True, array_like=True, gc=False):
    """One request's predicted hit beside the one that the engine reported, in tokens."""

    prompt_tokens: Size
    predicted: Size
    reported: Size
    tier: Annotated[
        int, _about("The slowest that the prediction needed: 0 for gpu, up to 3 for remote.", ge=0, le=3)
    ]

    def whole_blocks(self, block_size: int) -> int:
        """The reported hit as the index would give it. Some engines count part of a block, or a whole prompt."""
        return max(min(self.reported, self.prompt_tokens - 1), 0) // block_size * block_size

    def errs(self, block_size: int) -> Literal["high", "low"] | None:
        """The direction in which the prediction was wrong, if it was."""
        if self.reported < self.predicted:
            return "high"
        return "low" if self.whole_blocks(block_size) > self.predicted else None


class Verdicts(_WorkerMessage):
    """How a router's latest predictions compared with the engine's hits. It leaves out any that may be a race."""

    verdicts: Annotated[list[Verdict], Meta(max_length=MOST_VERDICTS)]


class Notice(_WorkerMessage):
    """A router has sent the worker a request that changes what its engine's events mean."""

    notices: Annotated[
        list[Annotated[str, Meta(max_length=64)]],
        _about("Names that the engine's plugin defines.", max_length=16),
    ]


class Ping(_WorkerMessage):
    """Asks for the bridge's time. Any of its workers may be named."""

    nonce: Nonce


class Pong(_WorkerMessage):
    """Answers a ping, and repeats its fields."""

    nonce: Nonce
    sent: Annotated[Seconds, _about("The time by the clock of the bridge's other messages.")]


Message: TypeAlias = (
    Update
    | Heartbeat
    | Snapshot
    | Goodbye
    | Pools
    | Fetch
    | Reset
    | Drain
    | Outcome
    | Booked
    | Verdicts
    | Notice
    | Ping
    | Pong
)
