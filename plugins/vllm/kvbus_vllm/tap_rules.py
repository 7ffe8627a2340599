"""Gives the ledger the hit rule that the tap reports, and labels whatever a ledger cannot express."""

import math
from collections.abc import Iterator

from kvbus.plugin import Errs, HitRules, Ledger, Need
from kvbus_vllm_tap.messages import Group, Rules


def declare(rules: Rules, ledger: Ledger) -> None:
    for group in rules.groups:
        ledger.group(group.number, group.block_size, _need(group))
    ledger.reserve = max(rules.reserve, rules.lookahead)
    chunk = _offload_chunk(rules)
    ledger.rules(
        HitRules(
            minimum_hit=rules.minimum_hit,
            offload_step=chunk or 1,
            offload_gain=chunk,
            offload_alone=True,
            offload_whole_prompts=bool(chunk) and not _is_hybrid(rules),
        )
    )
    for applies, errs, reason in _caveats(rules):
        ledger.caveat(errs, reason, applies=applies)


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
    has_steps = bool(_offload_chunk(rules)) or len({group.block_size for group in rules.groups}) > 1
    yield (
        (_is_hybrid(rules) and has_steps) or rules.reserve > 1,
        "low",
        "with offloading, this model's hit may end between the positions that kvbus knows",
    )
    yield (
        rules.hits_inside_blocks or any(map(_connector_asks_more, rules.groups)),
        "high",
        "for this model, the offload connector may need more blocks than the GPU does",
    )


def _connector_asks_more(group: Group) -> bool:
    """A connector treats chunked attention as a window, and needs a whole window where the GPU needs a token less."""
    is_window = group.kind in ("window", "draft_window")
    return group.kind == "chunked" or (is_window and not (group.reach - 1) % group.block_size)
