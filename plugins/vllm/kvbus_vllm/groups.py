"""vLLM's KV cache groups, and what each kind needs in order to resume."""

import math
from typing import NamedTuple

from kvbus.plugin import Ledger, Need
from kvbus_vllm.events import FULL, Hash, Stored

WINDOWED = frozenset({"sliding_window", "sliding_window_mla"})
CHUNKED = "chunked_local_attention"
_KNOWN = FULL | WINDOWED | {"mamba", CHUNKED, None}
NOT_CACHED = frozenset({"encoder_only_attention", "cross_attention"})  # they play no part in a hit

_SMALLEST_USUAL_BLOCK = 8
_MOST_UNCONFIRMED = 1024

NO_CHUNK_SIZE = "the model has chunked attention, whose chunk size is not in the events; set `chunk_size`"
_NO_BLOCK_SIZE = "a cache group has not yet stored a block with its size"
_MAYBE_PARTS = "the engine has stored only short prompts, which may be parts of a larger block"
PARTS = "the engine also reuses parts of blocks, which cannot be placed"


class Spec(NamedTuple):
    kind: str | None
    block_size: int
    window: int | None


class Groups:
    """Learns each group's kind and block size from its stores, and declares it to the ledger.

    A group whose blocks are larger than another's also announces where a prompt ends inside a block, as a store
    of one small block. Such a partial entry looks like a whole block until the group's true size is known.
    """

    def __init__(self, ledger: Ledger, chunk_size: int | None) -> None:
        self.specs: dict[int, Spec] = {}
        # For each group whose stores might all have been partial entries: the hashes that they held.
        self.unconfirmed: dict[int, list[Hash]] = {}
        self.hits_inside_blocks = False
        self._ledger, self._chunk_size = ledger, chunk_size

    @property
    def block_size(self) -> int:
        """The tokens between the positions at which a hit can end."""
        return math.lcm(*(spec.block_size or 1 for spec in self.specs.values()))

    @property
    def hash_size(self) -> int:
        """The tokens between vLLM's hashes."""
        return math.gcd(*(spec.block_size for spec in self.specs.values()))

    @property
    def full_block_size(self) -> int | None:
        """The block size of full attention, whose stores name every block. None if the model has none."""
        sizes = (spec.block_size for spec in self.specs.values() if spec.kind in FULL or spec.kind is None)
        return min(filter(None, sizes), default=None)

    @property
    def is_hybrid(self) -> bool:
        """Whether some group keeps only a part of each prefix."""
        return any(
            spec.kind not in FULL and (spec.kind or len(self.specs) > 1) for spec in self.specs.values()
        )

    def skips_partial_entry(self, event: Stored) -> bool:
        """Whether this GPU store is of a part of a block, which the ledger cannot place."""
        known = self.specs.get(event.group_idx or 0)
        if known is None or event.block_size >= known.block_size or len(event.block_hashes) != 1:
            return False
        self._note_partial_entries()
        return True

    def learn(self, event: Stored, *, trusted: bool) -> None:
        """Take a store's group from it. An offload tier has sizes of its own, so only GPU stores are `trusted`."""
        group = event.group_idx or 0
        known = self.specs.get(group)
        spec = (event.kv_cache_spec_kind, event.block_size, event.kv_cache_spec_sliding_window)
        if spec != known and (trusted or not known or not known.block_size):
            if known and spec[0] is None:
                spec = (known.kind, event.block_size, known.window)
            # The new one goes first, so that nothing changes if it is refused.
            self.declare(
                {group: Spec(*spec)} | {key: each for key, each in self.specs.items() if key != group}
            )
        if trusted and (not known or group in self.unconfirmed):
            self._confirm_size(event, known)

    def declare(self, specs: dict[int, Spec]) -> None:
        """Declare all the groups again, since one group's kind bears on what the others need."""
        sized = {group: spec for group, spec in specs.items() if spec.block_size}
        for group, spec in specs.items():
            need = self._need(spec, sized) if spec.block_size else Need.unknown()
            self._ledger.group(group, spec.block_size or 1, need)
        self.specs = specs
        self._ledger.caveat("low", _NO_BLOCK_SIZE, applies=len(sized) < len(specs))
        self._label_unconfirmed()

    def _confirm_size(self, event: Stored, known: Spec | None) -> None:
        group, earlier = event.group_idx or 0, self.unconfirmed.pop(event.group_idx or 0, [])
        if known and event.block_size > known.block_size:
            self._ledger.drop(earlier, group, counted=False)
            self._note_partial_entries()
        elif (
            event.kv_cache_spec_kind in FULL | {"mamba"}
            and len(event.block_hashes) == 1
            and event.parent_block_hash not in earlier
            and len(earlier) < _MOST_UNCONFIRMED
        ):
            self.unconfirmed[group] = [*earlier, *event.block_hashes]
        self._label_unconfirmed()

    def _label_unconfirmed(self) -> None:
        # A lone store of one block is usually just that. It is suspect if its group's number shows that there
        # are other groups, which would have stored a whole block too, or if no model has so small a block.
        is_suspect = len(self.specs) == 1 and any(
            group or self.specs[group].block_size < _SMALLEST_USUAL_BLOCK for group in self.unconfirmed
        )
        self._ledger.caveat("high", _MAYBE_PARTS, applies=is_suspect)

    def _note_partial_entries(self) -> None:
        # vLLM lets a hit end inside a block only in a model with Mamba layers. Others announce entries in vain.
        self.hits_inside_blocks = any(spec.kind in ("mamba", None) for spec in self.specs.values())
        self._ledger.skip(PARTS if self.hits_inside_blocks else None)

    def _need(self, spec: Spec, specs: dict[int, Spec]) -> Need:
        kind = spec.kind
        if kind in FULL or (kind is None and len(specs) == 1):
            return Need.every_block()
        if kind == "mamba":
            return Need.last(1)
        if kind in WINDOWED and spec.window:
            return Need.last(math.ceil((spec.window - 1) / spec.block_size))
        if kind == CHUNKED and self._chunk_size:
            return Need.since_chunk(self._chunk_size)

        if kind == CHUNKED:
            self._ledger.caveat("low", NO_CHUNK_SIZE)
        elif kind is None or kind in WINDOWED:
            self._ledger.caveat(
                "low", "this release does not say what its cache groups need; upgrade to 0.22"
            )
        else:
            self._ledger.caveat("low", f"a cache group is of the unknown kind {kind[:40]!r}")
        # Whatever its rule, holding every block meets it. But an unknown kind alone proves no hit.
        return Need.last(None) if any(other.kind in _KNOWN for other in specs.values()) else Need.unknown()
