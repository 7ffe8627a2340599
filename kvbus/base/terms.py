"""The terms that several layers share. docs/glossary.md explains them."""

from enum import IntEnum
from typing import Final, Literal, NamedTuple, TypeAlias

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


# Seconds. A worker whose entries are older than the first figure is hidden, until they are within the second.
LONGEST_LAG: Final = 3.0
_RECOVERED_LAG: Final = 2.0


def is_behind(lag: float, *, was_behind: bool) -> bool:
    """Whether a worker with this lag must be hidden. The two thresholds keep it from flickering."""
    return lag > (_RECOVERED_LAG if was_behind else LONGEST_LAG)
