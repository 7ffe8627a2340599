"""What the bridge and the tools need from each kind of source."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.sources.evidence import Evidence
from kvbus.plugin import Source
from kvbus.upstream.engine_http import EngineHttp

SourceKind = TypeVar("SourceKind", bound=Source)


class SourceReader(Protocol):
    """Reads a source into a feed for the bridge, and reconnects for as long as it is open."""

    feed: Feed

    def tick(self, now: float) -> None:
        """Called several times a second."""

    def close(self) -> None: ...


class Capture(ABC):
    """Hands over a source's raw messages, for `kvbus record` and `kvbus doctor`.

    It starts with the messages that the engine can still replay, and goes on with the live ones. Unlike a
    `SourceReader`, it neither repairs gaps nor reconnects.
    """

    def __init__(self) -> None:
        self.connected = asyncio.Event()
        self.caught_up = asyncio.Event()  # set once only live messages remain
        self.replay_answered = False
        self.cost_warning = ""  # as `Transport.cost_warning`, but learnt from how the engine answers
        self.topics: set[bytes] = set()  # those that the engine has used, whether or not they were wanted

    @abstractmethod
    async def run(self) -> None:
        """Run until cancelled. A broken connection is a KvbusError, as messages may have been missed."""


class Transport(ABC, Generic[SourceKind]):
    """Opens one source, and answers the questions that depend on its kind."""

    def __init__(self, source: SourceKind) -> None:
        self.source = source

    @property
    def read_warning(self) -> str | None:
        """What to tell someone before reading this source, if that would harm a running bridge."""
        return None

    @property
    def cost_warning(self) -> str:
        """What reading this source is expected to cost, as "cause; remedy", or "" if nothing."""
        return ""

    @property
    def evidence(self) -> Evidence:
        """How sure the plugin is that a source which it discovered is the engine's."""
        return Evidence.REPORTED

    def without(self, is_taken: Callable[[str], bool]) -> SourceKind:
        """The source, less those of its optional endpoints that are taken."""
        return self.source

    async def checked(self) -> SourceKind:
        """A discovered source, with whatever the engine's report left open settled by trying it."""
        return self.source

    @property
    def descriptors(self) -> int:
        """How many file descriptors a reader of this source keeps open."""
        return 1

    @abstractmethod
    def endpoints(self) -> list[tuple[str, str]]:
        """Each address that the source uses, with its topic. No two sources may share such a pair."""

    @abstractmethod
    def with_addresses(self, change: Callable[[str], str]) -> SourceKind:
        """A copy of the source, with `change` applied to each of its addresses."""

    @abstractmethod
    def open_reader(
        self, publisher: Publisher, profile: Profile, identity: RankIdentity, http: EngineHttp
    ) -> SourceReader:
        """Add a worker to `publisher` and start reading its events. An unusable source is a KvbusError."""

    @abstractmethod
    def capture(self, http: EngineHttp, on_message: Callable[[list[bytes]], None]) -> Capture:
        """A capture that will call `on_message` with the frames of each message."""

    @abstractmethod
    def deliver(self, frames: list[bytes], feed: Feed, now: float) -> None:
        """Give a feed a message that came from `capture`."""
