"""Turns the events of kvbus's tap into ledger operations. The tap names every block, so nothing is inferred."""

from collections.abc import Sequence

import msgspec

from kvbus.plugin import Batch, Ledger, Media, Scope, Tier, Tokens, Translator
from kvbus_vllm.doubts import RELEASES
from kvbus_vllm.options import Options
from kvbus_vllm.tap_rules import LedgerGroups, declare
from kvbus_vllm_tap.messages import Begun, Cleared, Event, Evicted, Held, Named, Rules, TapBatch

_TIERS = {"gpu": Tier.GPU, "cpu": Tier.CPU, "disk": Tier.DISK}
_MAP_MARKERS = range(0x80, 0x90)  # in MessagePack
_decode = msgspec.msgpack.Decoder(TapBatch).decode


def is_from_tap(payload: bytes) -> bool:
    return bool(payload) and payload[0] in _MAP_MARKERS


def decode(payload: bytes) -> Batch:
    batch = _decode(payload)
    return Batch(batch.events, timestamp=batch.timestamp)


class TapTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._rules: Rules | None = None
        self._groups: LedgerGroups = {}
        # The tap also runs in later builds of the last minor release that it knows.
        for doubt in RELEASES.doubts:
            ledger.doubt(doubt, applies=RELEASES.exclude(options.version))

    def save(self) -> Rules | None:
        return self._rules

    def restore(self, saved: object) -> None:
        # A checkpoint may be from before the engine had a tap. Either way, a snapshot is about to replace it.
        if isinstance(saved, dict) and "hash_size" in saved:
            self._begin(msgspec.convert(saved, Rules))

    def apply(self, events: list[Event]) -> None:
        ledger = self.ledger
        for event in events:
            if type(event) is Begun:
                self._begin(event.rules)
            elif not self._rules:
                ledger.lost("the start of the tap's snapshot was missed")
                return
            elif type(event) is Named:
                self._name(event, self._rules)
            elif isinstance(event, Held | Evicted):
                change = ledger.hold if type(event) is Held else ledger.drop
                for group in self._groups.get((event.tier, event.group), ()):
                    change(_unpack(event.hashes), group, _TIERS[event.tier], counted=event.tier != "gpu")
            elif type(event) is Cleared:
                ledger.clear(_TIERS[event.tier] if self._rules.connectors else None)
            else:
                ledger.skip("the engine has offloaded blocks whose tokens its tap did not see")

    def _begin(self, rules: Rules) -> None:
        self._rules = rules
        self._groups = declare(rules, self.ledger)

    def _name(self, event: Named, rules: Rules) -> None:
        # No query has a salt that is not text, and none has prompt embeddings.
        salt = event.salt and event.salt.decode(errors="replace")
        is_opaque = event.is_opaque or (salt and salt.encode()) != event.salt
        self.ledger.name(
            _unpack(event.hashes),
            Tokens(memoryview(event.tokens).cast("I")),
            rules.hash_size,
            parent=_unpack(event.parent)[0] if event.parent else None,
            scope=Scope(event.adapter, salt or None),
            media=[Media(*item) for item in event.media],
            lookahead=rules.lookahead,
            nameable=0 if is_opaque else None,
        )


def _unpack(hashes: bytes) -> Sequence[int]:
    return memoryview(hashes).cast("Q")
