"""What kvbus's simulated engine needs from a plugin in order to pass for the plugin's engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from kvbus.base.terms import EngineLoad
from kvbus.plugin.ledger import Scope


@dataclass(frozen=True)
class BlocksStored:
    """Consecutive blocks of one prompt have entered the cache.

    Attributes:
        hashes: Their native hashes, which are unsigned 64-bit integers.
        parent: The hash of the block before them, or None if they start the prompt.
        tokens: The tokens of all the blocks.
        scope: The prompt's adapter and salt.
        adapter_id: The engine's number for that adapter.
    """

    hashes: Sequence[int]
    parent: int | None
    tokens: Sequence[int]
    scope: Scope
    adapter_id: int | None


@dataclass(frozen=True)
class BlocksEvicted:
    """The blocks with these native hashes have left the cache."""

    hashes: Sequence[int]


CacheEvent: TypeAlias = BlocksStored | BlocksEvicted


@dataclass(frozen=True)
class RankState:
    """One rank's load, and the ZMQ endpoints that it has bound for its events and for their replay."""

    load: EngineLoad
    events: str
    replay: str | None


@dataclass(frozen=True)
class ServerState:
    """What a simulated engine can say about itself at one moment."""

    model: str
    adapters: Sequence[str]
    block_size: int
    ranks: Sequence[RankState]


class Imitation(ABC):
    """The parts of a simulated engine that are particular to one kind of engine. Its methods do no I/O.

    Attributes:
        pages: The paths that discovery and `Engine.load` GET.
        tokenizing_routes: For each path that gives a request's tokens, the API whose requests it takes, as
            `api_of` names them. With None, it takes both chats and completions.
        rank_header: The header in which a request names its data-parallel rank.
    """

    pages: ClassVar[tuple[str, ...]]
    tokenizing_routes: ClassVar[Mapping[str, str | None]]
    rank_header: ClassVar[str]

    @abstractmethod
    def page(self, path: str, state: ServerState) -> Any:
        """Return one of the `pages`. A string is sent as text, and anything else as JSON."""

    @abstractmethod
    def tokenized(self, path: str, tokens: Sequence[int]) -> Any:
        """Return the JSON in which one of the `tokenizing_routes` gives these tokens."""

    @abstractmethod
    def encode(self, events: Sequence[CacheEvent], rank: int, timestamp: float) -> bytes:
        """Return the payload of the message that has one step's events. `Engine.decode` must read it."""
