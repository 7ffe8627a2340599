"""Gives the ledger the hit rule that the tap reports, and labels whatever a ledger cannot express."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from kvbus.plugin import Errs, HitRules, Ledger, Need
from kvbus_vllm_tap.messages import Group, Rules, TierName

# For a tier and one of the engine's groups, the ledger's groups in which its blocks count.
LedgerGroups: TypeAlias = dict[tuple[TierName, int], list[int]]

_OFFLOAD_TIERS: tuple[TierName, ...] = ("cpu", "disk")
_FOR_OFFLOAD = 1 << 30  # added to a group's number


def declare(rules: Rules, ledger: Ledger) -> LedgerGroups:
    ledger.reserve = max(rules.reserve, rules.lookahead)
    chunk = _offload_chunk(rules)
    ledger.rules(
        HitRules(
            minimum_hit=rules.minimum_hit,
            offload_step=chunk or 1,
            offload_gain=chunk,
            offload_alone=True,
            offload_whole_prompts=_loads_whole_prompts(rules),
        )
    )
    for applies, errs, reason in _caveats(rules):
        ledger.caveat(errs, reason, applies=applies)
    return _declare_groups(rules, ledger)


def _declare_groups(rules: Rules, ledger: Ledger) -> LedgerGroups:
    """A ledger's group has one `Need` for all tiers. So a group of which a connector needs more becomes two.

    Each takes the real blocks of the tiers that its rule is for. In the other tiers it takes those of full attention,
    which is the stricter rule, so there it never stands in the way of a hit.
    """
    groups: LedgerGroups = {}
    for group in rules.groups:
        ledger.group(group.number, group.block_size, _need(group))
        groups |= {(tier, group.number): [group.number] for tier in ("gpu", *_OFFLOAD_TIERS)}
    for group in rules.groups:
        if _connector_asks_more(group) and (window := _offload_window(group, rules)):
            full = next(each.number for each in rules.groups if each.kind == "full")
            second = group.number + _FOR_OFFLOAD
            ledger.group(second, group.block_size, Need.last(window))
            groups["gpu", full].append(second)
            for tier in _OFFLOAD_TIERS:
                groups[tier, full].append(group.number)
                groups[tier, group.number] = [second]
    return groups


def _offload_window(group: Group, rules: Rules) -> int | None:
    """How many of the group's latest blocks the connector needs, if it says so and `_declare_groups` can apply that."""
    has_full = any(each.kind == "full" for each in rules.groups)
    return (
        rules.connectors[0].windows.get(group.number)
        if rules.connectors and has_full and _has_one_size(rules)
        else None
    )


def _need(group: Group) -> Need:
    if group.kind == "full":
        return Need.every_block()
    if group.kind == "chunked":
        return Need.since_chunk(group.reach)
    if group.kind == "mamba":
        return Need.last(1)
    return Need.last(math.ceil((group.reach - 1) / group.block_size))


def _is_hybrid(rules: Rules) -> bool:
    return any(group.kind != "full" for group in rules.groups)


def _loads_whole_prompts(rules: Rules) -> bool:
    """Whether a prompt that an offload tier has to its very end is sure to be loaded, where that changes the answer."""
    if _offload_chunk(rules):
        return not _is_hybrid(rules)
    kinds = {group.kind for group in rules.groups}
    return _has_offloaded_windows(rules) and _has_one_size(rules) and "mamba" not in kinds


def _has_offloaded_windows(rules: Rules) -> bool:
    windows = {number for connector in rules.connectors for number in connector.windows}
    return any(group.number in windows and group.kind != "mamba" for group in rules.groups)


def _has_one_size(rules: Rules) -> bool:
    return len({group.block_size for group in rules.groups}) == 1


def _offload_chunk(rules: Rules) -> int:
    """The tokens in an offloaded chunk, or 0 if single blocks are loaded."""
    blocks = max((connector.blocks_per_chunk for connector in rules.connectors), default=1)
    return blocks * math.lcm(*(group.block_size for group in rules.groups)) if blocks > 1 else 0


def _caveats(rules: Rules) -> Iterator[tuple[bool, Errs, str]]:
    yield (
        any(group.kind == "draft_window" for group in rules.groups),
        "low",
        "the drafter needs less of its window the further a prompt goes on past the hit, and kvbus asks for all of it",
    )
    yield rules.hits_inside_blocks, "low", "with --prefix-match-unit, the engine also reuses parts of blocks"
    yield (
        rules.drops_last_block,
        "high",
        "with EAGLE, this release gives up the last block that matches; upgrade to 0.35",
    )
    yield rules.caps_hits, "high", "the engine shortens a hit whose auxiliary outputs it no longer has"
    for connector in rules.connectors:
        yield (
            not connector.is_followed or connector.has_other_tiers,
            "low",
            f"{connector.name[:60]} also loads from a store whose contents the engine does not know",
        )
    if any(connector.is_followed for connector in rules.connectors):
        yield from _offload_caveats(rules)


def _offload_caveats(rules: Rules) -> Iterator[tuple[bool, Errs, str]]:
    # An entry has the mark of its fastest tier alone, so it cannot say that the GPU and the connector both have it.
    yield (
        _has_offloaded_windows(rules),
        "low",
        "the offload connector may serve a prompt that ends exactly where a cached window does, and the GPU cannot",
    )
    has_steps = bool(_offload_chunk(rules)) or not _has_one_size(rules)
    yield (
        (_is_hybrid(rules) and has_steps) or rules.reserve > 1,
        "low",
        "with offloading, this model's hit may end between the positions that kvbus knows",
    )
    yield (
        rules.hits_inside_blocks
        or any(_connector_asks_more(group) and not _offload_window(group, rules) for group in rules.groups),
        "high",
        "for this model, the offload connector may need more blocks than the GPU does",
    )


def _connector_asks_more(group: Group) -> bool:
    """A connector treats chunked attention as a window, and needs a whole window where the GPU needs a token less."""
    is_window = group.kind in ("window", "draft_window")
    return group.kind == "chunked" or (is_window and not (group.reach - 1) % group.block_size)
