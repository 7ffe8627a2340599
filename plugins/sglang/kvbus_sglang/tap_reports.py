"""Applies the tap's reports to the ledger, in which window KV and recurrent state are each a cache group."""

from typing import NamedTuple

from kvbus.plugin import Ledger, Need, Tier
from kvbus_sglang.events import PoolChanges, Report

GROUPS = {"window": 1, "state": 2}  # full attention is group 0
_NO_NEED = Need.since_chunk(1)  # always satisfied, since every block ends a chunk of one token


class TapState(NamedTuple):
    """What the tap is reporting: a window of so many tokens, state checkpoints, or nothing and why."""

    window: int = 0
    state: bool = False
    off: str | None = None


def state_of(report: Report) -> TapState:
    """Every report says this in full, so a bridge may join at any batch."""
    if report.pools is None:
        return TapState(report.window) if report.off is None else TapState(off=report.off[:200])
    kinds = {pool.kind for pool in report.pools}
    if not kinds or kinds - GROUPS.keys() or ("window" in kinds) != (report.window > 0):
        return TapState(off="its reports cannot be read; upgrade the bridge's kvbus-sglang")
    return TapState(report.window, "state" in kinds)


def declare_groups(ledger: Ledger, before: TapState, now: TapState, page: int) -> None:
    """Require what the tap now reports, and stop requiring what it no longer does.

    SGLang resumes only where the pages of the last window all have their window KV, and where the last page
    has a state checkpoint. A copy on the host counts.
    """
    if now.window or before.window:
        ledger.group(GROUPS["window"], page, Need.last(-(-now.window // page)) if now.window else _NO_NEED)
    if now.state or before.state:
        ledger.group(GROUPS["state"], page, Need.last(1) if now.state else _NO_NEED)


def apply_changes(ledger: Ledger, report: Report) -> None:
    """Copies are counted, and gains go first, so that no count falls below 0 on the way."""
    for pool in report.pools or [PoolChanges("window", report.live, report.dead)]:
        group = GROUPS[pool.kind]
        for tier, live, dead in (Tier.GPU, pool.live, pool.dead), (Tier.CPU, pool.host_live, pool.host_dead):
            if live:
                ledger.hold(live, group, tier)
            if dead:
                ledger.drop(dead, group, tier)
