"""What bridges have said of their pools. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbus.stream.messages import Pool

_MOST_POOLS = 8192
_KEPT_BRIDGES = 8  # of those that have published one pool
_LONGEST_SILENCE = 3.0  # seconds, after which a bridge is not known to run


class HeardPool(NamedTuple):
    pool: Pool
    bridges: tuple[str, ...]  # the one that publishes it comes first; on NATS, each restart gives a new name
    heard_at: float


class HeardPools:
    """A pool outlasts its bridge, as its engines do. One thread calls `take`, and any may read `by_name`."""

    def __init__(self) -> None:
        self.by_name: dict[str, HeardPool] = {}  # replaced on any change

    def take(self, bridge: str, pools: Sequence[Pool], now: float) -> None:
        """`pools` are all that this bridge has."""
        kept = {name: heard for name, heard in self.by_name.items() if heard.bridges[0] != bridge}
        for pool in pools:
            earlier = self.by_name[pool.name].bridges if pool.name in self.by_name else ()
            kept[pool.name] = HeardPool(pool, tuple(dict.fromkeys((bridge, *earlier)))[:_KEPT_BRIDGES], now)
        self.by_name = dict(list(kept.items())[-_MOST_POOLS:])

    def running_bridges(self, now: float) -> set[str]:
        """The bridges that are known to run even if they report no worker, and those that they have replaced."""
        fresh = (heard for heard in self.by_name.values() if now - heard.heard_at < _LONGEST_SILENCE)
        return {bridge for heard in fresh for bridge in heard.bridges}
