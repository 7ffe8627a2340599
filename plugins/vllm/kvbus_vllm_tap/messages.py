"""The payloads that the tap sends. A snapshot and the live batches are made of the same events.

A block's hash is the last 8 bytes of vLLM's. Hashes are packed one after another, and so are tokens, as 32-bit
integers in little-endian order.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec

HASH_BYTES = 8
TOKEN_BYTES = 4

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**30)]
TierName: TypeAlias = Literal["gpu", "cpu", "disk"]
GroupKind: TypeAlias = Literal["full", "window", "draft_window", "chunked", "mamba"]


class Group(msgspec.Struct, frozen=True):
    """A cache group that takes part in a hit. `reach` is its window or its attention chunk, in tokens."""

    number: _Count
    kind: GroupKind
    block_size: _Size
    reach: _Count = 0


class Connector(msgspec.Struct, frozen=True):
    """A KV connector that can add to the GPU's hit.

    Attributes:
        name: That of its class.
        is_followed: Whether the tap reports the blocks of its first tier.
        blocks_per_chunk: How many blocks of a group it stores and loads as one.
        windows: For each group of which it needs only the latest blocks, how many. Empty if it does not say.
        has_other_tiers: Whether it also loads from files or from other machines.
    """

    name: str
    is_followed: bool = False
    blocks_per_chunk: _Size = 1
    windows: dict[_Count, _Size] = {}
    has_other_tiers: bool = False


class Rules(msgspec.Struct, frozen=True):
    """How the engine finds a hit.

    Attributes:
        hash_size: The tokens between vLLM's hashes. Every group's block size is a multiple of it.
        lookahead: The tokens after a block that its hash covers too.
        reserve: The tokens at a prompt's end that the scheduler keeps out of a hit.
        minimum_hit: The scheduler drops a hit of this many tokens or fewer.
        drops_last_block: Whether it gives up the last block that matches, as with EAGLE before 0.35.
        hits_inside_blocks: Whether a hit can end between block boundaries.
        caps_hits: Whether a hit also depends on auxiliary outputs that are stored elsewhere.
    """

    groups: tuple[Group, ...]
    hash_size: _Size
    lookahead: _Count = 0
    reserve: _Count = 1
    minimum_hit: _Count = 0
    drops_last_block: bool = False
    hits_inside_blocks: bool = False
    caps_hits: bool = False
    connectors: tuple[Connector, ...] = ()


class Named(msgspec.Struct, array_like=True, gc=False, tag="named"):
    """These consecutive hashes, one for every `Rules.hash_size` tokens, stand for these tokens and their lookahead.

    `parent` is the hash before them, or is empty at a prompt's start. `media` has the id of each item that starts
    in the tokens, with its offset in them. `is_opaque` says that the hashes also cover prompt embeddings.
    """

    parent: bytes
    hashes: bytes
    tokens: bytes
    adapter: str | None
    salt: bytes | None
    media: list[tuple[str, _Count]]
    is_opaque: bool


class Held(msgspec.Struct, array_like=True, gc=False, tag="held"):
    """The group now has these blocks in this tier.

    The GPU's copies are not counted. An offload tier's are, because chunks that end differently may share blocks.
    """

    tier: TierName
    group: _Count
    hashes: bytes


class Evicted(msgspec.Struct, array_like=True, gc=False, tag="evicted"):
    """These blocks have left this tier: their last copy on the GPU, or one copy elsewhere."""

    tier: TierName
    group: _Count
    hashes: bytes


class Cleared(msgspec.Struct, array_like=True, tag="cleared"):
    tier: TierName


class Unnamed(msgspec.Struct, array_like=True, tag="unnamed"):
    """An offload tier has stored a block whose tokens the tap does not know."""


class Begun(msgspec.Struct, array_like=True, tag="begun"):
    """The first event of a snapshot. Its time tells it from that of any other snapshot in a recording."""

    rules: Rules
    taken_at: float


Event: TypeAlias = Begun | Named | Held | Evicted | Cleared | Unnamed


class TapBatch(msgspec.Struct, gc=False):
    """This is a map, and vLLM's own batches are arrays. The parts of a snapshot have no timestamp."""

    events: list[Event]
    timestamp: float | None = None
