"""The terms that several layers share. docs/concepts.md explains the main ones."""

from enum import IntEnum
from typing import Annotated, Final, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct

# The bridge publishes the first four. A consumer adds "shed" and "wrong_secret", and the router "unheard".
State: TypeAlias = Literal["connecting", "syncing", "live", "down", "shed", "wrong_secret", "unheard"]

# How an answer relates to the engine's own: equal, never too high, never too low, or possibly either.
Accuracy: TypeAlias = Literal["exact", "at_least", "at_most", "estimate"]

# Whether a worker serves whole requests, or one half of them in a disaggregated fleet.
Role: TypeAlias = Literal["aggregated", "prefill", "decode"]

LIVE: Final = "live"  # the only state in which a worker matches
MAY_BE_HIGH: Final[tuple[Accuracy, ...]] = ("at_most", "estimate")
MAY_BE_LOW: Final[tuple[Accuracy, ...]] = ("at_least", "estimate")


class Tier(IntEnum):
    """Where a worker keeps a block, from the fastest storage to the slowest."""

    GPU = 0
    CPU = 1
    DISK = 2
    REMOTE = 3


class TierMatch(NamedTuple):
    """The tokens of a prompt that a worker can reuse, by tier.

    Each figure counts its own tier together with the faster ones, so none is below the one before it.
    """

    gpu: int
    cpu: int
    disk: int
    remote: int


MOST_SHARED_PREFIXES: Final = 64  # in one message from a router to the others

_Requests = Annotated[int, Meta(ge=0, le=10**9)]


class EngineLoad(Struct, frozen=True):
    """What an engine reports of one rank's load, whoever sent it the requests.

    Attributes:
        running: The requests that it is computing.
        waiting: The requests in its queue.
        kv_used: The share of its KV cache that running requests use, from 0 to 1, if it says.
        capacity_tokens: The tokens that its KV cache holds, if it says.
        asleep: Whether it has been put to sleep, so that it takes requests and does not run them.
    """

    running: _Requests = 0
    waiting: _Requests = 0
    kv_used: Annotated[float, Meta(ge=0, le=1)] | None = None
    capacity_tokens: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    asleep: bool = False


# Seconds. A worker whose entries are older than the first figure is hidden, until they are within the second.
LONGEST_LAG: Final = 3.0
_RECOVERED_LAG: Final = 2.0


def is_behind(lag: float, *, was_behind: bool) -> bool:
    """Whether a worker with this lag must be hidden. The two thresholds keep it from flickering."""
    return lag > (_RECOVERED_LAG if was_behind else LONGEST_LAG)
