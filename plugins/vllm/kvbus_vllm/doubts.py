"""The hit rules that vLLM may have, and that none of its events would show.

Each is in doubt only for a layout and a release that could have it, and only while its option is None. Whatever
learns the answer, be it the user, the server's metrics or a recording's header, gives it by setting that option.
"""

from collections.abc import Iterator

from kvbus.plugin import AgreedHit, CheckedReleases, Doubt, Tier
from kvbus_vllm.groups import Groups
from kvbus_vllm.offload import Offload
from kvbus_vllm.options import Options

RELEASES = CheckedReleases("vLLM", "0.36.0")

# A DFlash or DSpark drafter's group says that it is a sliding window, but needs only the blocks within a window of
# the prompt's end. A router cannot see the blocks that kvbus has ruled out, so no agreed hit disproves this.
DRAFTER_WINDOW = Doubt(
    "low",
    "a sliding window may be that of a DFlash or DSpark drafter, which needs fewer blocks; "
    "set `drafter_window = false` if there is no such drafter",
)
# The window that DeepSeek-V4 and V4.1 compute again sends no events, so such a model looks like any other with MLA.
MINIMUM_HIT = Doubt(
    "high",
    "a model with MLA may drop a short hit, as DeepSeek-V4.1 does; "
    "set `minimum_hit`, which `kvbus doctor --probe` measures",
    disproved_by=lambda hit: hit.cached_tokens == hit.block_size,
)
BATCH_INVARIANT = Doubt(
    "high",
    "under VLLM_BATCH_INVARIANT, a model with Mamba layers may compute the last two tokens of a prompt; "
    "set `batch_invariant`, which `kvbus doctor --probe` measures",
    disproved_by=lambda hit: hit.leaves_one_token and hit.tier is Tier.GPU,
)
SILENT_TIERS = Doubt(
    "low",
    "a KV connector may load blocks that it never announced, as from files or from a peer; "
    "set `silent_tiers = false` if it announces all that it can load",
)
LATE_EVICTIONS = Doubt(
    "high", "LMCache announces its evictions only while the engine takes steps, so an idle engine's come late"
)


def _write_only(tier: Tier) -> Doubt:
    def was_loaded(hit: AgreedHit) -> bool:
        return hit.tier is tier

    reason = (
        f'the {tier.name.lower()} tier may never be read, as with access_mode "write"; '
        "set `offload_loads = true` if it is"
    )
    return Doubt("high", reason, disproved_by=was_loaded)


WRITE_ONLY = {tier: _write_only(tier) for tier in Tier if tier is not Tier.GPU}


def doubts(
    options: Options, groups: Groups, offload: Offload, *, has_lookahead: bool
) -> Iterator[tuple[Doubt, bool]]:
    """Each doubt, with whether it stands. A release that is not known may be any of those that were checked."""
    kinds = {spec.kind for spec in groups.specs.values()}

    # Such a drafter has a group beside the model's own, and its hashes cover no tokens after a block.
    may_have_drafter = "sliding_window" in kinds and len(groups.specs) > 1 and not has_lookahead
    yield (
        DRAFTER_WINDOW,
        may_have_drafter and not options.older_than(35) and options.drafter_window is not False,
    )

    may_replay = bool(kinds & {"mla_attention", "sliding_window_mla"}) and "mamba" not in kinds
    yield MINIMUM_HIT, may_replay and not options.older_than(31) and options.minimum_hit is None

    # The rule shortens only the GPU's part of a hit, which the ledger cannot express if there are other tiers.
    is_unanswered = options.batch_invariant is None or (options.batch_invariant and offload.in_use)
    yield BATCH_INVARIANT, "mamba" in kinds and not options.older_than(36) and is_unanswered

    # vLLM's own connector sends the same events whether or not it has further tiers behind the CPU's.
    yield SILENT_TIERS, offload.shares_hashes if options.silent_tiers is None else options.silent_tiers

    yield LATE_EVICTIONS, bool(options.silent_tiers) and offload.in_use and not offload.shares_hashes

    for tier, doubt in WRITE_ONLY.items():
        yield doubt, tier in offload.tiers and not options.older_than(35) and options.offload_loads is None

    for doubt in RELEASES.doubts:
        yield doubt, RELEASES.exclude(options.version)
