"""Answers the questions in `doubts` from a server's metrics, or from a recording's `config`. It does no I/O."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from kvbus.plugin import read_gauges
from kvbus_vllm.load import CACHE, RUNNING
from kvbus_vllm.options import Options

_CONNECTOR_QUERIES = "vllm:external_prefix_cache_queries_total"
_CONNECTOR_HITS = "vllm:external_prefix_cache_hits_total"
_HITS_BY_SOURCE = "vllm:prompt_tokens_cached_by_source_total"

# Each connector has series of its own, whose names start like this.
_ANNOUNCING_SERIES = ("vllm:kv_offload_cpu_", "vllm:simple_kv_offload_")
_HAND_OFF_SERIES = ("vllm:nixl_", "vllm:mooncake_xfer_")
_SHARED_STORE_SERIES = ("vllm:kv_offload_tiering_", "vllm:hf3fs_", "vllm:mooncake_store_", "vllm:umbp_")

_ANNOUNCING_SPECS = (None, "CPUOffloadingSpec", "TieringOffloadingSpec")
_DRAFTER_KINDS = ("dflash", "dspark", "draft")

NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")


def with_metrics(options: Options, metrics: str) -> Options:
    """Fill in the options that the user left out, as far as this page of metrics proves them."""
    drafts = "vllm:spec_decode_" in metrics
    if RUNNING not in metrics and not drafts:  # statistics are off, so a missing series proves nothing
        return options
    samples = list(read_gauges(metrics, CACHE, _CONNECTOR_QUERIES, _CONNECTOR_HITS, _HITS_BY_SOURCE))
    totals = Counter[str]()
    for name, labels, value in samples:
        totals[labels.get("source", name)] += value > 0
    never_replays = any(labels.get("swa_bounded_replay") == "False" for _, labels, _ in samples)
    silent_tiers = _has_silent_tiers(metrics, totals)
    # A hand-off counts among the connector's hits too, and a further tier has an access mode of its own.
    has_loaded = totals["host"] or (totals[_CONNECTOR_HITS] and not _has_series(metrics, _HAND_OFF_SERIES))
    return _filled(
        options,
        speculative=drafts,
        eagle=False if not drafts and options.older_than(33) is not False else None,
        drafter_window=None if drafts else False,
        minimum_hit=0 if never_replays else None,
        silent_tiers=silent_tiers,
        offload_loads=True if has_loaded and silent_tiers is False else None,
    )


def _has_silent_tiers(metrics: str, totals: Counter[str]) -> bool | None:
    hands_off = _has_series(metrics, _HAND_OFF_SERIES)
    from_elsewhere = totals["p2p"] or totals["external_unspecified"]
    if _has_series(metrics, _SHARED_STORE_SERIES) or (from_elsewhere and not hands_off):
        return True
    if _has_series(metrics, _ANNOUNCING_SERIES):
        return False
    # A connector with no series of its own, such as LMCache, may be backed by a store that other engines fill.
    is_unknown_connector = "vllm:kv_offload_" in metrics or (totals[_CONNECTOR_QUERIES] and not hands_off)
    return True if is_unknown_connector else None


def _has_series(metrics: str, prefixes: tuple[str, ...]) -> bool:
    return any(prefix in metrics for prefix in prefixes)


def with_config(options: Options, config: Mapping[str, Any]) -> Options:
    """As `with_metrics`, from the settings of a recorded engine. One that they leave out stays in doubt."""
    facts: dict[str, Any] = {
        "batch_invariant": config.get("VLLM_BATCH_INVARIANT", config.get("batch_invariant"))
    }
    if groups := config.get("kv_cache_groups"):
        kinds = " ".join(str(group.get("kind") if isinstance(group, dict) else group) for group in groups)
        has_drafter = any(word in kinds.lower() for word in _DRAFTER_KINDS)
        drafts = bool(
            has_drafter or config.get("speculative_config") or config.get("num_hash_lookahead_tokens")
        )
        facts["speculative"] = drafts
        facts["drafter_window"] = has_drafter or (None if drafts else False)
        facts["minimum_hit"] = None if "replay" in kinds else 0
    if connector := config.get("kv_connector"):
        facts |= _connector_facts(connector, config.get("kv_connector_extra_config"))
    return _filled(options, **facts)


def _connector_facts(connector: str, extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if connector in NIXL_CONNECTORS:
        return {}
    if connector == "SimpleCPUOffloadConnector":
        return {"silent_tiers": False, "offload_loads": True}
    if connector != "OffloadingConnector":
        return {"silent_tiers": True}
    if extra is None:
        return {}
    further_tiers = extra.get("secondary_tiers") or ()
    is_read = [str(each.get("access_mode")).strip().lower() != "write" for each in (extra, *further_tiers)]
    return {
        "silent_tiers": bool(further_tiers) or extra.get("spec_name") not in _ANNOUNCING_SPECS,
        "offload_loads": is_read[0] if all(is_read) or not is_read[0] else None,
    }


def _filled(options: Options, **facts: Any) -> Options:
    given = {key: value for key, value in msgspec.structs.asdict(options).items() if value is not None}
    return msgspec.convert(facts | given, Options, strict=False)
