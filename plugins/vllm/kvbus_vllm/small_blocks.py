"""Places the blocks of window groups whose blocks are smaller than full attention's, as in Gemma 4 and DeepSeek-V4.

Such a group lists hashes that no other store names, and skips the blocks that it does not keep. But it keeps
unbroken runs, each of which ends on a block that full attention names, so the ledger can count back from there.
Two cases need more than that:

- A scheduler step may end inside a run. Its hashes then wait for the store that continues it.
- A run may start inside a full-attention block, if the window is not a whole number of those. Another prompt that
  shares only the start of that block may then hold the part before the run, and a hit can use both.
"""

import math

import msgspec
import xxhash

from kvbus.plugin import Ledger, Tokens
from kvbus_vllm.events import Hash, Stored
from kvbus_vllm.groups import WINDOWED, Groups

_MOST_OPEN_RUNS = 4096
_SPARE_STARTS = 4096


class SharedStart(msgspec.Struct):
    """The full-attention blocks that have one parent, and the same tokens up to the place where runs start."""

    small_block: Hash | None = None  # the one that ends at that place, once some prompt has stored it
    waiting: list[Hash] = []  # the full-attention blocks that do not yet descend from it


class SavedSmallBlocks(msgspec.Struct):
    open_runs: list[tuple[int, list[Hash]]]
    starts: dict[int, SharedStart]


class SmallBlocks:
    def __init__(self, ledger: Ledger, groups: Groups) -> None:
        self._ledger, self._groups = ledger, groups
        self._open_runs: dict[tuple[int, Hash], list[Hash]] = {}  # by their group and last hash
        self._starts: dict[int, SharedStart] = {}  # by a digest of the parent and those tokens
        self._noted, self._prune_at = 0, _SPARE_STARTS

    def place(self, store: Stored) -> None:
        """Place a small-block group's store, once the full-attention stores of its batch have been named."""
        group, parent = store.group_idx or 0, store.parent_block_hash
        earlier = [] if parent is None else self._open_runs.pop((group, parent), [])
        hashes = [*earlier, *store.block_hashes]
        self._ledger.count_back(hashes, store.block_size)
        placed = len(hashes)
        while placed and not self._is_placed(hashes[placed - 1]):
            placed -= 1
        if placed < len(hashes):
            # Only the blocks since the last boundary can be open. Any before them have lost their prompt's start.
            self._open_runs[group, hashes[-1]] = hashes[placed:][
                -(self._groups.block_size // store.block_size) :
            ]
            if len(self._open_runs) > _MOST_OPEN_RUNS:
                del self._open_runs[next(iter(self._open_runs))]

    def join_branches(self, full_stores: list[Stored], full_size: int, lookahead: int) -> None:
        """Put each of these stores' blocks under any small block that another prompt has stored for its start."""
        for offset, small_size in self.run_starts(full_size):
            for store in full_stores:
                tokens, parent = Tokens.from_msgpack(store.token_ids).tolist(), store.parent_block_hash
                keys = store.extra_keys or [None] * len(store.block_hashes)
                for number, (block, extra) in enumerate(zip(store.block_hashes, keys, strict=True)):
                    shared = tokens[
                        number * full_size : number * full_size + min(offset + lookahead, full_size)
                    ]
                    key = xxhash.xxh3_64_intdigest(
                        msgspec.msgpack.encode((parent, shared, extra, store.lora_id))
                    )
                    self._join(
                        self._starts.setdefault(key, SharedStart()), block, full_size - offset, small_size
                    )
                    parent = block
        if self._noted > self._prune_at:
            self._prune()

    def run_starts(self, full_size: int) -> set[tuple[int, int]]:
        """How far into a full-attention block runs start, with their block size. Usually none starts inside one."""
        starts = set()
        for kind, size, window in self._groups.specs.values():
            if kind in WINDOWED and window and size % full_size:
                length = math.ceil((window - 1) / size) * size
                if length > full_size and length % full_size:
                    starts.add((-length % full_size, size))
        return starts

    def save(self) -> SavedSmallBlocks:
        starts = {
            key: SharedStart(each.small_block, list(each.waiting)) for key, each in self._starts.items()
        }
        return SavedSmallBlocks([(group, run) for (group, _), run in self._open_runs.items()], starts)

    def restore(self, saved: SavedSmallBlocks) -> None:
        self._open_runs = {(group, run[-1]): run for group, run in saved.open_runs}
        self._starts = saved.starts

    def _join(self, start: SharedStart, block: Hash, tokens_after: int, small_size: int) -> None:
        self._noted += 1
        if (own := self._ancestor(block, tokens_after)) is not None:
            start.small_block = own
        else:
            start.waiting.append(block)
        if start.small_block is not None and self._is_placed(start.small_block):
            for waiting in filter(self._is_placed, start.waiting):
                self._ledger.count_back([start.small_block, waiting], small_size)
            start.waiting = []

    def _ancestor(self, block: Hash, tokens_before: int) -> Hash | None:
        """The block's ancestor that ends this many tokens before it does, if it has one."""
        found = self._ledger.block(block)
        end = found.end - tokens_before if found and found.placed else math.inf
        while found and found.end > end and found.parent is not None:
            block, found = found.parent, self._ledger.block(found.parent)
        return block if found and found.end == end else None

    def _is_placed(self, block: Hash) -> bool:
        found = self._ledger.block(block)
        return bool(found and found.placed)

    def _prune(self) -> None:
        for start in self._starts.values():
            start.waiting = [*filter(self._is_placed, dict.fromkeys(start.waiting))]
        self._starts = {
            key: start
            for key, start in self._starts.items()
            if start.waiting or (start.small_block is not None and self._is_placed(start.small_block))
        }
        self._noted, self._prune_at = 0, len(self._starts) + _SPARE_STARTS
