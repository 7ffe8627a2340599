"""Checks that the tap switches itself off on features that it does not cover, and that the cache goes on."""

import os
from array import array
from unittest.mock import patch

import msgspec
import torch

from .cases import Case, next_request


def _last_report(engine, requests=20):
    traffic = engine.case.traffic()
    report = None
    for _ in range(requests):
        for _ in engine.serve(*next_request(traffic)):
            if events := engine.cache.take_events():
                report = events[-1].kvbus
    engine.close()
    return report


def _set(**fields):
    return lambda params: vars(params).update(fields)


def _second_window(params):
    params.tree_slots += (msgspec.structs.replace(params.tree_slots[1], component="SWA_2", window=32),)


def _unified(make):
    """Yields the words that the tap must give as its reason, and its report."""
    from sglang.srt.mem_cache import kv_cache_configurator, unified_radix_cache
    from sglang.srt.mem_cache.base_prefix_cache import InsertParams
    from sglang.srt.mem_cache.radix_cache import RadixKey

    def first_report(engine):
        report = engine.cache.take_events()[-1].kvbus
        engine.settings.restore()
        return report

    case = Case()
    yield "keeps for itself", _last_report(make(case, _set(swa_gates_prefix_match=False)))
    yield "keeps for itself", _last_report(make(case, _set(decoder_swa_bounded_replay=True)))
    yield "several window sizes", first_report(make(Case(tree_core="python"), _second_window))

    engine = make(case)
    with engine.cache.defer_device_frees([]):
        pass
    yield "deferred frees", _last_report(engine)

    engine = make(case)
    del engine.cache.components[engine.cache.window_slots()[0]].apply_component_action  # the tap's hook
    engine.cache.take_events.__self__._watchers[0].changed = True
    for _ in engine.serve(*next_request(case.traffic())):
        pass
    yield "its count", _last_report(engine)

    engine = make(Case(hicache="write_through"))
    engine.cache.take_events.__self__._watchers[0].changed = True
    engine.cache.take_events()
    engine.cache.take_events.__self__._watchers[0].host_pool.alloc(case.page_size)
    yield "on the host", _last_report(engine)

    # These need a device, so only the marks that they leave on the real cache are made.
    tiered = Case(hicache="write_through")
    for field, words in ("enable_storage", "storage"), ("linker", "external"), ("buffer_pipeline", "buffer"):
        engine = make(tiered)
        setattr(engine.cache, field, True)
        yield words, first_report(engine)
    with patch.object(kv_cache_configurator, "host_only_mamba_checkpoint", return_value=True):
        recurrent = Case(page_size=1, window=0, states=16, tree_core="python")
        yield "only on the host", first_report(make(recurrent))
    yield "unified memory pool", first_report(make(case, _virtual_ids))
    with patch.object(unified_radix_cache, "page_interleave_shard_size", return_value=2):
        yield "sharded by page", first_report(make(Case(tree_core="python")))

    for event_format, hidden in (("default", True), ("dynamo", False)):
        engine = make(Case(event_format=event_format, scoped=True))
        if _last_report(engine).get("keyed"):
            raise SystemExit("the tap took an adapter for a hidden extra_key")
        engine = make(Case(event_format=event_format))
        key = RadixKey(array("q", range(16)), "a request's own")
        engine.cache.insert(InsertParams(key=key, value=torch.arange(16, 32)))
        if first_report(engine).get("keyed", False) != hidden:
            raise SystemExit(f"the tap is wrong on whether the {event_format} format hides an extra_key")


def _virtual_ids(params):
    params.token_to_kv_pool_allocator.hands_out_virtual_ids = True


def _swa(make):
    engine = make(Case())
    if hasattr(engine.cache, "_compact_single_child_chain"):
        with patch.dict(os.environ, SGLANG_OPT_SWA_RADIX_CACHE_COMPACT="1"):
            yield "COMPACT", _last_report(engine, 5)
    engine = make(Case())
    with patch.object(engine.cache.take_events.__self__, "_page_hashes", side_effect=KeyError):
        yield "met an error", _last_report(engine)


def check(make, release):
    for words, report in (_swa if release < (0, 5, 16) else _unified)(make):
        if words not in (report or {}).get("off", ""):
            raise SystemExit(f"the tap did not switch itself off, saying {words!r}")
        print(f"switched off: {report['off']}")
