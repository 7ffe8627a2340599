"""The operations that a translator uses to say what a worker holds."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, TypeAlias

import msgspec

from kvbus.base.hashing import CanonicalHash, Media
from kvbus.base.terms import Tier
from kvbus.native import _native

Tokens: TypeAlias = _native.Tokens
NativeHash: TypeAlias = int | bytes
Errs: TypeAlias = Literal["high", "low"]

SPARE_NAMES = 4096
MOST_HELD = 1 << 25
_MOST_CAVEATS = 32


class Scope(NamedTuple):
    """Within the worker's model."""

    adapter: str | None = None
    salt: str | None = None


class Need(NamedTuple):
    """What a cache group must hold for the engine to resume at a block. Use the constructors."""

    kind: int
    span: int = 0
    sink: int = 0

    @classmethod
    def every_block(cls) -> "Need":
        """Full attention. A store in such a group also proves that the blocks before it are there."""
        return cls(0)

    @classmethod
    def last(cls, blocks: int | None, sink: int = 0) -> "Need":
        """A window of blocks, and any `sink` blocks at the start. None is a window of unknown length."""
        return cls(1, 2**31 if blocks is None else min(max(blocks, 1), 2**31), sink)

    @classmethod
    def since_chunk(cls, tokens: int) -> "Need":
        """The blocks since the last multiple of `tokens`."""
        return cls(2, tokens)

    @classmethod
    def unknown(cls) -> "Need":
        """Never met, so nothing is claimed."""
        return cls(3)


class Block(NamedTuple):
    """What the ledger knows of a named block. Integer hashes come back unsigned; byte hashes, folded."""

    parent: int | None
    end: int  # tokens from the start of the prompt, if `placed`
    placed: bool  # its ancestors are known, back to a first block
    scoped: bool  # and so is its scope
    held: bool
    has_children: bool


class Ledger:
    """One worker's cache. An operation that is refused raises ValueError and changes no hold."""

    def __init__(self, canonical: CanonicalHash, model: str) -> None:
        self.reserve = 1
        """A prefix of n tokens counts only in a prompt of at least n + reserve."""
        self._native = _native.Ledger(canonical.native, SPARE_NAMES, MOST_HELD)
        self._canonical = canonical
        self._cap, self._skipped = MOST_HELD, 0
        self._caveats: dict[str, Errs] = {}
        self._history: dict[str, str] = {}  # why blocks may be missing, until the engine next clears

        @lru_cache(256)
        def resolve(scope: Scope) -> tuple[int, int]:
            tag = canonical.digest("adapter", scope.adapter or "") & 0x7FFF
            return canonical.first_state(model, scope.adapter, scope.salt), tag

        self._resolve = resolve

    def name(
        self,
        hashes: Sequence[NativeHash],
        tokens: Tokens,
        block_size: int,
        *,
        parent: NativeHash | None,
        scope: Scope | None,
        media: Sequence[Media] = (),
        lookahead: int = 0,
        nameable: int | None = None,
    ) -> None:
        """These blocks follow `parent`, or start a prompt, and cover these tokens.

        `scope` is None when it is unknown; a first block is then kept off the stream, with all below it,
        until `rescope`. A child inherits its parent's scope, and must have its adapter if it gives one.
        `tokens` ends with the last block's `lookahead` tokens, and media offsets count from its start.
        Blocks after the first `nameable` depend on something that no query can give, and never match.
        """
        marks = self._canonical.marks(media) if media else ()
        resolved = None if scope is None else self._resolve(scope)
        self._native.name(hashes, tokens, block_size, parent, resolved, marks, lookahead, nameable)

    def rescope(self, root: NativeHash, scope: Scope) -> None:
        """This first block of unknown scope, and all below it, belongs to this scope."""
        self._native.rescope(root, self._resolve(scope))

    def group(self, group: int, block_size: int, need: Need) -> None:
        """This cache group exists. Declare it before its first hold; declaring it again replaces it."""
        if not all(0 <= number < 2**32 for number in (group, block_size, *need)):
            raise ValueError("a cache group's number, block size or window is out of range")
        self._native.group(group, need.kind, block_size, need.span, need.sink)

    def hold(
        self, hashes: Sequence[NativeHash], group: int = 0, tier: Tier = Tier.GPU, *, counted: bool = True
    ) -> None:
        """The group has one more copy of each block, or if not `counted` simply has it. Names may follow."""
        self._native.hold(hashes, group, tier, counted)

    def drop(
        self,
        hashes: Sequence[NativeHash],
        group: int = 0,
        tier: Tier | None = Tier.GPU,
        *,
        counted: bool = True,
    ) -> None:
        """The reverse of `hold`, in every tier if `tier` is None. Unknown hashes are passed over."""
        self._native.drop(hashes, group, tier, counted)

    def move(self, hashes: Sequence[NativeHash], group: int, tier: Tier) -> None:
        """Those of these blocks that the group holds are now in this tier alone."""
        self._native.move(hashes, group, tier)

    def clear(self, tier: Tier | None = None) -> None:
        """The worker holds nothing in this tier, or nothing at all, which makes up for every loss."""
        if tier is None:
            self._native.clear()
            self._history.clear()
        else:
            self._native.clear_tier(tier)

    def limit(self, blocks: int) -> None:
        """The worker cannot hold more than this. Beyond it the oldest leaves are taken to be gone."""
        self._native.limit(min(max(blocks, 1), self._cap))

    def lost(self, reason: str) -> None:
        """Events were lost. Every hold is dropped; names stay, so that later stores bring prefixes back."""
        self._native.lose()
        self._history["lost"] = reason

    def skip(self, reason: str | None = None) -> None:
        """Count an event that was passed over. Give a reason if blocks will be missing because of it."""
        self._skipped += 1
        if reason:
            self._history["skipped"] = reason

    def caveat(self, errs: Errs, reason: str) -> None:
        """Answers may be too high, or too low. The reason is published: no token or salt may be in it."""
        if len(self._caveats) < _MOST_CAVEATS or errs not in self._caveats.values():
            self._caveats[reason] = errs

    def lift(self, reason: str) -> None:
        """The caveat with this reason no longer holds."""
        self._caveats.pop(reason, None)

    @property
    def complete(self) -> bool:
        """Whether every event since the cache was last empty has been seen."""
        return "lost" not in self._history

    def block(self, block: NativeHash) -> Block | None:
        found = self._native.describe(block)
        return None if found is None else Block(*found)

    def descendants(self, block: NativeHash, most: int) -> list[int]:
        """Up to `most` of the blocks below this one, held or not, parents first."""
        return self._native.descendants(block, most)


class SavedLedger(msgspec.Struct):
    native: bytes  # see kvbus/native/ledger/storing.cpp
    reserve: Annotated[int, msgspec.Meta(ge=0, le=2**31)]
    caveats: dict[str, Errs]
    history: dict[str, str]


class BridgeLedger(Ledger):
    """The bridge's side of a ledger. Plugins see only the operations above."""

    @property
    def native(self) -> _native.Ledger:
        return self._native

    def caveats(self) -> dict[str, Errs]:
        """Each reason why answers may be wrong, and which way."""
        native = self._native
        reasons = list(self._history.values())
        if native.unplaced:
            reasons.append("some blocks cannot be placed: their parent or their tokens were never announced")
        if native.unscoped:
            reasons.append("some blocks are of an unknown adapter or salt")
        if native.forgotten:
            reasons.append("some blocks were forgotten to stay within bounds")
        return self._caveats | dict.fromkeys(reasons, "low")

    def counters(self) -> dict[str, int]:
        native = self._native
        names = ("held", "names", "orphans", "unplaced", "unscoped", "forgotten")
        tiers = {tier.name.lower(): native.entries_marked(tier + 1) for tier in Tier}
        return {"skipped": self._skipped, **{name: getattr(native, name) for name in names}, **tiers}

    def cap(self, blocks: int) -> None:
        """The operator's limit, which a plugin's cannot raise."""
        self._cap = blocks
        self.limit(blocks)

    def clear_adapter(self, adapter: str) -> None:
        self._native.clear_adapter(self._resolve(Scope(adapter))[1])

    def save(self) -> SavedLedger:
        return SavedLedger(self._native.save(), self.reserve, dict(self._caveats), dict(self._history))

    def restore(self, saved: SavedLedger, *, with_caveats: bool) -> None:
        self._native.load(saved.native)
        self._native.flush()
        self.reserve, self._history = saved.reserve, saved.history
        self._caveats |= saved.caveats if with_caveats else {}
