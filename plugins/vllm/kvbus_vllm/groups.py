"""vLLM's KV cache groups, and what each kind needs in order to resume."""

from typing import NamedTuple

from kvbus.plugin import Ledger, Need
from kvbus_vllm.events import Stored

FULL = frozenset({"full_attention", "mla_attention", "sink_full_attention"})
_WINDOWED = frozenset({"sliding_window", "sliding_window_mla"})
_CHUNKED = "chunked_local_attention"
_KNOWN = FULL | _WINDOWED | {"mamba", _CHUNKED, None}
NO_PART = frozenset({"encoder_only_attention", "cross_attention"})

_NO_CHUNK_SIZE = "the model has chunked attention, whose chunk size is not in the events; set `chunk_size`"
_NO_BLOCK_SIZE = "a cache group has not yet stored a block with its size"


class Spec(NamedTuple):
    kind: str | None
    block_size: int
    window: int | None


class Groups:
    def __init__(self, ledger: Ledger, chunk_size: int | None) -> None:
        self.specs: dict[int, Spec] = {}
        self._ledger, self._chunk_size = ledger, chunk_size

    def is_inside_a_block(self, event: Stored) -> bool:
        known = self.specs.get(event.group_idx or 0)
        return known is not None and event.block_size < known.block_size and len(event.block_hashes) == 1

    def learn(self, event: Stored, *, trusted: bool) -> None:
        """An offload tier has block sizes of its own, so its word only stands in for a `trusted` one."""
        group = event.group_idx or 0
        known = self.specs.get(group)
        spec = (event.kv_cache_spec_kind, event.block_size, event.kv_cache_spec_sliding_window)
        if spec == known or (known and known.block_size and not trusted):
            return
        if known and spec[0] is None:
            spec = (known.kind, event.block_size, known.window)
        # The new one goes first, so that nothing changes if it is refused.
        self.declare({group: Spec(*spec)} | {key: each for key, each in self.specs.items() if key != group})

    def declare(self, specs: dict[int, Spec]) -> None:
        """All of them, as one group's kind bears on the others' needs."""
        sized = {group: spec for group, spec in specs.items() if spec.block_size}
        for group, spec in specs.items():
            need = self._need(spec, sized) if spec.block_size else Need.unknown()
            self._ledger.group(group, spec.block_size or 1, need)
        self.specs = specs
        if len(sized) < len(specs):
            self._ledger.caveat("low", _NO_BLOCK_SIZE)
        else:
            self._ledger.lift(_NO_BLOCK_SIZE)

    def _need(self, spec: Spec, specs: dict[int, Spec]) -> Need:
        kind = spec.kind
        if kind in FULL or (kind is None and len(specs) == 1):
            return Need.every_block()
        if kind == "mamba":
            return Need.last(1)
        if kind in _WINDOWED and spec.window:
            return Need.last(-((1 - spec.window) // spec.block_size))
        if kind == _CHUNKED:
            if self._chunk_size:
                return Need.since_chunk(self._chunk_size)
            self._ledger.caveat("low", _NO_CHUNK_SIZE)
            return Need.unknown()

        if kind is None or kind in _WINDOWED:
            self._ledger.caveat(
                "low", "this release does not say what its cache groups need; upgrade to 0.22"
            )
        else:
            self._ledger.caveat("low", f"a cache group is of the unknown kind {kind[:40]!r}")
        # Whatever its rule, holding every block meets it. But an unknown kind alone proves no hit.
        return Need.last(None) if any(other.kind in _KNOWN for other in specs.values()) else Need.unknown()
