"""From SGLang's events, and the tap's reports, to ledger operations."""

from typing import Any

import msgspec

from kvbus.plugin import Errs, Ledger, Need, Scope, Tier, Tokens, Translator
from kvbus_sglang.caveats import Seen, caveats
from kvbus_sglang.events import Cleared, Events, Removed, Report, Skipped, Stored
from kvbus_sglang.options import Options
from kvbus_sglang.scopes import Unnamed, scope_of

_FULL, _WINDOW = 0, 1  # cache groups
_NO_NEED = Need.since_chunk(1)  # every block ends a chunk of one token
_TIERS = {None: Tier.GPU, "GPU": Tier.GPU, "CPU_PINNED": Tier.CPU, "DISK": Tier.DISK, "EXTERNAL": Tier.REMOTE}
_FIRST_PAD = 1_000_000
_NO_REPORT = Report(off="its reports have stopped")


class SglangTranslator(Translator[Options]):
    """Copies are counted: where scopes are hidden, each one stores and removes the same hash."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._seen = Seen()
        self._caveats: dict[str, Errs] = {}
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options, former = options, self._caveats
        self._caveats = caveats(options, self._seen)
        for reason in former.keys() - self._caveats.keys():
            self.ledger.lift(reason)
        for reason, errs in self._caveats.items():
            self.ledger.caveat(errs, reason)
        self.ledger.reserve = 1 + self._seen.paired

    def save(self) -> Any:
        return {"seen": msgspec.to_builtins(self._seen), "caveats": self._caveats}

    def restore(self, saved: Any) -> None:
        self._seen = msgspec.convert(saved["seen"], Seen)
        self._caveats = self._caveats | saved["caveats"]  # so that any which no longer apply are lifted
        self.configure(self.options)

    def _note(self, **facts: Any) -> None:
        seen = msgspec.structs.replace(self._seen, **facts)
        if seen != self._seen:
            self._seen = seen
            self.configure(self.options)

    def apply(self, events: Events) -> None:
        report, readable = events.report, True
        if events.arrays and not self._seen.arrays:
            self._note(arrays=True)
        if report:
            self._meet_tap(report)
            if report.keyed:
                self._note(twins=True)
        told = {first: Scope(*scope) for first, *scope in report.scopes} if report and report.scopes else {}
        for event in events.stock:
            if type(event) is Stored:
                try:
                    self._store(event, told)
                except (ValueError, TypeError, OverflowError) as error:
                    cause = error if type(error) is ValueError else "a field is out of range"
                    self.ledger.skip(f"a malformed store was skipped: {cause}")
            elif type(event) is Removed:
                self._remove(event)
            elif type(event) is Cleared:
                self.ledger.clear()
                self._note(media=False, twins=False)
            elif type(event) is Skipped:
                self.ledger.skip("a store that cannot be decoded was skipped" if event.was_store else None)
            else:
                readable = False
                self.ledger.skip()
                self.ledger.lost("an event that may have been a removal could not be decoded")
        if not self._seen.window:
            return
        if report:  # counts can be summed in any order, so long as none falls below 0 on the way
            self.ledger.hold(report.live, _WINDOW)
            self.ledger.drop(report.dead, _WINDOW)
        elif readable and events.stock:
            self._meet_tap(_NO_REPORT)

    def _meet_tap(self, report: Report) -> None:
        """Every batch announces the tap, so a bridge may join at any one."""
        seen = self._seen
        if report.off is None and report.window == seen.window:
            return
        if report.off is None:
            self.ledger.group(_WINDOW, report.page, Need.last(-(-report.window // report.page)))
            self._note(window=report.window, tap_off=None, tap_writes=report.scopes is not None)
            return
        if seen.window:
            self.ledger.group(_WINDOW, seen.page or 1, _NO_NEED)
        self._note(window=0, tap_off=report.off[:200], tap_writes=report.scopes is not None)

    def _store(self, event: Stored, told: dict[int, Scope]) -> None:
        tier, hashes, seen = _TIERS.get(event.medium), event.block_hashes, self._seen
        if tier is None or event.ownership:
            self.ledger.skip("blocks in a storage backend, or in a tier of an unknown name, were skipped")
            return
        if not hashes:
            return
        tokens, size = Tokens.from_msgpack(event.token_ids), event.block_size
        if size < 1 or len(tokens) - tokens.paired != len(hashes) * size:
            raise ValueError("the tokens do not fill the blocks")
        if seen.page and (size, tokens.paired) != (seen.page, seen.paired):
            raise ValueError("its page size or its token pairing is not that of earlier blocks")

        scope, nameable = None, None  # any block but a first one inherits both
        if event.parent_block_hash is None:
            scope, nameable = self._first_block(event, told.get(hashes[0]) or scope_of(event, tokens))
        self.ledger.name(
            hashes,
            tokens,
            size,
            parent=event.parent_block_hash,
            scope=scope,
            lookahead=int(tokens.paired),
            nameable=nameable,
        )
        if not seen.page:
            self.ledger.group(_FULL, size, Need.every_block())
            self._note(page=size, paired=tokens.paired)
        self.ledger.hold(hashes, _FULL, tier)
        if tier is not Tier.GPU and not seen.offloads:
            self._note(offloads=True)
        if self.options.multimodal and not seen.media and max(tokens.tolist()) >= _FIRST_PAD:
            self._note(media=True)

    def _first_block(self, event: Stored, scope: Scope | Unnamed) -> tuple[Scope | None, int | None]:
        seen = self._seen
        if scope is Unnamed.MEDIA:
            self._note(media=True)
            return Scope(), 0
        if isinstance(scope, Unnamed):
            self._note(unchained=seen.unchained or scope is Unnamed.UNCHAINED)
            return None, None
        # The ledger does not say which group or tier holds a block, so this needs there to be only one.
        others = seen.offloads or self.options.hicache or seen.window or seen.tap_off
        if _TIERS[event.medium] is Tier.GPU and not others:
            block = self.ledger.block(event.block_hashes[0])
            if block and block.held:
                self._note(twins=True)
        return scope, None

    def _remove(self, event: Removed) -> None:
        tier = _TIERS.get(event.medium)
        if tier is None or event.ownership or not event.block_hashes:
            return
        self.ledger.drop(event.block_hashes, _FULL, tier)
        if self._seen.tap_off:  # it will never report these, and they must not stay for good
            self.ledger.drop(event.block_hashes, _WINDOW, counted=False)
