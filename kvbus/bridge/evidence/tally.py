"""Weighs the verdicts on one life of a worker, and keeps its ledger's caveats in line with them."""

from collections import Counter
from collections.abc import Iterable

from kvbus.base.terms import Tier
from kvbus.bridge.evidence.disputes import Disputes
from kvbus.plugin import AgreedHit
from kvbus.plugin.doubts import CONTRADICTED
from kvbus.plugin.ledger import BridgeLedger
from kvbus.stream.messages import Verdict


class Tally:
    """Steady disagreement adds a caveat, and agreement that a doubted rule would have prevented settles that doubt."""

    def __init__(self, ledger: BridgeLedger) -> None:
        caveats = ledger.caveats()
        self._disputes = {
            errs: Disputes(errs, is_steady=reason in caveats) for errs, reason in CONTRADICTED.items()
        }
        self._disproofs = Counter[str]()  # by the doubt's reason

    def weigh(self, verdicts: Iterable[Verdict], ledger: BridgeLedger) -> None:
        if not (block_size := ledger.native.block_size):
            return
        doubts = ledger.doubts
        unexplained = {*CONTRADICTED.values(), *(doubt.reason for doubt in doubts)}
        # An error that a known cause accounts for, such as lost events, says nothing of the engine's rules.
        explained = {errs for reason, errs in ledger.caveats().items() if reason not in unexplained}
        for verdict in verdicts:
            errs = verdict.errs(block_size)
            if errs is None:
                self._agree(verdict, ledger)
            elif errs not in explained:
                self._disputes[errs].disagree(verdict)
                for doubt in doubts:
                    if doubt.errs == errs and doubt.reason not in ledger.settled:
                        del self._disproofs[doubt.reason]
        ledger.settled |= {each.reason for each in doubts if self._disproofs[each.reason] >= each.hits_needed}
        for errs, disputes in self._disputes.items():
            ledger.caveat(errs, CONTRADICTED[errs], applies=disputes.is_steady)

    def _agree(self, verdict: Verdict, ledger: BridgeLedger) -> None:
        for disputes in self._disputes.values():
            disputes.agree(verdict)
        if not verdict.predicted:
            return
        hit = AgreedHit(
            prompt_tokens=verdict.prompt_tokens,
            cached_tokens=verdict.predicted,
            tier=Tier(verdict.tier),
            block_size=ledger.native.block_size,
        )
        for doubt in ledger.doubts:
            if doubt.disproved_by and doubt.disproved_by(hit):
                self._disproofs[doubt.reason] += 1
