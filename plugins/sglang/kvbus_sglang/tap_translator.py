"""Turns what the tap sends on its own socket into ledger operations. It gives every rule and scope."""

from collections.abc import Sequence

import msgspec

from kvbus.plugin import Batch, HitRules, Ledger, Need, Scope, Tier, Tokens, Translator
from kvbus_sglang import caveats, tap_reports
from kvbus_sglang.options import Options
from kvbus_sglang.scopes import FIRST_PAD, Unmatchable, request_salt
from kvbus_sglang.tap.serving.messages import Evicted, Held, Named, Rules, TapBatch

_GROUPS = {"full": 0, **tap_reports.GROUPS}
_TIERS = {"gpu": Tier.GPU, "cpu": Tier.CPU}
_decode = msgspec.msgpack.Decoder(TapBatch).decode


def is_from_tap(payload: bytes) -> bool:
    """Whether it is a small MessagePack map. SGLang's own batches are arrays."""
    return b"\x80" <= payload[:1] <= b"\x8f"


def decode(payload: bytes) -> Batch:
    batch = _decode(payload)
    return Batch(batch, timestamp=batch.timestamp)


class TapTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._rules: Rules | None = None
        self._adapters_by_key: dict[int, str | None] = {}

    def save(self) -> Rules | None:
        return self._rules

    def restore(self, saved: object) -> None:
        if isinstance(saved, dict) and "page" in saved:  # or else it was saved from SGLang's own events
            self._declare(msgspec.convert(saved, Rules))

    def apply(self, events: TapBatch) -> None:
        if events.rules:
            self._declare(events.rules)
        if not (rules := self._rules):
            self.ledger.lost("the start of the tap's snapshot was missed")
            return
        for change in events.changes:
            if isinstance(change, Named):
                self._name(change, rules)
            elif not isinstance(change, Held | Evicted):
                self.ledger.clear()
                self.ledger.lift(caveats.MEDIA)
            elif change.pool == "full" or not rules.pools_off:
                operation = self.ledger.hold if isinstance(change, Held) else self.ledger.drop
                group = _GROUPS[change.pool]
                operation(_unpack(change.hashes), group, _TIERS[change.tier], counted=change.pool != "full")

    def _declare(self, rules: Rules) -> None:
        ledger = self.ledger
        if not self._rules:
            ledger.group(_GROUPS["full"], rules.page, Need.every_block())
            pools = tap_reports.TapState(rules.window, rules.state)
            tap_reports.declare_groups(ledger, tap_reports.TapState(), pools, rules.page)
            ledger.reserve = 1 + rules.lookahead
            ledger.rules(HitRules(offload_gain=rules.least_host_load))
        if rules.pools_off:
            ledger.caveat("high", f"the cache tap is off: {rules.pools_off}")
        ledger.caveat("low", caveats.HIDES_STORAGE, applies=rules.has_storage)
        self._rules = rules
        self._adapters_by_key = {0: None} | {key: name for name, key in rules.adapters.items()}

    def _name(self, run: Named, rules: Rules) -> None:
        tokens = memoryview(run.tokens).cast("I")
        salt = request_salt(run.salt)
        if salt is Unmatchable.MEDIA or (self.options.multimodal and max(tokens) >= FIRST_PAD):
            self.ledger.caveat("low", caveats.MEDIA)
        # Any other key is a request's own, or the id of an adapter's earlier load. No query can give either.
        scope = None
        if run.key in self._adapters_by_key and not isinstance(salt, Unmatchable):
            scope = Scope(self._adapters_by_key[run.key], salt)
        is_first = run.parent is None
        self.ledger.name(
            _unpack(run.hashes),
            Tokens(tokens),
            rules.page,
            parent=run.parent,
            scope=(scope or Scope()) if is_first else None,
            lookahead=rules.lookahead,
            nameable=0 if is_first and not scope else None,
        )


def _unpack(hashes: bytes) -> Sequence[int]:
    return memoryview(hashes).cast("Q")
