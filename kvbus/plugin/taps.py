"""Finds an engine's taps from its URL, by the listing that they add to its HTTP server."""

from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.plugin.engine import Http, TapSource
from kvbus.tap import protocol


class _ListedRank(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    off: Annotated[str, msgspec.Meta(max_length=1024)] | None = None
    identity: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, lt=2**16)] = 0
    encrypted: bool = False
    host: Annotated[str, msgspec.Meta(pattern=r"^[\w.:-]+$")] | None = None


@dataclass(frozen=True)
class TapListing:
    """What an engine says about its taps.

    Attributes:
        sources: One for each rank, or none if `problem` is set. They are the `Deployment.taps`.
        problem: Why they cannot be used, as "cause; remedy", or "". It is the `Deployment.tap_problem`.
        ranks: Each rank's entry as the tap gave it, with any keys of the plugin's own.
    """

    sources: tuple[TapSource, ...] = ()
    problem: str = ""
    ranks: tuple[dict[str, Any], ...] = ()


async def find_taps(http: Http, rank_header: str | None = None) -> TapListing:
    """Ask the engine for its taps. The listing is empty if it has none.

    Args:
        http: The client that `Engine.discover` was given.
        rank_header: The header in which a request names its rank, by its place in the listing, if there are several.
    """
    try:
        listing = await http.json(protocol.LISTING_PATH)
    except KvbusError:  # a proxy may refuse the paths that it does not know
        return TapListing()
    return taps_in(listing, http.url, rank_header)


def taps_in(listing: Any, url: str, rank_header: str | None = None) -> TapListing:
    """As `find_taps`, for an engine at `url` that gives its `listing` in the answer to another route."""
    if not isinstance(listing, dict) or "protocol" not in listing:
        return TapListing()
    if listing["protocol"] != protocol.VERSION:
        return TapListing(
            problem="its kvbus tap is of another version than this bridge; install the same version on both"
        )
    ranks = msgspec.convert(listing["ranks"], list[_ListedRank])
    if not ranks:
        raise KvbusError(
            "its kvbus tap has not heard from the engine's core yet; wait, or see the engine's log"
        )
    entries = tuple(listing["ranks"])
    if off := next((rank.off for rank in ranks if rank.off), None):
        problem = (
            f"its kvbus tap is off, as {off}; upgrade the plugin or mend that, and restart the engine, "
            "or turn on the engine's own KV events"
        )
        return TapListing(problem=problem, ranks=entries)
    sources = tuple(
        TapSource(
            events=_endpoint(rank, url),
            identity=rank.identity,
            encrypted=rank.encrypted,
            rank=rank.rank,
            headers={rank_header: str(place)} if rank_header and len(ranks) > 1 else {},
        )
        for place, rank in enumerate(ranks)
    )
    return TapListing(sources, ranks=entries)


def _endpoint(rank: _ListedRank, url: str) -> str:
    host = (rank.host or urlsplit(url).hostname or "") if rank.encrypted else "127.0.0.1"
    return f"tcp://[{host}]:{rank.port}" if ":" in host else f"tcp://{host}:{rank.port}"
