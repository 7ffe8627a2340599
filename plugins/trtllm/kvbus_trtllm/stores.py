"""Tells the ledger the tokens, the parent and the scope of each block in a polled `stored` event."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from kvbus.plugin import Ledger, Media, NativeHash, Scope, Tokens
from kvbus_trtllm import media
from kvbus_trtllm.events import Hash, Stored, StoredBlock
from kvbus_trtllm.groups import Groups
from kvbus_trtllm.scopes import Scopes
from kvbus_trtllm.solver import FirstBlock

_MOST_SKIPPED = 1 << 16  # descendants that are tried as a block's parent

_V1_MEDIA = "the events do not say where some media items start, so matches stop before them"
_V1_MEDIA_UNSURE = "a media item may have text inside it, and then matches stop before it"
V2_MEDIA = "V2 does not send a prompt's own tokens for media, so matches stop before them"


class _Token(msgspec.Struct):
    token_id: int | str


_tokens_with_digests = msgspec.json.Decoder(list[_Token])


class _Store(NamedTuple):
    blocks: list[StoredBlock]
    hashes: Sequence[Any]  # of the whole blocks
    tokens: Tokens
    size: int
    algo: str | None


def native(hashes: list[Hash]) -> Sequence[NativeHash]:
    if hashes and type(hashes[0]) is str:
        return list(map(bytes.fromhex, hashes))  # type: ignore[arg-type]
    return hashes  # type: ignore[return-value]


class Stores:
    """Names stored blocks in the ledger. The translator then records which group holds them."""

    def __init__(self, ledger: Ledger, groups: Groups, scopes: Scopes) -> None:
        self._ledger, self._groups, self._scopes = ledger, groups, scopes

    def name(self, event: Stored, algo: str | None, *, is_v1: bool) -> Sequence[NativeHash]:
        """Name the whole blocks and return their hashes. Only the last can be short, and it is left out."""
        blocks = event.blocks
        tokens, counts, text_blocks = _read_tokens(blocks)
        if len(set(counts[:-1])) > 1 or counts[-1] > counts[0]:
            raise ValueError("its blocks differ in size")
        if not counts[0]:
            raise ValueError("a block has no tokens")
        self._groups.note_block_length(counts[0], is_whole=len(counts) > 1)
        size = self._groups.block_size
        whole = len(blocks) - (counts[-1] < size)
        hashes = native([block.block_hash for block in blocks[:whole]])
        if not hashes:
            return hashes

        parent = None if event.parent_hash is None else native([event.parent_hash])[0]
        store = _Store(blocks, hashes, tokens, size, algo)
        with_media = [number for number, block in enumerate(blocks) if block.mm_keys]
        if not is_v1 or text_blocks < whole:
            nameable = min([text_blocks, *with_media])
            if nameable < whole:
                self._ledger.caveat("low", V2_MEDIA)
            self._name_run(store, 0, whole, parent, (), nameable)
        else:
            self._name_v1(store, parent, has_media=bool(with_media))
        if (last := self._ledger.block(hashes[-1])) and last.placed:
            self._groups.note_prefix_length(last.end)
        return hashes

    def _name_v1(self, store: _Store, parent: NativeHash | None, *, has_media: bool) -> None:
        """V1 omits the blocks that it still has from a list, so split the list into unbroken runs."""
        hashes, start = store.hashes, 0
        for number in self._possible_breaks(store):
            if self._follows(store, number, hashes[number - 1]):
                continue
            self._name_v1_run(store, start, number, parent, has_media)
            start, parent = number, self._find_parent(store, number)
            if parent is None:  # this block stays unnamed, so the later ones cannot be placed yet
                start, parent = number + 1, hashes[number]
        self._name_v1_run(store, start, len(hashes), parent, has_media)

    def _possible_breaks(self, store: _Store) -> list[int]:
        """Return the numbers of the blocks whose parent may not be the one listed before them."""
        ledger, hashes = self._ledger, store.hashes
        if len(hashes) == 1:
            return []
        if not ledger.complete:  # any block may have children that were never seen
            return self._scopes.solver.chain_breaks(
                hashes, store.tokens.slice(0, len(hashes) * store.size).tolist()
            )
        doubtful, above = [], ledger.block(hashes[0])
        for number in range(1, len(hashes)):
            if not above:  # a new block has no descendants that could have been omitted
                break
            block = ledger.block(hashes[number])
            if above.has_children and not (block and block.parent == hashes[number - 1]):
                doubtful.append(number)
            above = block
        return doubtful

    def _find_parent(self, store: _Store, number: int) -> int | None:
        known = self._ledger.block(store.hashes[number])
        if known and known.parent is not None:
            return known.parent
        below = self._ledger.descendants(store.hashes[number - 1], _MOST_SKIPPED)
        return next((block for block in below if self._follows(store, number, block)), None)

    def _follows(self, store: _Store, number: int, parent: int) -> bool:
        keys = media.hashed_keys(store.blocks[number])
        tokens = store.tokens.slice(number * store.size, (number + 1) * store.size).tolist()
        return keys is not None and self._scopes.solver.follows(parent, store.hashes[number], tokens, keys)

    def _name_v1_run(
        self, store: _Store, start: int, stop: int, parent: NativeHash | None, has_media: bool
    ) -> None:
        if start == stop:
            return
        if not has_media:
            self._name_run(store, start, stop, parent, (), None)
            return
        # The short block at the end can place an item too, unless blocks may be missing before it.
        last = self._ledger.block(store.hashes[-1])
        with_tail = stop == len(store.hashes) and not (last and last.has_children) and self._ledger.complete
        items, nameable = media.place(store.blocks[start : stop + with_tail], stop - start, store.size)
        if nameable is not None:
            self._ledger.caveat("low", _V1_MEDIA)
        tokens = store.tokens.slice(start * store.size, len(store.tokens))
        if not all(media.is_certain(item, tokens, store.size) for item in items):
            self._ledger.caveat("low", _V1_MEDIA_UNSURE)
        self._name_run(store, start, stop, parent, items, nameable)

    def _name_run(
        self,
        store: _Store,
        start: int,
        stop: int,
        parent: NativeHash | None,
        items: Sequence[Media],
        nameable: int | None,
    ) -> None:
        hashes, size = store.hashes[start:stop], store.size
        tokens = store.tokens.slice(start * size, stop * size)
        scopes: Sequence[Scope | None] = (None,)
        if parent is None and nameable == 0:
            scopes = (Scope(),)  # it never matches, whatever its scope
        elif parent is None and (keys := media.hashed_keys(store.blocks[0])) is not None:
            first = FirstBlock(
                hashes[0], store.algo, tokens.slice(0, size).tolist(), store.blocks[0].cache_salt, keys
            )
            scopes = self._scopes.of_first_block(first)
        for scope in scopes:
            self._ledger.name(
                hashes, tokens, size, parent=parent, scope=scope, media=items, nameable=nameable
            )


def read_streamed_tokens(raw: msgspec.Raw) -> tuple[Tokens, int]:
    """Return the tokens of a store from the ZMQ stream, and how many precede the first media digest."""
    try:
        tokens = Tokens.from_msgpack(raw)
    except ValueError:
        try:
            ids = msgspec.msgpack.decode(raw, type=list[int | str])
        except msgspec.ValidationError:
            raise ValueError("a token is not an integer") from None
        text = next((number for number, token in enumerate(ids) if isinstance(token, str)), len(ids))
        return Tokens(token if isinstance(token, int) else 0 for token in ids), text
    return tokens, len(tokens)


def _read_tokens(blocks: list[StoredBlock]) -> tuple[Tokens, list[int], int]:
    """Return the tokens, each block's length, and how many blocks precede the first media digest."""
    try:
        return *Tokens.from_json([block.tokens for block in blocks], "token_id"), len(blocks)
    except ValueError:
        try:
            lists = [
                [token.token_id for token in _tokens_with_digests.decode(block.tokens)] for block in blocks
            ]
        except msgspec.ValidationError:
            raise ValueError("a token is not an integer") from None
    tokens = Tokens(token if isinstance(token, int) else 0 for ids in lists for token in ids)
    text_blocks = next((number for number, ids in enumerate(lists) if str in map(type, ids)), len(blocks))
    return tokens, [len(ids) for ids in lists], text_blocks
