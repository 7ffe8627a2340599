"""The changes that the tap makes to SGLang's modules, each as soon as a process imports that module."""

import functools
from typing import Any

from kvbus_sglang import TAP_LISTING
from kvbus_sglang.tap.base import after_method
from kvbus_sglang.tap.common.errors import TapError, report_off
from kvbus_sglang.tap.common.imports import when_imported
from kvbus_sglang.tap.common.server import describe_off, listing
from kvbus_sglang.tap.serving.rank import RankTap

_COMPONENTS = "sglang.srt.managers.scheduler_components"
_UNCOVERED_FLAGS = ("radix_cache_backend", "dllm_algorithm", "elastic_ep_backend")


class Hooks:
    """A process has one scheduler at most, so this object holds its tap, or the reason why it has none."""

    def __init__(self, version: str, *, is_known: bool) -> None:
        self._tap: RankTap | None = None
        self._off = "it does not cover this cache class" if is_known else f"it does not know SGLang {version}"
        self._host: dict[str, str] = {}
        when_imported(f"{_COMPONENTS}.internal_state", self._extend_server_info)
        if is_known:
            when_imported("sglang.srt.mem_cache.registry", self._tap_new_cache)
            when_imported("sglang.srt.managers.scheduler", self._watch_scheduler)
            when_imported(f"{_COMPONENTS}.kv_events_publisher", self._watch_publisher)

    def _tap_new_cache(self, registry: Any) -> None:
        create = registry.create_unified_radix_cache

        @functools.wraps(create)
        def create_and_tap(context: Any, **kwargs: Any) -> Any:
            params = context.params
            is_shared = params.enable_kv_cache_events
            rank = None if kwargs.get("cache_class") else self._rank_to_tap(context)
            if rank is None:
                return create(context, **kwargs)
            params.enable_kv_cache_events = True
            params.kvbus_events_are_private = not is_shared
            cache = create(context, **kwargs)
            pools = {"window": context.is_hybrid_swa, "state": context.is_hybrid_ssm}
            self._tap = RankTap(
                cache, rank, is_shared=is_shared, pools={kind for kind in pools if pools[kind]}
            )
            return cache

        registry.create_unified_radix_cache = create_and_tap

    def _rank_to_tap(self, context: Any) -> int | None:
        """Return the data-parallel rank, or None if this process is not the one that speaks for a rank."""
        try:
            from sglang.srt.disaggregation.kv_events import is_kv_publisher_rank, select_kv_publisher_dp_rank
            from sglang.srt.runtime_context import get_context, get_parallel
            from sglang.srt.utils.network import get_local_ip_auto

            if not is_kv_publisher_rank("on"):
                return None
            settings = get_context().resolved_server_args_dict()
            if flag := next(filter(settings.get, _UNCOVERED_FLAGS), None):
                raise TapError(f"it does not cover --{flag.replace('_', '-')}")
            if settings.get("node_rank"):
                self._host = {"host": get_local_ip_auto()}
            parallel = get_parallel()
            return int(
                select_kv_publisher_dp_rank(parallel.attn_dp_size, parallel.attn_dp_rank, parallel.dp_rank)
            )
        except Exception as error:
            self._off = report_off(error)
            return None

    def _watch_scheduler(self, module: Any) -> None:
        after_method(module.Scheduler, "init_kv_events_publisher", self._read_adapters)
        after_method(module.Scheduler, "_run_lora_update", self._read_adapters)
        after_method(module.Scheduler, "process_batch_result", self._after_step)

    def _watch_publisher(self, module: Any) -> None:
        """SGLang calls this method whether or not its events are on, and also while it is idle or paused."""
        after_method(module.SchedulerKvEventsPublisher, "publish_kv_events", self._publish)

    def _publish(self, *_: Any) -> None:
        if self._tap:
            self._tap.publish()

    def _after_step(self, *_: Any) -> None:
        # Emptying the tree's queue more often than SGLang does would change how its own events are joined.
        if self._tap and not self._tap.is_shared:
            self._tap.publish()

    def _read_adapters(self, scheduler: Any, *_: Any) -> None:
        if not self._tap:
            return
        try:
            manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
            loaded = manager.lora_refs if manager else {}
            self._tap.set_adapters({adapter.lora_name: number for number, adapter in loaded.items()})
        except Exception as error:
            self._tap.switch_off(error)

    def _extend_server_info(self, module: Any) -> None:
        """Each rank answers for its own part of /server_info, which the bridge reads anyway."""
        after_method(module.SchedulerInternalStateController, "_add_topology", self._add_listing)

    def _add_listing(self, _controller: Any, state: dict[str, Any]) -> None:
        entry = self._tap.describe() | self._host if self._tap else describe_off(0, self._off)
        state[TAP_LISTING] = listing([entry])
