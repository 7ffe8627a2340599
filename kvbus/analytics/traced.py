"""What a router adds to each line of its trace, for `kvbus replay` and `kvbus report`. Users store these names."""

from typing import Annotated

from msgspec import Meta, Struct

from kvbus.analytics.causes.account import Account

_Count = Annotated[int, Meta(ge=0, le=2**53)]


class FleetShape(Struct, frozen=True, omit_defaults=True):
    """The workers that took requests at the time. A size is 0 if it was not known.

    Attributes:
        workers: Those that serve whole requests.
        block_size: The commonest among them.
        cache_tokens: The mean size of a worker's cache, leaving out decode workers.
    """

    workers: _Count = 0
    prefill_workers: _Count = 0
    decode_workers: _Count = 0
    block_size: _Count = 0
    cache_tokens: _Count = 0


class Recorded(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A line's `recorded` object.

    Attributes:
        router: A random name for one run of a router.
        key: Names the key of the line's hashes. Lines with different keys share no prefix.
        worker: The worker that computed the prompt.
    """

    router: str
    key: str
    fleet: FleetShape
    worker: str
    account: Account
    queue_seconds: Annotated[float, Meta(ge=0)] = 0.0
    wait_reason: str | None = None
