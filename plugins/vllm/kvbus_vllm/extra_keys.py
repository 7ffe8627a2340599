"""What a store's `extra_keys` say about its salt and media.

An entry is an untagged list: the adapter's name if there is one, then [id, offset] for each media item,
then on a prompt's first block the salt, then a digest of any prompt embeddings. Only position and type
tell them apart: a salt may be spelt like an adapter.
"""

from typing import NamedTuple

from kvbus.plugin import Media
from kvbus_vllm.events import Stored


class Extras(NamedTuple):
    """What a store's blocks depend on, besides their tokens and adapter."""

    salt: str | None = None
    media: tuple[Media, ...] = ()
    nameable: int | None = None  # from this block on, the hash has an input that no query can give
    lacks_offsets: bool = False  # media were sent, but not where they are


_NONE = Extras()


def salt_of(event: Stored) -> str | None:
    """The salt, if the store lists a prompt's first block and that has one. It may skip other blocks."""
    first = event.extra_keys[0] if event.extra_keys and event.parent_block_hash is None else None
    last = first[-1] if isinstance(first, list) and len(first) > bool(event.lora_name) else None
    return last if isinstance(last, str) else None


def read_extras(event: Stored) -> Extras:
    """Read the keys of a store that lists every block of its range. Malformed keys are a ValueError."""
    keys, infos = event.extra_keys, event.block_mm_infos
    if not (keys and any(keys)) and not (infos and any(infos)):
        return _NONE
    if keys and len(keys) != len(event.block_hashes):
        raise ValueError("there is not one entry of extra keys for each hash")

    salt, lacks_offsets = None, False
    media: dict[Media, None] = {}  # with lookahead, an item can start in two blocks' keys
    unmatchable: list[int] = []  # blocks with an input that no query can give
    with_media = set()
    for number, entry in enumerate(keys or ()):
        if entry is None:
            continue
        if type(entry) is not list:
            raise ValueError("an entry of extra keys is not a list")
        starts_prompt = number == 0 and event.parent_block_hash is None
        for position in range(bool(event.lora_name), len(entry)):
            match entry[position]:
                case [str(item), int(offset)] if offset >= 0 or not starts_prompt:
                    with_media.add(number)
                    if offset >= 0:
                        media[Media(item, number * event.block_size + offset)] = None
                # In 0.17 and 0.18 this may be an image's id. No query has that as its salt, so it is harmless.
                case str(text) if starts_prompt and position == len(entry) - 1:
                    salt = text
                case other:
                    unmatchable.append(number)
                    lacks_offsets |= type(other) is str
    if without_offset := [
        number for number, info in enumerate(infos or ()) if info and number not in with_media
    ]:
        unmatchable, lacks_offsets = unmatchable + without_offset, True
    return Extras(salt, tuple(media), min(unmatchable, default=None), lacks_offsets)
