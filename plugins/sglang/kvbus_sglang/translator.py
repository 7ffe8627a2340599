"""Turns SGLang's events, and the tap's reports, into ledger operations."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import msgspec

from kvbus.plugin import (
    Errs,
    HitRules,
    Ledger,
    Need,
    Orphan,
    Prompt,
    RefusedError,
    Scope,
    Tier,
    Tokens,
    Translator,
)
from kvbus_sglang import tap_reports
from kvbus_sglang.adapter_loads import AdapterLoads
from kvbus_sglang.caveats import RELEASES, Observations, caveats, hides_adapters, hides_scopes, is_hybrid
from kvbus_sglang.dialect import EXTRA_KEY
from kvbus_sglang.events import Cleared, Events, Removed, Report, Skipped, Stored
from kvbus_sglang.options import Options
from kvbus_sglang.scopes import FIRST_PAD, FirstPage, Unmatchable, likely_chains, scope_of

_FULL = 0  # the cache group of full attention
_TIERS = {None: Tier.GPU, "GPU": Tier.GPU, "CPU_PINNED": Tier.CPU, "DISK": Tier.DISK, "EXTERNAL": Tier.REMOTE}
_NO_REPORT = Report(off="its reports have stopped")
_LEAST_HOST_LOAD = 10  # tokens. This is SGLang's `load_back_threshold`, which has no setting


class SglangTranslator(Translator[Options]):
    """Keeps one worker's ledger up to date."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        self._observed = Observations()
        self._loads = AdapterLoads(ledger)
        self._caveats: dict[str, Errs] = {}
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options = options
        self._loads.set_ids(options.adapter_ids)
        self._update_rules()

    def notice(self, notice: str) -> None:
        if notice == EXTRA_KEY and self.options.format != "dynamo":
            self._observe(hidden_scope=True)

    def native_chains(self, prompt: Prompt, orphan: Orphan) -> Mapping[Hashable, Iterable[int]]:
        options, adapter_id = self.options, (self.options.adapter_ids or {}).get(prompt.adapter or "")
        if prompt.adapter and (adapter_id is None or hides_adapters(options)):
            return {}
        return likely_chains(prompt, orphan, adapter_id)

    def save(self) -> Any:
        observed = msgspec.to_builtins(self._observed)
        return {"seen": observed, "caveats": self._caveats, "loads": self._loads.save()}

    def restore(self, saved: Any) -> None:
        self._observed = msgspec.convert(saved["seen"], Observations)
        self._loads.restore(saved.get("loads", {}))
        self._caveats = self._caveats | saved["caveats"]  # `configure` lifts those that no longer apply
        self.configure(self.options)

    def _update_rules(self) -> None:
        """Tell the ledger all that follows from the options and the observations."""
        self._update_caveats()
        self.ledger.reserve = 1 + self._observed.paired
        # SGLang skips a short load from the host, unless it has window KV or state to load with it.
        hybrid = is_hybrid(self.options, self._observed)
        # Another scope's blocks on the GPU would make a load look shorter than it is, and the upper bound too low.
        mixed_scopes = self._observed.hidden_scope or self.options.elastic_ep
        self.ledger.rules(HitRules(offload_gain=0 if hybrid or mixed_scopes else _LEAST_HOST_LOAD))

    def _update_caveats(self) -> None:
        former, self._caveats = self._caveats, caveats(self.options, self._observed, self._loads)
        for reason in former.keys() - self._caveats.keys():
            self.ledger.lift(reason)
        for reason, errs in self._caveats.items():
            self.ledger.caveat(errs, reason)
        # The tap runs only on releases that it knows.
        is_tapped = self._observed.window or self._observed.state
        for doubt in RELEASES.doubts:
            self.ledger.doubt(doubt, applies=RELEASES.exclude(self.options.version) and not is_tapped)

    def _observe(self, **facts: Any) -> None:
        observed = msgspec.structs.replace(self._observed, **facts)
        if observed != self._observed:
            self._observed = observed
            self._update_rules()

    def apply(self, events: Events) -> None:
        report, readable = events.report, True
        if events.arrays and not self._observed.arrays:
            self._observe(arrays=True)
        if report:
            self._update_tap_state(report)
        tap_scopes = {first: Scope(*scope) for first, *scope in (report and report.scopes) or ()}
        for event in events.engine_events:
            if type(event) is Stored:
                try:
                    self._store(event, tap_scopes)
                except (ValueError, TypeError, OverflowError) as error:
                    cause = error if type(error) in (ValueError, RefusedError) else "a field is out of range"
                    self.ledger.skip(f"a malformed store was skipped: {cause}")
            elif type(event) is Removed:
                self._remove(event)
            elif type(event) is Cleared:
                self._clear()
            elif type(event) is Skipped and event.was_store:
                self.ledger.skip("a store that cannot be decoded was skipped")
            elif type(event) is Skipped:
                self.ledger.unknown_event()
            else:
                readable = False
                self.ledger.skip()
                self.ledger.lost("an event that may have been a removal could not be decoded")
        if report and report.keyed:
            self._observe(hidden_scope=True)
        if not (self._observed.window or self._observed.state):
            return
        if report:
            tap_reports.apply_changes(self.ledger, report)
        elif readable and events.engine_events:
            self._update_tap_state(_NO_REPORT)

    def _update_tap_state(self, report: Report) -> None:
        before, now = self._observed.tap, tap_reports.state_of(report)
        if now != before:
            page = (self._observed.page or 1) if now.off else report.page
            tap_reports.declare_groups(self.ledger, before, now, page)
            writes = report.scopes is not None
            self._observe(window=now.window, state=now.state, tap_off=now.off, tap_writes_events=writes)

    def _clear(self) -> None:
        self.ledger.clear()
        self._loads.clear()
        self._observe(media=False, hidden_scope=False)
        self._update_caveats()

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
            found = tap_scopes.get(hashes[0]) or scope_of(event, tokens)
            scope, nameable = self._first_block(event, tokens, found)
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
        self.ledger.hold(hashes, _FULL, tier, counted=self._counts_copies(tier))
        if tier is not Tier.GPU and not observed.offloads:
            self._observe(offloads=True)
        if self.options.multimodal and not observed.media and max(tokens.tolist()) >= FIRST_PAD:
            self._observe(media=True)

    def _first_block(
        self, event: Stored, tokens: Tokens, scope: Scope | Unmatchable
    ) -> tuple[Scope | None, int | None]:
        """Return the `scope` and `nameable` with which to name a store that starts a prompt."""
        if scope is Unmatchable.MEDIA:
            self._observe(media=True)
            return Scope(), 0
        if isinstance(scope, Unmatchable):
            self._observe(unchained=self._observed.unchained or scope is Unmatchable.UNCHAINED)
            return None, None
        if _TIERS[event.medium] is Tier.GPU and self._can_notice_hidden_scopes():
            block = self.ledger.block(event.block_hashes[0])
            if block and block.held:
                self._observe(hidden_scope=True)
        if not scope.adapter:
            return scope, None
        first_tokens = tokens.slice(0, event.block_size + tokens.paired)
        admitted = self._loads.admit(FirstPage.of(event, tokens, scope), first_tokens)
        self._update_caveats()
        return admitted, None

    def _can_notice_hidden_scopes(self) -> bool:
        """Whether a first page that is stored while it is held must be in a scope that its event hides.

        The ledger does not say which group or tier holds a block, so there must be only one of each.
        """
        observed, options = self._observed, self.options
        return not (observed.offloads or options.hicache or options.flexkv or any(observed.tap))

    def _counts_copies(self, tier: Tier) -> bool:
        """Whether storing a held page adds a copy, as it does when each hidden scope has its own.

        The engine also repeats stores that it removes only once. FlexKV stores a node's parent again after each
        load, and HiCache stores a node on the host again whenever it backs up its window KV or state.
        """
        observed, options = self._observed, self.options
        if options.flexkv or (tier is not Tier.GPU and is_hybrid(options, observed)):
            return False
        hidden = observed.hidden_scope or hides_scopes(options, observed) or hides_adapters(options)
        return hidden or not self._can_notice_hidden_scopes()

    def _remove(self, event: Removed) -> None:
        tier = _TIERS.get(event.medium)
        if tier is None or event.ownership or not event.block_hashes:
            return
        self.ledger.drop(event.block_hashes, _FULL, tier)
        if self._observed.tap_off:  # the tap will never report these drops, so the holds would stay for ever
            for group in tap_reports.GROUPS.values():
                self.ledger.drop(event.block_hashes, group, None, counted=False)
