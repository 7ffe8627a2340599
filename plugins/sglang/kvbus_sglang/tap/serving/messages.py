"""What the tap sends. Recordings store these, so fields may only be added, with defaults.

Hashes are packed as 64-bit and tokens as 32-bit unsigned integers, in little-endian order.
"""

from typing import Literal

import msgspec

Pool = Literal["full", "window", "state"]
Tier = Literal["gpu", "cpu"]


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """How the engine finds a hit. This starts each snapshot, and is sent again if it changes.

    Attributes:
        page: The tokens in a page.
        lookahead: The tokens after a page that must match too, as with EAGLE.
        window: The tokens at a hit's end that need their window KV, or 0.
        state: Whether a hit's last page needs a checkpoint of recurrent state.
        pools_off: Why the tap cannot follow the window KV or the state, if the model has either and it cannot.
        least_host_load: The engine skips a load of fewer tokens from the host.
        has_storage: Whether it also loads prefixes from a storage backend or an external cache.
        adapters: The `Named.key` of each loaded adapter's prompts, by the adapter's name.
    """

    page: int
    lookahead: int = 0
    window: int = 0
    state: bool = False
    pools_off: str | None = None
    least_host_load: int = 0
    has_storage: bool = False
    adapters: dict[str, int] = {}


class Named(msgspec.Struct, tag=True, array_like=True, gc=False):
    """The tokens of consecutive pages, followed by the last page's lookahead.

    Attributes:
        key: A digest of the prompt's `extra_key`, which includes its adapter's id, or 0 if it has none.
        salt: The salt that the engine gave the prompt.
    """

    hashes: bytes
    tokens: bytes
    parent: int | None
    key: int = 0
    salt: str | None = None


class Held(msgspec.Struct, tag=True, array_like=True, gc=False):
    """Pages that a pool has gained. Copies are counted, except in the full pool, which has one at most."""

    hashes: bytes
    pool: Pool
    tier: Tier


class Evicted(msgspec.Struct, tag=True, array_like=True, gc=False):
    hashes: bytes
    pool: Pool
    tier: Tier


class Cleared(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


Change = Named | Held | Evicted | Cleared


class TapBatch(msgspec.Struct, gc=False):
    """A map, which tells it from SGLang's own batches, as those are arrays."""

    changes: list[Change]
    rules: Rules | None = None
    timestamp: float | None = None
