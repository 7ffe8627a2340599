"""The audit's result, which is the JSON of `kvbus report --bus --json`. Every count is of tokens."""

from typing import Final, Literal, TypeAlias, get_args

from msgspec import Struct, field

Waste: TypeAlias = Literal[
    "elsewhere",  # another worker held them
    "evicted",  # the fleet had evicted them a short while before
    "lost",  # they were on a worker that had restarted, left or been cleared a short while before
]
SetAside: TypeAlias = Literal[
    "snapshots",  # they were cached before the audit or the bridge could see it
    "other_tiers",  # they came from CPU memory, a disk or a remote store
    "handed_over",  # a prefill worker sent them, or a decode worker stored them
]
WASTES: Final[tuple[Waste, ...]] = get_args(Waste)
SET_ASIDE: Final[tuple[SetAside, ...]] = get_args(SetAside)


class StoredTokens(Struct, kw_only=True):
    """The tokens that came into some workers' caches.

    Attributes:
        computed_tokens: Those that the workers computed, in prompts and in answers.
        computed_again: The part of `computed_tokens` that the fleet had computed before, by cause.
        set_aside: Those that are not counted as computed.
    """

    computed_tokens: int = 0
    computed_again: dict[Waste, int] = field(default_factory=lambda: dict.fromkeys(WASTES, 0))
    set_aside: dict[SetAside, int] = field(default_factory=lambda: dict.fromkeys(SET_ASIDE, 0))


class WorkerFindings(StoredTokens, kw_only=True):
    """One worker's tokens, and what its bridge last said of it."""

    model: str
    role: str
    accuracy: str
    reasons: tuple[str, ...] = ()


class Findings(StoredTokens, kw_only=True):
    """The whole fleet's tokens.

    Attributes:
        seconds: For how long the bus was followed.
        notes: Sentences for the reader on what the figures rest on.
    """

    source: Literal["bus"] = "bus"
    seconds: float
    workers: dict[str, WorkerFindings]
    notes: list[str]
