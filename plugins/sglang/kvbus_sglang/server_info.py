"""Works out the plugin's options from SGLang's answers to /server_info and /model_info. No I/O."""

from typing import Any

from kvbus.plugin import Role
from kvbus_sglang import TAP_LISTING

_PAIRED = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP")
_KNOWN_BACKENDS = ("lmcache", "flexkv")  # any package may register another for --radix-cache-backend
_EXTERNAL_CACHES = ("hicache_storage_backend", "enable_lmcache", "enable_unified_cache_external_linker")


def options_of(server: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Return the options that follow from the server's settings. What it does not report is False."""
    backend = server.get("radix_cache_backend")
    settings = server, _scheduler(server)  # only the scheduler's follow changes that are made at run time
    return {
        **{key: bool(has) for key, has in layout_of(server).items()},
        "version": server.get("version") and str(server["version"]),
        "format": (server.get("kv_events_config") or {}).get("format"),
        "lora": bool(server.get("enable_lora") or server.get("lora_paths") or server.get("lora_adapters")),
        "hicache": bool(server.get("enable_hierarchical_cache")),
        "multimodal": bool(model.get("has_image_understanding") or model.get("has_audio_understanding")),
        "eagle": server.get("speculative_algorithm") in _PAIRED,
        "storage": any(each.get(key) for each in settings for key in _EXTERNAL_CACHES)
        or backend == "lmcache",
        "flexkv": bool(server.get("enable_flexkv")) or backend == "flexkv",
        "adapter_ids": _scheduler(server).get("loaded_lora_ids"),
        "unknown_hit_rule": bool(
            server.get("dllm_algorithm") or (backend and backend not in _KNOWN_BACKENDS)
        ),
        "elastic_ep": bool(server.get("elastic_ep_backend")),
        "bootstrap_port": server.get("disaggregation_bootstrap_port")
        if role_of(server) == "prefill"
        else None,
    }


def role_of(server: dict[str, Any]) -> Role:
    """A server can be told to change its role as it runs, which only the scheduler's settings follow."""
    mode = _scheduler(server).get("disaggregation_mode") or server.get("disaggregation_mode")
    return "prefill" if mode == "prefill" else "decode" if mode == "decode" else "aggregated"


def layout_of(server: dict[str, Any]) -> dict[str, bool | None]:
    """Return the options `sliding_window` and `recurrent`, each None if the server gives no evidence.

    The top level of /server_info has the launcher's settings. Only the scheduler has built the pools, so only
    its report can show that one does not exist.
    """
    scheduler = _scheduler(server)
    memory = scheduler.get("memory_usage") or {}
    window = memory.get("token_capacity_swa") or memory.get("token_capacity_window")
    window = window or server.get("sliding_window_size")
    state = any(
        settings.get(key)
        for settings in (server, scheduler)
        for key in ("max_mamba_cache_size", "uses_mamba_radix_cache")
    )
    # The unified memory pool has no fixed share for either, so there a missing size proves nothing.
    sized = not (server.get("enable_unified_memory") or scheduler.get("enable_unified_memory"))
    no_window = (sized and "token_capacity_swa" in memory) or server.get("disable_hybrid_swa_memory")
    no_state = sized and "max_mamba_cache_size" in scheduler
    return {
        "sliding_window": True if window else False if no_window else None,
        "recurrent": True if state else False if no_state else None,
    }


def publishing_nodes(server: dict[str, Any], ranks: int) -> int:
    """Return how many nodes the ranks publish from. They are in the first pipeline stage, which comes first."""
    return max(int(server.get("nnodes") or 1) // int(server.get("pp_size") or 1), 1) if ranks > 1 else 1


def tap_listing(server: dict[str, Any]) -> dict[str, Any] | None:
    """Join the listings of the ranks' taps, which come in the order in which the ranks answered."""
    listings = [state.get(TAP_LISTING) for state in server.get("internal_states") or ()]
    if not any(listings):
        return None
    lacking: dict[str, Any] = {"ranks": [{"rank": 0, "off": "one of the ranks lacks the plugin"}]}
    ranks = [rank for listing in listings for rank in (listing or lacking)["ranks"]]
    first: dict[str, Any] = next(filter(None, listings))
    return first | {"ranks": sorted(ranks, key=lambda rank: rank["rank"])}


def _scheduler(server: dict[str, Any]) -> dict[str, Any]:
    first: dict[str, Any] = (server.get("internal_states") or [{}])[0]
    return first
