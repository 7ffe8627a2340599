"""Chunks that a connector announces under hashes of its own, as LMCache does.

Such a store has its tokens and its parent chunk, but no adapter or salt, and its hash is the same under every salt.
So the chunk is looked up by its tokens among the blocks that the GPU has stored. If exactly one adapter and salt
has those tokens, the ledger holds those blocks in the offload tier too. Otherwise the chunk stays unplaced.
"""

from array import array
from collections.abc import Sequence

import msgspec

from kvbus.plugin import Ledger, Scope, Tier, Tokens
from kvbus_vllm.events import Hash, Stored
from kvbus_vllm.offload import blocks_after

_MOST_SCOPES = 1024
_SPARE_CHUNKS = 4096

_SHARED = (
    "several adapters or salts have the same tokens, and LMCache's events do not tell their chunks apart"
)
_UNSEEN_SCOPES = "LMCache's chunks may belong to an adapter or salt whose blocks the bridge has not seen"
_ADAPTERS = "LMCache's keys leave out the adapter, so it may serve one adapter's chunk to another"
_NOT_FOUND = (
    "some offloaded chunks cannot be placed: LMCache's are placed only where this worker's GPU has stored the "
    "same text, in a model with one cache group and without EAGLE"
)


class Chunk(msgspec.Struct, frozen=True):
    tokens: bytes  # as 64-bit integers, for a search from the prompt's start
    parent: Hash | None
    first_block: int  # a hash of the first tokens of its prompt
    ends: tuple[int, ...]  # the GPU's blocks that end where it does, under every adapter and salt
    held: tuple[int, ...] = ()  # those of them that it is known to be a copy of


class SavedChunks(msgspec.Struct):
    size: int
    chunks: list[tuple[Hash, Chunk]]
    scopes: list[Scope]
    forgot_scopes: bool
    owners: dict[int, Scope | None]


class ForeignChunks:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.size = 0  # of a chunk, in tokens; 0 until one has been stored
        self._chunks: dict[Hash, Chunk] = {}
        self._prune_at = _SPARE_CHUNKS
        self._scopes: dict[
            Scope, None
        ] = {}  # of the GPU's prompts, besides the plain one; the latest is last
        self._forgot_scopes = False
        self._owners: dict[int, Scope | None] = {}  # by `Chunk.first_block`; None if several share it

    def saw_first_block(self, tokens: Tokens, block_size: int, scope: Scope) -> None:
        """Take note of a GPU store that starts a prompt. Plain ones matter only once there are chunks."""
        if any(scope):
            self._scopes.pop(scope, None)
            self._scopes[scope] = None
            if len(self._scopes) > _MOST_SCOPES:
                del self._scopes[next(iter(self._scopes))]
                self._forgot_scopes = True
        if self.size and self._owners.get(first := _first_block(tokens, block_size), scope) != scope:
            self._share(first)

    def store(self, event: Stored, tokens: Tokens, tier: Tier, block_size: int) -> None:
        """`block_size` is the GPU's, or 0 if the model's chunks cannot be placed."""
        self.size, parent = event.block_size, event.parent_block_hash
        for number, name in enumerate(event.block_hashes):
            own = tokens.slice(number * self.size, (number + 1) * self.size)
            first, ends = self._search(own, parent, block_size) if block_size else (0, [])
            before = self._chunks.get(name) or Chunk(b"", None, 0, ())
            held = [end for end in before.held if self._ledger.copies(end, 0, tier)]
            # Where the GPU has evicted the blocks, no request can have stored the chunk there a second time.
            candidates = [end for end in ends if end not in held or self._ledger.copies(end)] or held
            if len(candidates) != 1:
                self._ledger.hold([name], 0, tier, counted=False)
                self._ledger.unplaced_reason = _NOT_FOUND
            elif candidates[0] not in held:
                self._ledger.hold(self._blocks(candidates[0]), 0, tier)
                held += candidates
            packed = array("Q", own.tolist()).tobytes()
            self._chunks[name] = Chunk(packed, parent, first, tuple(ends), tuple(held))
            parent = name
        if self._forgot_scopes or (self._scopes and not self._ledger.complete):
            self._ledger.caveat("high", _UNSEEN_SCOPES)
        if any(scope.adapter for scope in self._scopes):
            self.note_adapters()
        if len(self._chunks) + len(self._owners) > self._prune_at:
            self._prune()

    def note_adapters(self) -> None:
        """The engine has adapters. Even one that has stored nothing yet may hit another's chunks."""
        if self.size:
            self._ledger.caveat("low", _ADAPTERS)

    def remove(self, hashes: Sequence[Hash], tier: Tier) -> list[Hash]:
        """Drop the chunks among these hashes, and return the other hashes."""
        others = []
        for name in hashes:
            if not (chunk := self._chunks.pop(name, None)):
                others.append(name)
                continue
            # The event does not say whose copy has gone, so all of them go.
            for end in chunk.held:
                self._ledger.drop(self._blocks(end), 0, tier)
            self._ledger.drop([name], 0, tier, counted=False)
        return others

    def save(self) -> SavedChunks:
        chunks = list(self._chunks.items())
        return SavedChunks(self.size, chunks, list(self._scopes), self._forgot_scopes, dict(self._owners))

    def restore(self, saved: SavedChunks) -> None:
        self.size, self._chunks, self._owners = saved.size, dict(saved.chunks), saved.owners
        self._scopes, self._forgot_scopes = dict.fromkeys(saved.scopes), saved.forgot_scopes

    def _search(self, tokens: Tokens, parent: Hash | None, block_size: int) -> tuple[int, list[int]]:
        """Return the chunk's `first_block` and `ends`."""
        find = self._ledger.find
        if parent is None:
            first, start = _first_block(tokens, block_size), tokens.slice(0, block_size)
            for scope in (Scope(), *self._scopes):
                if find(start, scope=scope) and self._owners.setdefault(first, scope) != scope:
                    self._share(first)
            return first, self._search_from_start([tokens])
        if not (before := self._chunks.get(parent)):
            return 0, []
        if self._owners.get(before.first_block):
            return before.first_block, [end for earlier in before.ends for end in find(tokens, earlier)]
        # Another adapter or salt may have reached the parent since that was announced.
        path: list[Tokens] = [tokens]
        while parent is not None:
            if not (earlier := self._chunks.get(parent)) or len(path) > len(self._chunks):
                return before.first_block, []
            path.append(Tokens(array("Q", earlier.tokens)))
            parent = earlier.parent
        return before.first_block, self._search_from_start(path[::-1])

    def _search_from_start(self, path: list[Tokens]) -> list[int]:
        ends = [end for scope in (Scope(), *self._scopes) for end in self._ledger.find(path[0], scope=scope)]
        for tokens in path[1:]:
            ends = [end for earlier in ends for end in self._ledger.find(tokens, earlier)]
        return ends

    def _share(self, first_block: int) -> None:
        # LMCache announces a chunk once, however many salts have it, so some copies will never be seen.
        self._owners[first_block] = None
        self._ledger.caveat("low", _SHARED)

    def _blocks(self, end: int) -> list[Hash]:
        block = self._ledger.block(end)
        return blocks_after(self._ledger, end, block.end - self.size) if block else []

    def _prune(self) -> None:
        """Forget the chunks whose blocks the ledger has forgotten, as some connectors never remove any."""
        self._chunks = {
            name: chunk for name, chunk in self._chunks.items() if any(map(self._ledger.block, chunk.ends))
        }
        in_use = {chunk.first_block for chunk in self._chunks.values()}
        self._owners = {first: owner for first, owner in self._owners.items() if first in in_use}
        self._prune_at = 2 * (len(self._chunks) + len(self._owners)) + _SPARE_CHUNKS


def _first_block(tokens: Tokens, block_size: int) -> int:
    return hash(tuple(tokens.slice(0, block_size).tolist()))
