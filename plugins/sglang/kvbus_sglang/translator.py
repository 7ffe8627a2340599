"""Turns SGLang's events, and the tap's reports, into ledger operations."""

from typing import Any

import msgspec

from kvbus.plugin import Errs, Ledger, Need, Scope, Tier, Tokens, Translator
from kvbus_sglang.caveats import Observations, caveats
from kvbus_sglang.events import Cleared, Events, Removed, Report, Skipped, Stored
from kvbus_sglang.options import Options
from kvbus_sglang.scopes import Unmatchable, scope_of

_FULL, _WINDOW = 0, 1  # cache groups
_NO_NEED = Need.since_chunk(1)  # always satisfied, since every block ends a chunk of one token
_TIERS = {None: Tier.GPU, "GPU": Tier.GPU, "CPU_PINNED": Tier.CPU, "DISK": Tier.DISK, "EXTERNAL": Tier.REMOTE}
_FIRST_PAD = 1_000_000
_NO_REPORT = Report(off="its reports have stopped")


class SglangTranslator(Translator[Options]):
    """Keeps one worker's ledger up to date.

    It counts the copies of each page, because a release that hides scopes stores and removes the same hash
    once for each scope.
    """

    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._observed = Observations()
        self._caveats: dict[str, Errs] = {}
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options, former = options, self._caveats
        self._caveats = caveats(options, self._observed)
        for reason in former.keys() - self._caveats.keys():
            self.ledger.lift(reason)
        for reason, errs in self._caveats.items():
            self.ledger.caveat(errs, reason)
        self.ledger.reserve = 1 + self._observed.paired

    def save(self) -> Any:
        return {"seen": msgspec.to_builtins(self._observed), "caveats": self._caveats}

    def restore(self, saved: Any) -> None:
        self._observed = msgspec.convert(saved["seen"], Observations)
        self._caveats = self._caveats | saved["caveats"]  # `configure` lifts those that no longer apply
        self.configure(self.options)

    def _observe(self, **facts: Any) -> None:
        observed = msgspec.structs.replace(self._observed, **facts)
        if observed != self._observed:
            self._observed = observed
            self.configure(self.options)

    def apply(self, events: Events) -> None:
        report, readable = events.report, True
        if events.arrays and not self._observed.arrays:
            self._observe(arrays=True)
        if report:
            self._update_tap_state(report)
            if report.keyed:
                self._observe(hidden_scope=True)
        tap_scopes = (
            {first: Scope(*scope) for first, *scope in report.scopes} if report and report.scopes else {}
        )
        for event in events.engine_events:
            if type(event) is Stored:
                try:
                    self._store(event, tap_scopes)
                except (ValueError, TypeError, OverflowError) as error:
                    cause = error if type(error) is ValueError else "a field is out of range"
                    self.ledger.skip(f"a malformed store was skipped: {cause}")
            elif type(event) is Removed:
                self._remove(event)
            elif type(event) is Cleared:
                self.ledger.clear()
                self._observe(media=False, hidden_scope=False)
            elif type(event) is Skipped:
                self.ledger.skip("a store that cannot be decoded was skipped" if event.was_store else None)
            else:
                readable = False
                self.ledger.skip()
                self.ledger.lost("an event that may have been a removal could not be decoded")
        if not self._observed.window:
            return
        if report:  # gains go first, so that no count falls below 0 on the way
            self.ledger.hold(report.live, _WINDOW)
            self.ledger.drop(report.dead, _WINDOW)
        elif readable and events.engine_events:
            self._update_tap_state(_NO_REPORT)

    def _update_tap_state(self, report: Report) -> None:
        """Every batch announces the tap, so a bridge may join at any one."""
        observed = self._observed
        if report.off is None and report.window == observed.window:
            return
        if report.off is None:
            self.ledger.group(_WINDOW, report.page, Need.last(-(-report.window // report.page)))
            self._observe(window=report.window, tap_off=None, tap_writes_events=report.scopes is not None)
            return
        if observed.window:
            self.ledger.group(_WINDOW, observed.page or 1, _NO_NEED)
        self._observe(window=0, tap_off=report.off[:200], tap_writes_events=report.scopes is not None)

    def _store(self, event: Stored, tap_scopes: dict[int, Scope]) -> None:
        tier, hashes, observed = _TIERS.get(event.medium), event.block_hashes, self._observed
        if tier is None or event.ownership:
            self.ledger.skip("blocks in a storage backend, or in a tier of an unknown name, were skipped")
            return
        if not hashes:
            return
        tokens, size = Tokens.from_msgpack(event.token_ids), event.block_size
        if size < 1 or len(tokens) - tokens.paired != len(hashes) * size:
            raise ValueError("the tokens do not fill the blocks")
        if observed.page and (size, tokens.paired) != (observed.page, observed.paired):
            raise ValueError("its page size or its token pairing is not that of earlier blocks")

        scope, nameable = None, None  # a block with a parent inherits both from it
        if event.parent_block_hash is None:
            scope, nameable = self._first_block(event, tap_scopes.get(hashes[0]) or scope_of(event, tokens))
        self.ledger.name(
            hashes,
            tokens,
            size,
            parent=event.parent_block_hash,
            scope=scope,
            lookahead=int(tokens.paired),
            nameable=nameable,
        )
        if not observed.page:
            self.ledger.group(_FULL, size, Need.every_block())
            self._observe(page=size, paired=tokens.paired)
        self.ledger.hold(hashes, _FULL, tier)
        if tier is not Tier.GPU and not observed.offloads:
            self._observe(offloads=True)
        if self.options.multimodal and not observed.media and max(tokens.tolist()) >= _FIRST_PAD:
            self._observe(media=True)

    def _first_block(self, event: Stored, scope: Scope | Unmatchable) -> tuple[Scope | None, int | None]:
        observed = self._observed
        if scope is Unmatchable.MEDIA:
            self._observe(media=True)
            return Scope(), 0
        if isinstance(scope, Unmatchable):
            self._observe(unchained=observed.unchained or scope is Unmatchable.UNCHAINED)
            return None, None
        # A first page that is stored while it is held has a hidden scope. The ledger does not say which group
        # or tier holds a block, so this test works only while there is one of each.
        others = observed.offloads or self.options.hicache or observed.window or observed.tap_off
        if _TIERS[event.medium] is Tier.GPU and not others:
            block = self.ledger.block(event.block_hashes[0])
            if block and block.held:
                self._observe(hidden_scope=True)
        return scope, None

    def _remove(self, event: Removed) -> None:
        tier = _TIERS.get(event.medium)
        if tier is None or event.ownership or not event.block_hashes:
            return
        self.ledger.drop(event.block_hashes, _FULL, tier)
        if self._observed.tap_off:  # the tap will never report these drops, so the holds would stay for ever
            self.ledger.drop(event.block_hashes, _WINDOW, counted=False)
