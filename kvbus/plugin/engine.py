"""What a plugin supplies for its engine: how to find its events, decode them and translate them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import Media
from kvbus.base.terms import EngineLoad, Role
from kvbus.plugin.dialect import Dialect
from kvbus.plugin.imitation import Imitation
from kvbus.plugin.ledger import Ledger, NativeHash, Orphan, Scope
from kvbus.plugin.measuring import LiveWorker, Measurement

Options = TypeVar("Options", bound=msgspec.Struct)


@dataclass(frozen=True)
class ZmqSource:
    """A ZMQ socket on which an engine publishes events, each as a topic, a sequence number and a payload.

    Attributes:
        events: The socket's endpoint, such as "tcp://10.0.0.5:5557".
        replay: The endpoint of the engine's replay socket, which resends recent batches, if it has one.
        bind: Whether the bridge binds the endpoint, because the engine connects to it.
        topic: The topic to subscribe to. The empty one matches all.
        rank: The data-parallel rank that publishes here.
        headers: The HTTP headers that direct a request to this rank.
        assumed: Whether the endpoints are only the engine's defaults, as it does not report its own. The bridge
            never reads such an endpoint if another engine has as good a claim to it.
        doubtful: Whether something suggests that assumed endpoints are wrong, as an unusual HTTP port does. The
            worker is then `estimate`, until a request that was sent to it shows up in these events.
    """

    events: str
    replay: str | None = None
    bind: bool = False
    topic: str = ""
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    assumed: bool = field(default=False, compare=False)
    doubtful: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class PollWait:
    """A way in which an engine waits for events before it answers a poll.

    Attributes:
        idle: The seconds that a poll takes when there are no events.
        pause: The seconds to leave the engine alone after such a poll, if polling gets in its way.
        warning: What this costs, in the form "cause; remedy". The bridge logs it once, and `doctor` shows it.
    """

    idle: float
    pause: float = 0.0
    warning: str = ""


@dataclass(frozen=True)
class PollSource:
    """A URL that answers each POST with the events since the previous one.

    Attributes:
        events: The URL.
        rank: The data-parallel rank whose events it gives.
        headers: The HTTP headers that direct a request to this rank.
        wait: How this engine is expected to wait before it answers, or None if it should answer at once.
        known_waits: The ways in which any release of the engine waits. The bridge goes by the one whose `idle`
            is nearest to the time that an empty answer takes.
        health: A path on the engine's server that is harmless to GET. While a poll is overdue, the worker is
            `down` if this gets no answer.
    """

    events: str
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    wait: PollWait | None = None
    known_waits: Sequence[PollWait] = ()
    health: str | None = None


@dataclass(frozen=True)
class TapSource:
    """The socket of a tap inside the engine, which sends a snapshot and then events. `find_taps` makes these.

    Attributes:
        events: The socket's endpoint.
        identity: Tells this tap from any other that may come to have its port.
        encrypted: Whether it admits only readers that have the fleet's secret. If not, it is on loopback.
        rank: The data-parallel rank that it is in.
        headers: The HTTP headers that direct a request to this rank.
        secret: The fleet's secret. The bridge fills it in.
    """

    events: str
    identity: str
    encrypted: bool = False
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    secret: bytes = field(default=b"", repr=False)


Source: TypeAlias = ZmqSource | PollSource | TapSource


@dataclass(frozen=True)
class Deployment(Generic[Options]):
    """What a running engine reports about itself. `Engine.discover` returns it.

    Attributes:
        options: The user's options, with whatever the engine could tell filled in.
        models: The names under which it serves its model, the main one first.
        sources: Where to read its events.
        adapters: The names of its LoRA adapters.
        no_sources: The message to show if `sources` is empty, in the form "cause; remedy".
        role: "aggregated", "prefill" or "decode", if the engine tells. A `role` in the config overrides it.
        taps: The tap in each rank, from `find_taps`. If they all answer, the bridge reads them and not `sources`.
        tap_options: The options to use then, if they differ from `options`.
        tap_problem: Why the engine's tap cannot be used, if it has one, in the form "cause; remedy".
        context_length: The most tokens of a prompt and its output, or 0 if the engine does not tell.
    """

    options: Options
    models: Sequence[str]
    sources: Sequence[Source] = ()
    adapters: Sequence[str] = ()
    no_sources: str = "it publishes no KV events"
    role: Role | None = None
    taps: Sequence[TapSource] = ()
    tap_options: Options | None = None
    tap_problem: str = ""
    context_length: int = 0


class Http(Protocol):
    """A client for the engine's HTTP server, which `Engine.discover` is given.

    Attributes:
        url: The server's root URL.
    """

    url: str

    async def text(self, path: str) -> str | None:
        """GET `path`, and return the body as text, or None if the server has no such route.

        Raises:
            KvbusError: The request failed in any other way.
        """

    async def json(self, path: str) -> Any:
        """As `text`, but return the body decoded as JSON. A body that is not JSON raises KvbusError."""


class Batch(msgspec.Struct, gc=False):
    """The events of one rank that share a sequence number. `Engine.decode` returns these.

    Attributes:
        events: Any value. The bridge passes it unchanged to `Translator.apply`.
        rank: The data-parallel rank, or None for the rank of the source that it came from.
        sequence: The batch's number, counted from 0 each time the engine starts. None takes the number of the
            ZMQ message. A polled source has no such number, so its batches must set this.
        timestamp: When the engine made the batch, in seconds by its own clock, if the message says. With it,
            the bridge notices a link that is too slow. The engine's clock need not agree with the bridge's.
    """

    events: Any
    rank: int | None = None
    sequence: int | None = None
    timestamp: float | None = None


class RecordingHeader(msgspec.Struct):
    """The first line of a recording of an engine's events.

    Attributes:
        engine: The name of the engine's plugin.
        model: The model that the engine served.
        version: The engine's version.
        block_size: The tokens in one of the engine's cache blocks, or 0 if that was not recorded.
        about: What the recording shows, for a person to read. So are the next two.
        origin: How the recording was made.
        limits: What the recording cannot show.
        config: The engine's settings, as the person who deployed it would know them.
        options: The plugin's options. If they are given, `Engine.recorded_options` is not asked.
    """

    engine: str
    model: str
    version: str = ""
    block_size: int = 0
    about: str = ""
    origin: str = ""
    limits: str = ""
    config: dict[str, Any] = {}
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Prompt:
    """A prompt for `Engine.native_hashes` or `Translator.native_chains` to hash.

    Attributes:
        tokens: Its token ids.
        adapter: The name of its LoRA adapter, if any.
        salt: Its cache salt, if any.
        media: Its images and other media items.
        media_lengths: The length in tokens of each media item, or None where that is unknown.
    """

    tokens: Sequence[int]
    adapter: str | None = None
    salt: str | None = None
    media: Sequence[Media] = ()
    media_lengths: Sequence[int | None] = ()


class Translator(ABC, Generic[Options]):
    """Turns one worker's events into operations on its `Ledger`, with no I/O.

    The bridge makes a new translator and a new ledger whenever the engine restarts.

    Args:
        options: The plugin's options for this engine. They are kept as `self.options`.
        ledger: The worker's ledger. It is kept as `self.ledger`.
    """

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options = options
        self.ledger = ledger

    @abstractmethod
    def apply(self, events: Any) -> None:
        """Apply the `events` of one `Batch` to the ledger. The bridge calls this in sequence order.

        If this raises any exception, the bridge treats the events as lost: see `Ledger.lost`.
        """

    def configure(self, options: Options) -> None:
        """Take new `options`, which have changed while the engine is running."""
        self.options = options

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Note the adapter and salt of a request that a router in this process is about to send.

        Override this if the engine's events do not name adapters or salts, so that they have to be inferred.

        Args:
            scope: The request's adapter and salt.
            adapter_id: The engine's number for that adapter, if the request gave one.
        """

    def notice(self, notice: str) -> None:
        """Take one of the `Dialect.notices` of a request that is about to be sent to this worker."""

    def native_chains(self, prompt: Prompt, orphan: Orphan) -> Mapping[Hashable, Iterable[NativeHash]]:
        """Return the native hashes that the engine may have given to the whole blocks of `prompt`, in order.

        A bridge that started late asks this for prompts that it knows, in order to find the parent of `orphan`.
        A wrong guess does no harm, as a chain is used only if it has that parent. Return generators, since the
        bridge computes only as much as it needs and has time for. Leave out a prompt whose adapter or salt the
        engine's hash does not cover.

        Returns:
            A chain for each way in which the engine may hash, the likeliest first. Each key names that way, and
            together with the prompt and the orphan's sizes it must decide the hashes.
        """
        return {}

    def save(self) -> Any:
        """Return the translator's own state for a checkpoint, as values that MessagePack can encode."""
        return None

    def restore(self, saved: Any) -> None:
        """Take back the state that `save` returned. The ledger has already been restored.

        If this raises any exception, the bridge does not use the checkpoint.
        """


class Engine(ABC, Generic[Options]):
    """Support for one kind of engine. A plugin returns an instance from its `kvbus_engine` hook.

    Attributes:
        name: The name that users type, in lower case.
        options: A `msgspec.Struct` class with the keys of `[worker.options]`. Each needs a default.
        gap_cause: The likely cause of lost events, which is shown in the worker's status.
        dialect: How the router's proxy talks to this engine over HTTP.
        imitation: How kvbus's simulated engine passes for this one, if it can.
        checkpoint_ignores: The options that may change without making a checkpoint's blocks unusable. The
            translator must apply them again in `restore`. List every option that a later version of a plugin
            adds, so that the earlier version's checkpoints stay usable.
    """

    name: ClassVar[str]
    options: type[Options]
    gap_cause: ClassVar[str] = "the engine dropped them, and replay is off or no longer has them"
    dialect: ClassVar[Dialect] = Dialect()
    imitation: ClassVar[Imitation | None] = None
    checkpoint_ignores: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    async def discover(self, http: Http, options: Options) -> Deployment[Options]:
        """Ask a running engine for its models, adapters and event sources. The bridge repeats this regularly.

        Args:
            http: A client for the engine's HTTP server.
            options: The options that the user gave.

        Raises:
            KvbusError: The server is not this kind of engine, or cannot be used. Give the cause and the
                remedy.
        """

    @abstractmethod
    def decode(self, payload: bytes) -> Iterable[Batch]:
        """Decode `payload`, one message from a source, into its batches.

        If this raises any exception, the bridge treats the message's events as lost.
        """

    def decode_run(self, payloads: Sequence[bytes]) -> Sequence[Batch]:
        """Decode `payloads`, consecutive ZMQ messages that have arrived together and have one batch each.

        Override this only for speed. It may join batches of one rank, if their effect stays the same, and a joined
        batch has the last timestamp. If it raises any exception, the bridge calls `decode` for each message.
        """
        return [batch for (batch,) in map(self.decode, payloads)]

    @abstractmethod
    def translator(self, options: Options, ledger: Ledger) -> Translator[Options]:
        """Return a new translator with these `options`, which writes to one worker's empty `ledger`."""

    async def recognizes(self, http: Http) -> bool:
        """Return whether the server is of this engine, for a URL that is given without the engine's name.

        It may be any engine's, so GET only routes that are harmless on all. A KvbusError from `http` may pass through.
        """
        return False

    async def load(self, http: Http) -> Mapping[int, EngineLoad]:
        """Ask a running engine for each rank's load, by the rank's number. The bridge calls this every second.

        A single entry is taken for the whole engine's load. With none, which is the default, the bridge asks
        only now and then. A KvbusError from `http` may pass through.
        """
        return {}

    def reload(self, options: Options) -> Options:
        """Return `options`, updated from any file that they name. The bridge calls this every second.

        A change reaches `Translator.configure`. Raise KvbusError if a file cannot be used.
        """
        return options

    def recorded_options(self, header: RecordingHeader) -> Options:
        """Return the options with which to play back the recording that has this `header`.

        They should be those that the person who deployed the recorded engine would have given.
        """
        return self.options()

    def discover_recorded(self, header: RecordingHeader, options: Options) -> Options:
        """Return `options`, with what `discover` would have learned from the engine that `header` describes."""
        return options

    async def measure(self, worker: LiveWorker) -> Sequence[Measurement]:
        """Find the engine's rules that its events do not show, for `kvbus doctor --probe`.

        Send `worker` a few short prompts, and return a measurement for each rule that explains a difference
        between the predicted hits and the reported ones. A KvbusError from `worker.serve` may pass through.
        """
        return ()

    def demos(self) -> Sequence[Path]:
        """Return the paths of the recordings that `kvbus demo` may play."""
        return ()

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> Sequence[int | str]:
        """Return the hashes that the engine's own events would give to a prompt's blocks, for `kvbus hash`.

        Args:
            prompt: The prompt to hash.
            block_size: The tokens in each block.
            options: The plugin's options.

        Raises:
            KvbusError: The plugin cannot compute these hashes, which is the default.
        """
        raise KvbusError(f"the {self.name} plugin cannot work out native hashes; leave out --engine")
