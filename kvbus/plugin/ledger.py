"""The ledger records what one worker's cache holds, and works out where that worker can resume a prompt.

A plugin's translator reports two kinds of fact, which are kept apart because engines report them apart.
`name` ties the engine's own ("native") hashes to a parent and to tokens, from which the ledger computes
hashes that are the same for every engine. `hold` and `drop` say which cache groups have a copy of a block,
and in which tier. A hold may arrive before its name, and a child before its parent.

A named block is therefore in one of these states. It is unplaced while its chain of parents does not reach
the first block of a prompt, and unscoped while its adapter and salt are unknown. In either state it is not
published, and neither are its descendants. Otherwise it is resumable whenever it is held, ends on a block
boundary of every cache group, and every group has the blocks that its `Need` asks for. The bridge publishes
the resumable blocks and the path to each, and nothing about groups, copies or native hashes.

The ledger never guesses in the worker's favour. When events are lost, it drops every hold but keeps the
names. A later GPU store in a full-attention group then brings back that block's ancestors, since the engine
must have had them. Whatever may make answers too low or too high is recorded as a caveat, and the caveats
decide the worker's accuracy: "exact" only if there are none.

Memory is bounded. An evicted block keeps its name while it has descendants, so they are resumable again when
it returns. Other evicted blocks, and unplaced ones, wait in one bounded queue and are then forgotten.

This module is the interface. The work is done in C++: see kvbus/native/ledger/ledger.hpp.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from kvbus.base.errors import RefusedError
from kvbus.base.hashing import CanonicalHash, Media
from kvbus.base.terms import Tier
from kvbus.native import _native
from kvbus.plugin.doubts import CONTRADICTED, Doubt, Errs

Tokens: TypeAlias = _native.Tokens
NativeHash: TypeAlias = int | bytes  # the engine's own hash of a block

SPARE_NAMES = 4096  # the least room in the queue of evicted and unplaced blocks
MOST_HELD = 1 << 25
_MOST_CAVEATS = 32
_UNKNOWN_STORE = (
    "the engine sent an event of an unknown type, which may have stored blocks; upgrade the plugin"
)
_UNKNOWN_REMOVAL = (
    "the engine sent an event of an unknown type, which may have removed blocks; upgrade the plugin"
)
_ADAPTER_NUMBERS = 1 << 15  # checkpoints store these numbers, so the range cannot change
_MOST_ADAPTERS = _ADAPTER_NUMBERS // 2  # so that a free number is quick to find


class Scope(NamedTuple):
    """The adapter and salt that a block is cached under. There is no model here, as a worker has only one.

    Attributes:
        adapter: The name of the LoRA adapter, or None for the base model.
        salt: The request's cache salt, or None if it had none.
    """

    adapter: str | None = None
    salt: str | None = None


_PLAIN = Scope()


class Need(NamedTuple):
    """Which blocks a cache group must hold for the engine to resume a prompt at a given block.

    Create one with `every_block`, `last`, `since_chunk` or `unknown`. The fields are their encoding.
    """

    kind: int
    span: int = 0
    sink: int = 0

    @classmethod
    def every_block(cls) -> "Need":
        """The group needs every block of the prefix, as full attention does.

        After a loss of events, a GPU store in such a group also proves that the earlier blocks are there.
        """
        return cls(0)

    @classmethod
    def last(cls, blocks: int | None, sink: int = 0) -> "Need":
        """The group needs only the latest blocks, as a sliding window or a recurrent state does.

        Args:
            blocks: How many it needs. None means that the window is unknown, so the whole prefix is required.
            sink: How many blocks at the start of the prompt it needs as well.
        """
        return cls(1, 2**31 if blocks is None else min(max(blocks, 1), 2**31), sink)

    @classmethod
    def since_chunk(cls, tokens: int) -> "Need":
        """The group needs the blocks since the last multiple of `tokens`, as chunked local attention does."""
        return cls(2, tokens)

    @classmethod
    def unknown(cls) -> "Need":
        """The group's rule is unknown. It is never satisfied, so the worker matches nothing."""
        return cls(3)


@dataclass(frozen=True, kw_only=True)
class HitRules:
    """What the engine asks of a cache hit, beyond each group's `Need`. The defaults ask nothing.

    Attributes:
        minimum_hit: The engine drops a hit of this many tokens or fewer.
        offload_step: A hit that needs a tier slower than the GPU ends on a multiple of this many tokens.
        offload_gain: Such a hit must also be at least this many tokens longer than the GPU's own hit.
        offload_alone: Past the GPU's own hit, every block must come from the slower tiers, even if the GPU
            still has some of them.
        offload_whole_prompts: The engine loads a prompt that ends exactly where such a hit could, and computes
            only its last token again. The hit then counts as all but the prompt's last block.
    """

    minimum_hit: int = 0
    offload_step: int = 1
    offload_gain: int = 0
    offload_alone: bool = False
    offload_whole_prompts: bool = False


class Block(NamedTuple):
    """What the ledger knows about a named block.

    Attributes:
        parent: The parent's native hash, or None for a first block. An integer hash comes back unsigned, and
            a bytes hash comes back folded to a 64-bit integer. The ledger accepts these forms too.
        end: The tokens from the start of the prompt to the end of this block. It is valid only if `placed`.
        placed: Whether its ancestors are known, back to the first block of a prompt.
        scoped: Whether it is placed, and its adapter and salt are known too.
        held: Whether any cache group has a copy, in any tier.
        has_children: Whether the ledger knows any block that follows it.
    """

    parent: int | None
    end: int
    placed: bool
    scoped: bool
    held: bool
    has_children: bool


class Orphan(NamedTuple):
    """A store whose parent the ledger cannot place, as `Translator.native_chains` is told of it.

    Attributes:
        parent: The parent's native hash, in the form in which the translator passed it to `Ledger.name`.
        block_size: The tokens in each of the store's blocks.
        lookahead: The tokens after a block that its hash covers too.
    """

    parent: NativeHash
    block_size: int
    lookahead: int


class Ledger:
    """The record of one worker's cache, which a `Translator` keeps up to date. The bridge creates it.

    An operation that refuses its arguments raises ValueError, and leaves every hold as it was.

    Attributes:
        reserve: The tokens at a prompt's end that the engine always computes. A prefix of n tokens matches
            only in a prompt of at least n + reserve. It is 1 unless the translator sets it.
        unplaced_reason: The reason that is published while some held blocks are unplaced. A translator that
            knows the cause may replace it, in the form "cause; remedy".
    """

    def __init__(self, canonical: CanonicalHash, model: str) -> None:
        self.reserve = 1
        self.unplaced_reason = (
            "some blocks cannot be placed: their parent or their tokens were never announced"
        )
        self._native = _native.Ledger(canonical.native, SPARE_NAMES, MOST_HELD)
        self._canonical, self._model = canonical, model
        self._cap, self._skipped, self._rules = MOST_HELD, 0, HitRules()
        self._plain: tuple[int, int] | None = None  # `_resolve` of the usual scope, once it is known
        self._clears = 0
        self._before_orphan: Callable[[Orphan], None] | None = None
        self._limit: int | None = None  # the plugin's
        self._caveats: dict[str, Errs] = {}
        self._doubts: dict[str, Doubt] = {}  # by reason
        self._history: dict[str, str] = {}  # why blocks may be missing, until the cache is next cleared
        self._adapters: dict[int, str] = {}  # by their number in the native ledger
        self._numbers: dict[str, int] = {}  # the reverse of that, for the adapters that have been looked up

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
        """Record which tokens a chain of consecutive blocks covers. This does not make them held.

        Args:
            hashes: The blocks' native hashes, in prompt order.
            tokens: `block_size` tokens for each block, followed by the last block's `lookahead` tokens.
            block_size: The tokens in each block.
            parent: The native hash of the block before them, or None if they start a prompt.
            scope: Their adapter and salt, or None if those are unknown. A first block with None is not
                published, nor are its descendants, until `rescope`. A child always inherits its parent's
                adapter and salt, and if it gives an adapter, that must be the parent's.
            media: The media items that start in these blocks, with offsets that count from the start of
                `tokens`.
            lookahead: The tokens after a block that must also match for the block to be reused, as with
                EAGLE.
            nameable: How many of the blocks a query could match, or None for all. The later ones depend on
                something that no query can give, so they and their descendants are never published.

        Raises:
            ValueError: The tokens do not fill the blocks, a hash is repeated, or the blocks contradict
                earlier ones in their adapter, depth or lookahead.
        """
        if self._before_orphan and parent is not None and not self._native.is_placed(parent):
            self._before_orphan(Orphan(parent, block_size, lookahead))
        marks = self._canonical.marks(media) if media else ()
        resolved = self._plain if scope == _PLAIN else None
        if resolved is None and scope is not None:
            resolved = self._resolve(scope)
        self._native.name(hashes, tokens, block_size, parent, resolved, marks, lookahead, nameable)

    def rescope(self, root: NativeHash, scope: Scope) -> None:
        """Give `scope` to the first block `root`, which was named without one, and to its descendants.

        This does nothing if `root` is not such a block.
        """
        self._native.rescope(root, self._resolve(scope))

    def count_back(self, hashes: Sequence[NativeHash], block_size: int) -> None:
        """Place the blocks of a group whose stores skip some, and whose blocks are smaller than another's.

        The hashes must come in unbroken runs that each end on a named block. Going back from there, each
        unknown hash is taken to end `block_size` tokens before the next. No tokens are needed, so such a block
        cannot be the `parent` in `name`. Hashes that cannot be placed in this way stay as they were.

        Args:
            hashes: The native hashes that one store lists, in prompt order.
            block_size: The tokens in each of the group's blocks.

        Raises:
            ValueError: `block_size` is 0, or no group has been declared.
        """
        self._native.count_back(hashes, block_size)

    def find(self, tokens: Tokens, parent: NativeHash | None = None, scope: Scope | None = None) -> list[int]:
        """Return the native hashes of the named blocks, held or not, that end after exactly these tokens.

        Blocks with media, and blocks whose adapter or salt is unknown, are never found.

        Args:
            tokens: The tokens of one or more blocks, followed by the last block's lookahead tokens, if any.
            parent: The native hash of the block before them, or None if they start a prompt.
            scope: The adapter and salt to search in, if they start a prompt.
        """
        return self._native.find(tokens, parent, None if scope is None else self._resolve(scope))

    def rules(self, rules: HitRules) -> None:
        """Replace the hit rules. A checkpoint does not keep them, so declare them again in `restore`.

        Raises:
            ValueError: A number is out of range.
        """
        numbers = rules.minimum_hit, rules.offload_step, rules.offload_gain
        if not all(0 <= number <= 2**30 for number in numbers):
            raise RefusedError("a hit rule's number of tokens is out of range")
        self._native.rules(*numbers, rules.offload_alone)
        self._rules = rules

    def group(self, group: int, block_size: int, need: Need) -> None:
        """Declare a cache group, before its first `hold`. A second declaration replaces the first.

        Args:
            group: The group's number.
            block_size: The tokens in each of its blocks.
            need: Which blocks it must hold for the engine to resume.

        Raises:
            ValueError: A number is out of range, a size is 0, or there would be more than 64 groups.
        """
        if not all(0 <= number < 2**32 for number in (group, block_size, *need)):
            raise RefusedError("a cache group's number, block size or window is out of range")
        self._native.group(group, need.kind, block_size, need.span, need.sink)

    def hold(
        self, hashes: Sequence[NativeHash], group: int = 0, tier: Tier = Tier.GPU, *, counted: bool = True
    ) -> None:
        """Record that a cache group has stored these blocks. They may be named before or afterwards.

        Args:
            hashes: The blocks' native hashes.
            group: The group's number.
            tier: Where the copies are.
            counted: Whether this adds a copy, so that two holds need two drops. If not, the block has one
                copy.

        Raises:
            ValueError: The group has not been declared, or a hash is neither an integer nor bytes.
        """
        self._native.hold(hashes, group, tier, counted)

    def drop(
        self,
        hashes: Sequence[NativeHash],
        group: int = 0,
        tier: Tier | None = Tier.GPU,
        *,
        counted: bool = True,
    ) -> None:
        """Record that a cache group has evicted these blocks. Unknown hashes and groups are ignored.

        Args:
            hashes: The blocks' native hashes.
            group: The group's number.
            tier: The tier that they left, or None for every tier.
            counted: Whether this removes one copy. If not, it removes them all.
        """
        self._native.drop(hashes, group, tier, counted)

    def move(self, hashes: Sequence[NativeHash], group: int, tier: Tier) -> None:
        """Record that `group` now has the blocks with these `hashes` in `tier` only, if it holds them."""
        self._native.move(hashes, group, tier)

    def clear(self, tier: Tier | None = None) -> None:
        """Record that the worker holds nothing in `tier` or, with None, nothing at all.

        An empty cache is known exactly, so None also ends the effects of `lost` and `skip` on the accuracy.
        """
        self._clears += tier in (None, Tier.GPU)
        if tier is None:
            self._native.clear()
            self._history.clear()
            self._forget_adapters()
        else:
            self._native.clear_tier(tier)

    def clear_adapter(self, adapter: str, *, keep_names: bool = False) -> None:
        """Drop every block of this adapter, as when other weights have been loaded under its name.

        Args:
            adapter: The adapter's name.
            keep_names: Set it if the engine may still use those blocks. As after `lost`, a later store then
                brings its prefix back. The translator should add a caveat too.
        """
        self._native.clear_adapter(self._number(adapter), keep_names)

    def limit(self, blocks: int) -> None:
        """Declare that the worker cannot hold more than this many `blocks`.

        If the ledger comes to hold more, it assumes that it missed evictions, and drops its oldest leaf
        blocks.
        """
        self._limit = min(max(blocks, 1), 2**32)
        self._apply_limits()

    def lost(self, reason: str) -> None:
        """Record that events were lost, so any block may have been evicted.

        Every hold is dropped. The names stay, so that later stores can bring prefixes back. Until the next
        `clear()`, answers are labelled as possibly too low, and `reason` is published.
        """
        self._native.lose()
        self._history["lost"] = reason

    def skip(self, reason: str | None = None) -> None:
        """Count an event that the translator ignored.

        Give a `reason` if blocks will be missing as a result. Until the next `clear()`, answers are then
        labelled as possibly too low, and the reason is published.
        """
        self._skipped += 1
        if reason:
            self._history["skipped"] = reason

    def unknown_event(self) -> None:
        """Count an event of a type that the translator does not know.

        It may have been a store or a removal, so the worker is an `estimate` until the next `clear()`. The blocks
        stay, as a harmless event in every batch would otherwise leave nothing to match.
        """
        self._skipped += 1
        self._history["unknown"] = _UNKNOWN_STORE

    def doubt(self, doubt: Doubt, *, applies: bool = True) -> None:
        """Label the answers as `caveat` does, for a rule that the engine may have and that no event would show.

        A checkpoint does not keep doubts, so raise them again in `restore`.

        Args:
            doubt: The rule.
            applies: If false, the doubt is withdrawn instead.
        """
        if applies:
            self._doubts[doubt.reason] = doubt
        else:
            self._doubts.pop(doubt.reason, None)

    def caveat(self, errs: Errs, reason: str, *, applies: bool = True) -> None:
        """Label the worker's answers as possibly wrong, until `lift` is called with the same reason.

        Args:
            errs: "high" if answers may be too high, or "low" if they may be too low.
            reason: Why. It is published, so it must not contain a token or a salt.
            applies: If false, the caveat is lifted instead.
        """
        if not applies:
            self.lift(reason)
        elif len(self._caveats) < _MOST_CAVEATS or errs not in self._caveats.values():
            self._caveats[reason] = errs

    def lift(self, reason: str) -> None:
        """Remove the caveat that has this `reason`, if there is one."""
        self._caveats.pop(reason, None)

    @property
    def complete(self) -> bool:
        """Whether every event since the cache was last empty has been seen."""
        return "lost" not in self._history

    def block(self, block: NativeHash) -> Block | None:
        """Return what is known about the block with this native hash, or None if it has not been named."""
        found = self._native.describe(block)
        return None if found is None else Block(*found)

    def copies(self, block: NativeHash, group: int = 0, tier: Tier = Tier.GPU) -> int:
        """Return how many copies `group` has in `tier` of the named `block`."""
        return self._native.copies(block, group, tier)

    def descendants(self, block: NativeHash, most: int) -> list[int]:
        """Return the native hashes of up to `most` descendants of `block`, held or not, parents first."""
        return self._native.descendants(block, most)

    def _apply_limits(self) -> None:
        self._native.limit(min(self._limit or self._cap, self._cap))

    def _resolve(self, scope: Scope) -> tuple[int, int]:
        """The scope as the native ledger takes it."""
        adapter, salt = scope
        state = self._canonical.first_state(self._model, adapter, salt)
        number = self._numbers.get(adapter or "")
        resolved = state, self._number(adapter or "") if number is None else number
        if scope == _PLAIN:
            self._plain = resolved
        return resolved

    def _number(self, adapter: str) -> int:
        """The adapter's own number, which is the first free one from a hash of its name on.

        Checkpoints from 0.1.0 have no list of adapters, and their blocks carry that hash.
        """
        number = self._canonical.digest("adapter", adapter) % _ADAPTER_NUMBERS
        while self._adapters.get(number, adapter) != adapter:
            number = (number + 1) % _ADAPTER_NUMBERS
        if number not in self._adapters and len(self._adapters) == _MOST_ADAPTERS:
            self._native.clear()
            self._forget_adapters()
            self.lost(f"the engine has used over {_MOST_ADAPTERS} adapters, so its blocks were forgotten")
            return self._number(adapter)
        self._adapters[number], self._numbers[adapter] = adapter, number
        return number

    def _forget_adapters(self) -> None:
        self._adapters.clear()
        self._numbers.clear()
        self._plain = None


class SavedLedger(msgspec.Struct):
    """A ledger as a checkpoint stores it. The field names are part of the stored format."""

    native: memoryview  # so that decoding does not copy it; see kvbus/native/ledger/storing.cpp
    reserve: Annotated[int, msgspec.Meta(ge=0, le=2**31)]
    caveats: dict[str, Errs]
    history: dict[str, str]
    adapters: dict[int, str] = {}
    limit: Annotated[int, msgspec.Meta(ge=1, le=2**32)] | None = None  # the plugin's, without the operator's


class BridgeLedger(Ledger):
    """A ledger with the further operations that only the bridge uses. Plugins see it as a `Ledger`.

    Attributes:
        settled: The reasons of the doubts that the engine's reported hits have disproved.
    """

    def __init__(self, canonical: CanonicalHash, model: str) -> None:
        super().__init__(canonical, model)
        self.native = self._native
        self.settled: frozenset[str] = frozenset()

    @property
    def doubts(self) -> list[Doubt]:
        """The doubts that the translator has raised, settled or not."""
        return list(self._doubts.values())

    @property
    def loads_whole_prompts(self) -> bool:
        return self._rules.offload_whole_prompts

    def keep_evidence_of(self, earlier: "BridgeLedger") -> None:
        """Take over what reported hits have shown of the engine's rules, which a new snapshot does not change."""
        self.settled = earlier.settled
        for errs, reason in CONTRADICTED.items():
            self.caveat(errs, reason, applies=reason in earlier.caveats())

    def caveats(self) -> dict[str, Errs]:
        """Return each reason why answers may be wrong, with the direction of the error."""
        native = self._native
        reasons = list(self._history.values())
        if native.unplaced:
            reasons.append(self.unplaced_reason)
        if native.unscoped:
            reasons.append("some blocks are of an unknown adapter or salt")
        if native.forgotten:
            reasons.append("some blocks were forgotten to stay within bounds")
        caveats = self._caveats.copy()
        for reason, doubt in self._doubts.items():
            if reason not in self.settled:
                caveats[reason] = doubt.errs
        if not reasons:
            return caveats
        caveats |= dict.fromkeys(reasons, "low")
        if "unknown" in self._history:
            caveats[_UNKNOWN_REMOVAL] = "high"
        # Blocks on the GPU that are not known here can leave too little to load, so that the hit ends with them.
        if self._rules.offload_gain > native.block_size and any(
            native.entries_marked(tier + 1) for tier in Tier if tier is not Tier.GPU
        ):
            caveats["the engine skips a short load, and may have more on the GPU than is known"] = "high"
        return caveats

    @property
    def clears(self) -> int:
        """How many times the GPU's cache has been emptied."""
        return self._clears

    def counters(self) -> dict[str, int]:
        native = self._native
        names = ("held", "names", "orphans", "unplaced", "unscoped", "forgotten")
        tiers = {tier.name.lower(): native.entries_marked(tier + 1) for tier in Tier}
        totals = {"skipped": self._skipped, "returned": native.returned}
        return totals | {name: getattr(native, name) for name in names} | tiers

    def flush(self) -> tuple[bytes, bytes]:
        """Return the hashes and marks of the entries that have changed since the last call."""
        return self._native.flush()

    def before_orphans(self, listener: Callable[[Orphan], None] | None) -> None:
        """Have `listener` called just before blocks are named under a parent that is not placed. It may place it."""
        self._before_orphan = listener

    def cap(self, blocks: int) -> None:
        """Set the operator's limit on held blocks, which a plugin's `limit` cannot raise."""
        self._cap = blocks
        self._apply_limits()

    def save(self) -> SavedLedger:
        caveats, history, adapters = dict(self._caveats), dict(self._history), dict(self._adapters)
        return SavedLedger(
            memoryview(self._native.save()), self.reserve, caveats, history, adapters, self._limit
        )

    def restore(self, saved: SavedLedger, *, with_caveats: bool) -> None:
        """Load a checkpoint into this new ledger. Leave out its caveats if the options have changed since."""
        self._native.load(saved.native)
        self._limit = saved.limit or self._limit
        self._apply_limits()
        self._native.flush()
        self._forget_adapters()
        self._adapters |= saved.adapters
        self.reserve, self._history = saved.reserve, saved.history
        self._caveats |= saved.caveats if with_caveats else {}
