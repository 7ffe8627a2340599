"""What V1's `mm_keys` say about where media items are.

A key gives the offset within its item of the block's first token of it, so 0 where the item starts. Where
in the block that is follows only from the next block's key, if the item goes on into it. Even that misleads
if there is text inside the item, as between the frames of a video, because the offset does not count the text.
"""

import re
from collections.abc import Sequence

from kvbus.plugin import Media, Tokens
from kvbus_trtllm.events import StoredBlock
from kvbus_trtllm.v1_hash import MediaKeys

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


def hashed_keys(block: StoredBlock) -> MediaKeys | None:
    """Return the block's keys as the engine hashes them, or None if a client's UUID replaces a digest."""
    keys = []
    for key in block.mm_keys or ():
        if not (key.hash and _DIGEST.fullmatch(key.hash)) or (key.start_offset or 0) < 0:
            return None
        keys.append((bytes.fromhex(key.hash), key.start_offset or 0))
    return keys


def place(blocks: Sequence[StoredBlock], whole: int, size: int) -> tuple[list[Media], int | None]:
    """Find the items that start in the first `whole` blocks.

    The search stops at a block with an item whose position is unknown, and that block's number is returned too.
    """
    media: list[Media] = []
    for number, block in enumerate(blocks[:whole]):
        starts = [key for key in block.mm_keys or () if not (key.hash and (key.start_offset or 0) > 0)]
        if not starts:
            continue
        following = blocks[number + 1].mm_keys if number + 1 < len(blocks) else None
        is_split = sum(key.hash == starts[0].hash for key in block.mm_keys or ()) > 1
        if len(starts) > 1 or is_split or not following:
            return media, number
        item, into = following[0].hash, following[0].start_offset or 0
        if not item or (item, 0) != (starts[0].hash, starts[0].start_offset) or not 0 < into <= size:
            return media, number
        media.append(Media(item, (number + 1) * size - into))
    return media, None


def is_certain(item: Media, tokens: Tokens, size: int) -> bool:
    """Whether the item fills the rest of its first block, so that `place` cannot have been misled by text."""
    into_block = item.offset % size
    # From the item's start into the next block, an unbroken item repeats one placeholder token.
    run = tokens.slice(item.offset, item.offset - into_block + size + 1).tolist()
    return into_block == 0 or len(set(run)) == 1
