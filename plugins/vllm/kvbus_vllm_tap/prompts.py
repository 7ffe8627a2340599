"""The tokens that cached blocks stand for, which vLLM itself forgets when a request ends.

They are kept as a tree of short segments. Each cached block refers to the segment that it ends in, and each segment
to the one before it, so Python frees a segment as soon as no cached block needs it. A position here is a number of
vLLM's hashes from the start of the prompt.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvbus_vllm_tap.messages import HASH_BYTES, TOKEN_BYTES, Named

# One cached block keeps its whole segment in memory, so this bounds the waste. Shorter ones cost more to keep.
_SEGMENT_TOKENS = 256


class Context(NamedTuple):
    """What a request's hashes cover besides its tokens."""

    adapter: str | None = None
    adapter_path: str | None = None
    salt: bytes | None = None
    media: tuple[tuple[str, int], ...] = ()
    is_opaque: bool = False


_PLAIN = Context()


def context_of(request: Any) -> Context:
    adapter = request.lora_request
    salt = request.cache_salt
    has_embeddings = request.prompt_embeds is not None
    if not (adapter or salt or request.mm_features or has_embeddings):
        return _PLAIN
    return Context(
        adapter=adapter and adapter.lora_name,
        adapter_path=adapter and adapter.lora_path,
        salt=salt.encode(errors="surrogatepass") if salt else None,
        media=tuple((item.identifier, item.mm_position.offset) for item in request.mm_features or ()),
        is_opaque=has_embeddings,
    )


class Segment:
    """Consecutive hashes from the position `start` on, with their tokens. It may grow, and never changes otherwise.

    It follows the part of `parent` that lies before `start`. The rest of the parent belongs to another prompt.
    """

    __slots__ = ("context", "hashes", "parent", "start", "tokens")

    def __init__(self, parent: "Segment | None", start: int, context: Context) -> None:
        self.parent = parent
        self.start = start
        self.context = context
        self.hashes = b""
        self.tokens = b""  # with the last block's lookahead

    def position_of(self, short_hash: bytes) -> int:
        """The position at which the block with this hash ends."""
        return self.start + self.hashes.index(short_hash) // HASH_BYTES + 1

    def hash_at(self, position: int) -> bytes:
        """The hash of the block that ends at this position, which may be in an earlier segment."""
        segment = self.back_to(position)
        end = (position - segment.start) * HASH_BYTES
        return segment.hashes[end - HASH_BYTES : end]

    def back_to(self, position: int) -> "Segment":
        """The segment, this or an earlier one, that has the block which ends at this position."""
        segment = self
        while segment.start >= position and segment.parent:
            segment = segment.parent
        return segment


class Prompts:
    """Builds segments and describes them, for an engine that has a hash for every `hash_size` tokens."""

    def __init__(self, hash_size: int, lookahead: int) -> None:
        self._hash_size = hash_size
        self._lookahead = lookahead
        self._segment_length = max(_SEGMENT_TOKENS // hash_size, 1)
        self._pack_block = struct.Struct(f"<{hash_size}i").pack

    def extend(self, known: Segment | None, start: int, end: int, request: Any, context: Context) -> Segment:
        """Add a request's blocks from `start`, which is in `known`, up to `end`. Return the last segment."""
        size = self._hash_size
        segment = known
        while start < end:
            if (
                segment is None
                or segment.context is not context
                or segment.start + len(segment.hashes) // HASH_BYTES != start
                or start - segment.start == self._segment_length
            ):
                segment = Segment(segment, start, context)
            stop = min(end, segment.start + self._segment_length)
            first_token = segment.start * size + len(segment.tokens) // TOKEN_BYTES
            tokens = request.all_token_ids[first_token : stop * size + self._lookahead]
            segment.tokens += struct.pack(f"<{len(tokens)}i", *tokens)
            segment.hashes += b"".join([each[-HASH_BYTES:] for each in request.block_hashes[start:stop]])
            start = stop
        assert segment
        return segment

    def append(
        self, segment: Segment, end: int, short_hash: bytes, request: Any, context: Context
    ) -> Named | None:
        """Add the one block that ends at `end`, and return its event. Return None unless it simply fits `segment`."""
        length = len(segment.hashes) // HASH_BYTES
        fits = segment.start + length == end - 1 and length < self._segment_length
        if not fits or segment.context is not context or context.media or self._lookahead:
            return None
        last_token = end * self._hash_size
        tokens = self._pack_block(*request.all_token_ids[last_token - self._hash_size : last_token])
        parent = segment.hashes[-HASH_BYTES:]
        segment.tokens += tokens
        segment.hashes += short_hash
        return Named(parent, short_hash, tokens, context.adapter, context.salt, [], context.is_opaque)

    def names(self, segment: Segment, start: int, end: int) -> list[Named]:
        """The events that name a prompt's blocks from `start` to `end`, which is in `segment`."""
        events = []
        link: Segment | None = segment
        while link and end > start:
            events.append(self._named(link, max(start, link.start), end))
            end = link.start
            link = link.parent
        return events[::-1]

    def missing_names(self, segment: Segment, end: int, named: dict[Segment, int]) -> Iterator[Named]:
        """As `names` from a prompt's start, less what `named` says has been sent: each segment up to a position."""
        missing = []
        link: Segment | None = segment
        while link and (start := named.get(link, link.start)) < end:
            missing.append((link, start, end))
            named[link] = end
            if start > link.start:
                break
            end = link.start
            link = link.parent
        return (self._named(*each) for each in reversed(missing))

    def _named(self, segment: Segment, start: int, end: int) -> Named:
        first_token = start * self._hash_size
        last_token = end * self._hash_size + self._lookahead
        offset = segment.start * self._hash_size
        context = segment.context
        return Named(
            parent=segment.hash_at(start) if start else b"",
            hashes=segment.hashes[(start - segment.start) * HASH_BYTES : (end - segment.start) * HASH_BYTES],
            tokens=segment.tokens[(first_token - offset) * TOKEN_BYTES : (last_token - offset) * TOKEN_BYTES],
            adapter=context.adapter,
            salt=context.salt,
            media=[(item, at - first_token) for item, at in context.media if first_token <= at < last_token],
            is_opaque=context.is_opaque,
        )
