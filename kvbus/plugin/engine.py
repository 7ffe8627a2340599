"""What a plugin supplies for its engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.hashing import Media
from kvbus.plugin.dialect import Dialect
from kvbus.plugin.ledger import Ledger, Scope

Options = TypeVar("Options", bound=msgspec.Struct)


@dataclass(frozen=True)
class ZmqSource:
    """A publisher of topic, sequence number and payload, and the socket that replays it."""

    events: str
    replay: str | None = None
    bind: bool = False  # the engine connects, so the bridge binds
    topic: str = ""
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)  # send a request to this rank


@dataclass(frozen=True)
class PollSource:
    """A URL that answers a POST with the events since the last one."""

    events: str
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)


Source: TypeAlias = ZmqSource | PollSource


@dataclass(frozen=True)
class Deployment(Generic[Options]):
    """What a running engine says about itself."""

    options: Options  # the user's, with gaps filled in
    models: Sequence[str]  # served names, the main one first
    sources: Sequence[Source] = ()
    adapters: Sequence[str] = ()
    no_sources: str = "it publishes no KV events"  # the cause and the remedy, for when there are none


class Http(Protocol):
    """The engine's HTTP server. A route that it lacks gives None; any other failure is a KvbusError."""

    url: str

    async def text(self, path: str) -> str | None: ...
    async def json(self, path: str) -> Any: ...


class Batch(msgspec.Struct, gc=False):
    """Events of one rank that share a sequence number."""

    events: Any  # for the plugin's own translator
    rank: int | None = None
    sequence: int | None = None  # for a source with no numbers of its own; from 0 in each engine life


class RecordingHeader(msgspec.Struct):
    engine: str
    model: str
    version: str = ""
    block_size: int = 0
    about: str = ""
    origin: str = ""
    limits: str = ""
    config: dict[str, Any] = {}  # the engine's settings, as its deployer would know them


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    adapter: str | None = None
    salt: str | None = None
    media: Sequence[Media] = ()
    media_lengths: Sequence[int | None] = ()  # in tokens, one for each item


class Translator(ABC, Generic[Options]):
    """Turns one worker's events into ledger operations, with no I/O. It lasts for one engine life."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options = options
        self.ledger = ledger

    @abstractmethod
    def apply(self, events: Any) -> None:
        """Apply a batch's events. Any exception counts as a loss."""

    def configure(self, options: Options) -> None:
        """The options changed while the engine ran."""
        self.options = options

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """A request in this scope is on its way, for an engine whose events do not name scopes."""

    def save(self) -> Any:
        """What a checkpoint must keep of this translator, as values that MessagePack can hold."""
        return None

    def restore(self, saved: Any) -> None:
        """Take up what `save` gave. The ledger is already as it was then."""


class Engine(ABC, Generic[Options]):
    """One kind of engine. A plugin returns an instance from its `kvbus_engine` hook."""

    name: ClassVar[str]  # as users type it, in lower case
    options: type[Options]  # the keys of [worker.options]; each has a default
    gap_cause: ClassVar[str] = "the engine dropped them, and replay is off or no longer has them"
    dialect: ClassVar[Dialect] = Dialect()

    @abstractmethod
    async def discover(self, http: Http, options: Options) -> Deployment[Options]:
        """Ask a running engine about itself. It is asked again now and then."""

    @abstractmethod
    def decode(self, payload: bytes) -> Iterable[Batch]:
        """Split one message into batches. Any exception counts as a loss."""

    @abstractmethod
    def translator(self, options: Options, ledger: Ledger) -> Translator[Options]: ...

    def reload(self, options: Options) -> Options:
        """The options, with the present content of any file that they name. Called every second."""
        return options

    def recorded_options(self, header: RecordingHeader) -> Options:
        """The options that the deployer of a recorded engine would give."""
        return self.options()

    def demos(self) -> Sequence[Path]:
        """Recordings for `kvbus demo`."""
        return ()

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> Sequence[int | str]:
        """The hashes that the engine's events would give to this prompt's blocks."""
        raise KvbusError(f"the {self.name} plugin cannot work out native hashes; leave out --engine")
