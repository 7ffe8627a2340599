"""The cache tap. It runs inside SGLang's scheduler, and has two ways to reach a bridge.

From 1.0.1, `serving` gives a snapshot and every change on a socket of its own, which `common` opens. And wherever
SGLang's own events are on, the other modules add a report of what those leave out: which pages have their
sliding-window KV, and which have a checkpoint of recurrent state. `serving` uses the same watchers for these.

`rendering` runs in the HTTP server, and gives a router the tokens of a request.

The tap needs nothing of kvbus, and imports the engine only when the engine calls `install`.
"""

import importlib
from contextlib import suppress
from functools import cache
from typing import Any

from kvbus_sglang.releases import release_of
from kvbus_sglang.tap import adapters, rendering
from kvbus_sglang.tap.base import Tap, after_method, log
from kvbus_sglang.tap.swa import EventWritingSwaTap, SwaTap
from kvbus_sglang.tap.unified import UnifiedTap

_SWA = "sglang.srt.mem_cache.swa_radix_cache", "SWARadixCache"
_UNIFIED = "sglang.srt.mem_cache.unified_radix_cache", "UnifiedRadixCache"

_FIRST_SERVED = 1, 0, 1

# For each cache class, the releases on which a tap has been tested, and that tap.
_TESTED_TAPS: dict[tuple[str, str], dict[tuple[int, int, int], type[Tap]]] = {
    _SWA: {(0, 5, patch): EventWritingSwaTap if patch < 12 else SwaTap for patch in range(9, 16)},
    _UNIFIED: {(1, 0, 1): UnifiedTap},
}


@cache
def install() -> None:
    """Tap the caches that this process goes on to make."""
    try:
        version = importlib.import_module("sglang").__version__
        rendering.install(version)
        taps = {where: known.get(release_of(version) or (0, 0, 0)) for where, known in _TESTED_TAPS.items()}
        if not any(taps.values()):
            log.warning("kvbus cache tap is off: it does not know SGLang %s", version)
        for (module, name), tap in taps.items():
            if tap:
                _tap_new_instances(getattr(importlib.import_module(module), name), tap)
            else:
                with suppress(ImportError, AttributeError):  # a release need not have both classes
                    _tap_new_instances(getattr(importlib.import_module(module), name), Tap)
        if taps[_SWA] is EventWritingSwaTap:
            adapters.track_adapters()
        if (release_of(version) or _FIRST_SERVED) >= _FIRST_SERVED:
            from kvbus_sglang.tap.serving.hooks import Hooks

            Hooks(version, is_known=taps[_UNIFIED] is not None)
    except Exception as error:
        log.warning("kvbus cache tap is off: it cannot be loaded (%r)", error)


def _tap_new_instances(kind: type, tap: type[Tap]) -> None:
    def start_tap(cache: Any, params: Any) -> None:
        # A rank that publishes nothing, or a cache that its events describe in full, is left as it is.
        is_published = params.enable_kv_cache_events and not getattr(
            params, "kvbus_events_are_private", False
        )
        if is_published and not params.disable and _is_hybrid(cache, params):
            tap(cache).start(subclassed=type(cache) is not kind)

    after_method(kind, "__init__", start_tap)


def _is_hybrid(cache: Any, params: Any) -> bool:
    """Whether the cache keeps anything beside full-attention KV."""
    if components := getattr(cache, "components", None):
        return len(components) > 1
    return bool(params.sliding_window_size)
