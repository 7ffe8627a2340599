"""The three hot structures. Tiers count from 0 (gpu); hashes and marks are packed as on the stream."""

from collections.abc import Iterable, Sequence
from typing import Any, final

from typing_extensions import Buffer

_Hash = int | bytes
_Marks = Sequence[tuple[int, int]]  # a position, and what is added to its token
_Scope = tuple[int, int]  # the first state, and a 15-bit tag of the adapter

@final
class Hasher:
    def __init__(self, base: int, key0: int, key1: int, path: str, /) -> None: ...
    @staticmethod
    def paths() -> list[str]:
        """The vector paths that this processor has, fastest last."""

    def block_hashes(self, tokens: Any, block_size: int, state: int, marks: _Marks, /) -> bytes: ...

def lift_json(text: Buffer, key: str, /) -> tuple[bytes, int, int]:
    """The integers under `key` of a JSON object as uint32, and where they start and stop; or 0 and 0."""

@final
class Tokens:
    """An engine's tokens, of up to 63 bits, held outside Python. Bad input is a ValueError."""

    def __init__(self, tokens: Iterable[int], /) -> None: ...
    @staticmethod
    def from_msgpack(raw: Buffer, /) -> Tokens:
        """Read an array of integers, or of overlapping pairs: (a, b), (b, c) gives a, b, c."""

    @staticmethod
    def from_json(arrays: Iterable[Buffer], field: str, /) -> tuple[Tokens, list[int]]:
        """Join the integer `field` of every object in these JSON arrays. Also gives each array's length."""

    @staticmethod
    def pack_msgpack(message: Buffer, key: str, /) -> bytes:
        """The message, with each long array of tokens under `key` in a form that a decoder skips at once.

        Keep those as `msgspec.Raw`, and read them with `from_msgpack`.
        """

    @property
    def paired(self) -> bool: ...
    def __len__(self) -> int: ...
    def extend(self, tokens: Iterable[int], /) -> None: ...
    def slice(self, start: int, stop: int, /) -> Tokens: ...
    def tolist(self) -> list[int]: ...

@final
class Ledger:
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
    def group(self, key: int, kind: int, block_size: int, span: int, sink: int, /) -> None: ...
    def hold(self, hashes: Sequence[_Hash], group: int, tier: int, counted: bool, /) -> None: ...
    def drop(self, hashes: Sequence[_Hash], group: int, tier: int | None, counted: bool, /) -> None: ...
    def move(self, hashes: Sequence[_Hash], group: int, tier: int, /) -> None: ...
    def clear_tier(self, tier: int, /) -> None: ...
    def clear_adapter(self, tag: int, /) -> None: ...
    def clear(self) -> None: ...
    def lose(self) -> None: ...
    def limit(self, most_held: int, /) -> None: ...
    def flush(self) -> tuple[bytes, bytes]:
        """The hashes and marks that changed since the last flush."""

    def snapshot(self) -> tuple[bytes, bytes]:
        """Every entry as of the last flush."""

    def save(self) -> bytes: ...
    def load(self, saved: Buffer, /) -> None: ...
    def describe(self, block: _Hash, /) -> tuple[int | None, int, bool, bool, bool, bool] | None: ...
    def descendants(self, block: _Hash, most: int, /) -> list[int]: ...
    def entries_marked(self, mark: int, /) -> int: ...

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
    bytes: int

@final
class Index:
    """One thread writes. Any may call `match` and `survey`."""

    def __init__(self, hasher: Hasher, /) -> None: ...
    def open(self, name: str, expected: int, /) -> int:
        """Give the number of a new, empty and hidden worker, with room for `expected` entries."""

    def close(self, worker: int, /) -> None: ...
    def show(self, worker: int, block_size: int, lookahead: int, reserve: int, /) -> None: ...
    def hide(self, worker: int, /) -> None: ...
    def apply(self, worker: int, hashes: Buffer, marks: Buffer, /) -> None: ...
    def count(self, worker: int, /) -> int: ...
    def digest(self, worker: int, /) -> int: ...
    def bytes(self, worker: int, /) -> int: ...
    def match(self, tokens: Any, state: int, marks: _Marks, tier: int, /) -> dict[str, int]: ...
    def survey(
        self, tokens: Any, state: int, marks: _Marks, reserve: bool, /
    ) -> dict[str, tuple[int, int, int, int, int]]:
        """For each worker, the tokens resumable from each tier, and then those to its deepest entry."""

    def survey_hashes(
        self, hashes: Any, step: int, length: int, reserve: bool, /
    ) -> dict[str, tuple[int, int, int, int, int]]:
        """The same, from a buffer with the hash of every `step` tokens of a prompt of `length`."""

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
        """Fill the zeroed int32 matrix `out`. The first four are the fields of a `consumer.batch.Batch`."""

def flatten(prompts: Sequence[Any], /) -> tuple[bytes, bytes]:
    """Every prompt's tokens as uint32, and their offsets as uint64."""
