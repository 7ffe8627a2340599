"""The C++ structures on the hot paths: the hash, the ledger and the index.

Tiers count from 0 (gpu). Entries' hashes and marks are packed as on the stream (schemas/README.md). A `state`
is the canonical hash's state before a prompt's first token, which follows from the model, adapter and salt.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

from typing_extensions import Buffer

_Hash = int | bytes
_Marks = Sequence[tuple[int, int]]  # for each media item, its position and what is added to the token there
_Make = Callable[[int, int, int, int], object]
_Scope = tuple[int, int]  # the first state, and the adapter's number in this ledger

class RefusedError(ValueError):
    """See `kvbus.base.errors`."""

@final
class Hasher:
    """The token side of the canonical hash. `kvbus.base.hashing.CanonicalHash` derives its keys."""

    def __init__(self, base: int, key0: int, key1: int, path: str, /) -> None: ...
    @staticmethod
    def paths() -> list[str]:
        """Return the names of the SIMD implementations that this processor can run, fastest last."""

    def block_hashes(self, tokens: Any, block_size: int, state: int, marks: _Marks, /) -> bytes: ...

def lift_json(text: Buffer, key: str, /) -> tuple[bytes, int, int]:
    """Read the integer array under `key` of a JSON object, ahead of the general decoder.

    Return the integers packed as uint32, and where they start and stop in `text`. Both positions are 0 if
    there is no such array.
    """

@final
class Tokens:
    """An engine's token ids, held in native memory so that they need not become Python integers.

    `Tokens(integers)` copies them from any iterable. The constructor and every method that reads tokens raise
    ValueError if the input is malformed, or if a token is negative or has more than 63 bits.
    """

    def __init__(self, tokens: Iterable[int], /) -> None: ...
    @staticmethod
    def from_msgpack(raw: Buffer, /) -> Tokens:
        """Read `raw`, a MessagePack array of integers or of overlapping pairs.

        The pairs (a, b), (b, c) give the tokens a, b, c, and set `paired`.
        """

    @staticmethod
    def from_json(arrays: Iterable[Buffer], field: str, /) -> tuple[Tokens, list[int]]:
        """Read the integer `field` of every object in these JSON arrays.

        Return all the tokens joined in order, and the length of each array.
        """

    @staticmethod
    def pack_msgpack(
        message: Buffer, key: str, /, *, hashes: str = "", nils: str = "", removal: str = ""
    ) -> bytes:
        """Return `message` with its long arrays rewritten, so that a decoder makes no object for each item.

        Args:
            message: MessagePack. What is not recognised, or is malformed, stays as it is.
            key: The key of token arrays. Decode these as `msgspec.Raw`, and read them with `from_msgpack`.
            hashes: The key of block hashes. Integer hashes may become a `msgspec.msgpack.Ext`, which
                `kvbus.plugin.unpack_hashes` reads.
            nils: A key whose array may be emptied if it holds nothing but nil.
            removal: The tag of removals, which must be the value just before the key `hashes`. Consecutive
                removals that differ only in their one hash are joined into one.
        """

    @property
    def paired(self) -> bool:
        """Whether the tokens arrived as overlapping pairs."""

    def __len__(self) -> int: ...
    def extend(self, tokens: Iterable[int], /) -> None:
        """Append these token ids."""

    def slice(self, start: int, stop: int, /) -> Tokens:
        """Return a copy of the tokens from `start` up to `stop`. Neither may be negative."""

    def tolist(self) -> list[int]:
        """Return the tokens as Python integers."""

@final
class Ledger:
    """The C++ side of `kvbus.plugin.Ledger`. kvbus/native/ledger/ledger.hpp explains it."""

    def __init__(self, hasher: Hasher, spare_names: int, most_held: int, /) -> None: ...
    def name(
        self,
        hashes: Sequence[_Hash],
        tokens: Tokens,
        block_size: int,
        parent: _Hash | None,
        scope: _Scope | None,
        media: _Marks,
        lookahead: int,
        nameable: int | None,
        /,
    ) -> None: ...
    def rescope(self, root: _Hash, scope: _Scope, /) -> None: ...
    def count_back(self, hashes: Sequence[_Hash], block_size: int, /) -> None: ...
    def find(self, tokens: Tokens, parent: _Hash | None, scope: _Scope | None, /) -> list[int]: ...
    def rules(self, minimum_hit: int, step: int, gain: int, alone: bool, /) -> None: ...
    def group(self, key: int, kind: int, block_size: int, span: int, sink: int, /) -> None: ...
    def hold(self, hashes: Sequence[_Hash], group: int, tier: int, counted: bool, /) -> None: ...
    def drop(self, hashes: Sequence[_Hash], group: int, tier: int | None, counted: bool, /) -> None: ...
    def move(self, hashes: Sequence[_Hash], group: int, tier: int, /) -> None: ...
    def clear_tier(self, tier: int, /) -> None: ...
    def clear_adapter(self, tag: int, keep_names: bool, /) -> None: ...
    def clear(self) -> None: ...
    def lose(self) -> None: ...
    def limit(self, most_held: int, /) -> None: ...
    def flush(self) -> tuple[bytes, bytes]:
        """Return the hashes and marks of the entries that changed since the last flush."""

    def snapshot(self) -> tuple[bytes, bytes]:
        """Return the hashes and marks of every entry, as of the last flush."""

    def save(self) -> bytes: ...
    def load(self, saved: Buffer, /) -> None: ...
    def describe(self, block: _Hash, /) -> tuple[int | None, int, bool, bool, bool, bool] | None: ...
    def is_placed(self, block: _Hash, /) -> bool: ...
    def copies(self, block: _Hash, group: int, tier: int, /) -> int: ...
    def descendants(self, block: _Hash, most: int, /) -> list[int]: ...
    def entries_marked(self, mark: int, /) -> int: ...

    flush_cost: int  # about how many blocks the next flush will visit
    voided: bool  # whether that flush follows a loss or a clear
    block_size: int
    lookahead: int
    count: int
    digest: int
    names: int
    held: int
    orphans: int
    unplaced: int
    unscoped: int
    forgotten: int
    returned: int
    bytes: int

@final
class Index:
    """The C++ side of `kvbus.Index`: a table of entries for each worker.

    Only one thread may write. Any thread may call the `match` and `survey` methods.
    """

    def __init__(self, hasher: Hasher, /) -> None: ...
    def open(self, name: str, expected: int, /) -> int:
        """Add an empty, hidden worker with room for `expected` entries, and return its number."""

    def close(self, worker: int, /) -> None: ...
    def show(
        self, worker: int, block_size: int, lookahead: int, reserve: int, whole_prompts: bool = False, /
    ) -> None:
        """Let queries match this worker. The figures are those of its `Description`."""

    def hide(self, worker: int, /) -> None:
        """Leave this worker out of answers, but keep its entries."""

    def apply(self, worker: int, hashes: Buffer, marks: Buffer, /) -> None:
        """Set and remove entries in order. A query sees all of these changes or none."""

    def count(self, worker: int, /) -> int: ...
    def digest(self, worker: int, /) -> int: ...
    def bytes(self, worker: int, /) -> int: ...
    def match(self, tokens: Any, state: int, marks: _Marks, tier: int, /) -> dict[str, int]:
        """Return each matching worker's resumable tokens, from `tier` or a faster one."""

    def survey(
        self, tokens: Any, state: int, marks: _Marks, reserve: bool, /, make: _Make | None = None
    ) -> dict[str, Any]:
        """Return five token counts for each worker that has an entry for the prompt.

        The first four are the tokens resumable from each tier. The last is the worker's reach: the length of
        its deepest entry, resumable or not. With `make`, only workers that can resume are given, each with
        what that makes of the first four counts. Workers and later answers may share a value, so none may change.
        """

    def survey_hashes(
        self, hashes: Any, step: int, length: int, reserve: bool, /, make: _Make | None = None
    ) -> dict[str, Any]:
        """As `survey`, for a prompt of `length` tokens that is known by a hash every `step` tokens."""

    def match_batch(
        self,
        tokens: Any,
        offsets: Any,
        states: Any,
        media: Any,
        columns: dict[str, int],
        out: Any,
        threads: int,
        /,
    ) -> None:
        """Fill the zeroed int32 matrix `out`. The first four arguments are the fields of a `PromptBatch`."""

def flatten(prompts: Sequence[Any], /) -> tuple[bytes, bytes]:
    """Return all the prompts' tokens packed as uint32, and their offsets packed as uint64."""

@final
class PromptBlocks:
    """The hashes of a prompt's blocks, as a worker with this block size and lookahead would publish them.

    Blocks of under 16 tokens are sampled. `id_tokens` is the tokens that each of `ids` stands for.
    """

    def __init__(
        self,
        hasher: Hasher,
        ids: Any,
        state: int,
        marks: _Marks,
        block_ids: int,
        lookahead: int,
        id_tokens: int,
        /,
    ) -> None: ...
    def __contains__(self, hash: int, /) -> bool: ...

    last_hash: int  # 0 if it has no block
    end: int  # of that block, in tokens

@final
class BlockFates:
    """What last became of each block, for at most `most_blocks`. A `life` or `removal` is below 2^21."""

    def __init__(self, most_blocks: int, /) -> None: ...
    def note_entries(
        self, hashes: Buffer, marks: Buffer, block_tokens: int, life: int, removal: int, /
    ) -> None: ...
    def note_prompt(self, prompt: PromptBlocks, start: int, in_other_scope: bool, /) -> None: ...
    def recall(self, prompt: PromptBlocks, start: int, /) -> list[tuple[int, int, int]]:
        """Return the end, the fate and the life or removal of each run of known blocks after `start` tokens."""

    bytes: int

@final
class Recency:
    """Each model's order of use, for at most `most_blocks`. `sizes` are multiples of a model's capacity."""

    def __init__(self, most_blocks: int, sizes: Sequence[float], /) -> None: ...
    def set_capacity(self, model: int, tokens: int, /) -> None: ...
    def hits(self, model: int, prompt: PromptBlocks, most: int, /) -> list[int]:
        """Return the prompt's tokens that an LRU cache of each size would hold, up to `most`."""

    def use(self, model: int, prompt: PromptBlocks, /) -> None: ...
    def use_stored(self, model: int, hashes: Buffer, marks: Buffer, block_tokens: int, /) -> None: ...

    bytes: int
