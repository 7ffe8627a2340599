"""The changes that the tap makes to vLLM's classes, each as soon as a process imports that class."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvbus_vllm_tap import listing, rendering
from kvbus_vllm_tap.common.errors import log
from kvbus_vllm_tap.common.imports import when_imported
from kvbus_vllm_tap.offload import OFFLOADING
from kvbus_vllm_tap.rules import check_release
from kvbus_vllm_tap.tap import Tap


def install() -> None:
    log.parent = logging.getLogger("vllm")  # so that its lines are in vLLM's log
    when_imported("vllm.v1.core.sched.scheduler", _tap_each_scheduler)
    when_imported("vllm.v1.engine.core", _extend_engine_core)
    when_imported("vllm.entrypoints.serve.instrumentator.basic", listing.add_route)
    when_imported("vllm.entrypoints.scale_out.factories", rendering.add_routes_at_start)


def _tap_each_scheduler(module: Any) -> None:
    initialize = module.Scheduler.__init__

    @functools.wraps(initialize)
    def initialize_and_tap(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        with _connector_events_on(scheduler, args[0] if args else kwargs.get("vllm_config")):
            initialize(scheduler, *args, **kwargs)
        scheduler.kvbus_tap = Tap(scheduler, getattr(sys.modules["vllm"], "__version__", "unknown"))

    module.Scheduler.__init__ = initialize_and_tap


@contextmanager
def _connector_events_on(scheduler: Any, config: Any) -> Iterator[None]:
    """OffloadingConnector makes events only if the config asks for them. They then go to the tap alone."""
    own = getattr(config, "kv_events_config", None)
    transfer = getattr(config, "kv_transfer_config", None)
    if not (
        substitute := OFFLOADING in repr(transfer) and not listing.has_own_events(config) and _silent_events()
    ):
        yield
        return
    config.kv_events_config = substitute
    try:
        yield
    finally:
        config.kv_events_config = own
    if cache := getattr(scheduler, "kv_cache_manager", None):
        cache.enable_kv_cache_events = cache.block_pool.enable_kv_cache_events = False


def _silent_events() -> Any:
    """A config that has events made and never published, or None if this release has no such thing."""
    try:
        check_release(sys.modules["vllm"].__version__)
        return sys.modules["vllm.config"].KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    except Exception:
        return None


def _extend_engine_core(module: Any) -> None:
    add_lora = module.EngineCore.add_lora

    @functools.wraps(add_lora)
    def add_lora_and_tell(core: Any, lora_request: Any) -> Any:
        loaded = add_lora(core, lora_request)
        if loaded and (tap := getattr(core.scheduler, "kvbus_tap", None)):
            tap.adapter_loaded(lora_request)
        return loaded

    module.EngineCore.add_lora = add_lora_and_tell
    setattr(module.EngineCore, listing.CORE_METHOD, listing.describe_rank)
