"""vLLM's scheduler, stepped as its engine core steps it, with stand-ins for all that needs a GPU."""

import zlib
from collections.abc import Sequence
from inspect import signature
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata
from vllm.v1.structured_output import StructuredOutputManager

from harness.recorders.vllm.configuration import engine_config
from harness.recorders.vllm.groups import cache_config
from harness.recorders.vllm.layouts import ADAPTER, Layout
from harness.traffic import TOKEN_IDS, Prompt


class Engine:
    def __init__(self, layout: Layout, endpoint: str | None) -> None:
        config, cache = engine_config(layout, endpoint), cache_config(layout)
        block_size, self.hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), block_size, self.hash_size)
        self.lookahead: int = getattr(config, "num_hash_lookahead_tokens", 0)
        self.reported: dict[str, int] = {}  # by request, what the server would give as `cached_tokens`
        self._layout = layout
        function = get_hash_fn_by_name(layout.hash_algo)
        kv_cache_utils.init_none_hash(function)
        lookahead = [self.lookahead] if self.lookahead else []  # early releases have no such argument
        self._hasher = kv_cache_utils.get_request_block_hasher(self.hash_size, function, *lookahead)
        self._adapter_folder = "adapters"
        if tap := getattr(self.scheduler, "kvbus_tap", None):
            tap.adapter_loaded(self.adapter(ADAPTER))

    def adapter(self, name: str) -> LoRARequest:
        return LoRARequest(name, 1, f"{self._adapter_folder}/{name}")

    def replace_adapter(self, name: str) -> None:
        """Load it from the other of two paths, and tell the tap as the engine core does."""
        self._adapter_folder = "others" if self._adapter_folder == "adapters" else "adapters"
        self.scheduler.kvbus_tap.adapter_loaded(self.adapter(name))

    def request(self, name: str, prompt: Prompt, max_tokens: int = 1) -> Request:
        adapter, salt = prompt.scope
        return Request(
            request_id=name,
            prompt_token_ids=list(prompt.tokens),
            pooling_params=None,
            sampling_params=SamplingParams(max_tokens=max_tokens, ignore_eos=True),
            lora_request=adapter and self.adapter(adapter),
            cache_salt=salt,
            block_hasher=self._hasher,
        )

    def step(self) -> None:
        scheduler = self.scheduler
        plan = scheduler.schedule()
        names = list(plan.num_scheduled_tokens)
        sampled = [
            _sample(scheduler.requests[n], plan.scheduled_spec_decode_tokens.get(n, ())) for n in names
        ]
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **_request_indexes(names))
        output.kv_connector_output = plan.kv_connector_metadata and self._copy(plan.kv_connector_metadata)
        for outputs in scheduler.update_from_output(plan, output).values():
            for each in outputs.outputs:
                if each.prefill_stats:
                    self.reported[each.request_id] = each.prefill_stats.num_cached_tokens
        if self._layout.drafts:
            decoding = [
                n for n, tokens in zip(names, sampled, strict=True) if tokens and n in scheduler.requests
            ]
            drafts = [_draft(scheduler.requests[n], self._layout.drafts) for n in decoding]
            scheduler.update_draft_token_ids(DraftTokenIds(decoding, drafts))

    def look_up(self, request: Request) -> int | None:
        """The hit that `Scheduler.schedule` would find, or None while a copy that it needs is under way."""
        scheduler = self.scheduler
        # With aligned prefill chunks, the scheduler keeps two tokens out of the hit.
        limit = (
            [max(request.num_tokens - 2, 0)] if getattr(scheduler, "prefill_chunk_alignment", 1) > 1 else []
        )
        hit: int = scheduler.kv_cache_manager.get_computed_blocks(request, *limit)[1]
        if scheduler.connector:
            scheduler.add_request(request)
            takes_limit = (
                "max_cache_hit_length" in signature(scheduler._get_local_prefix_cache_hit).parameters
            )
            local = scheduler._get_local_prefix_cache_hit(request, *[None] * takes_limit)[1]
            local -= local % scheduler.block_size
            external, _ = scheduler.connector.get_num_new_matched_tokens(request, local)
            scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            offloading = getattr(scheduler.connector, "connector_scheduler", None)
            if hasattr(offloading, "_release_step"):
                offloading._release_step()  # as the end of a step would
            if external is None:
                return None
            hit = local + external if external else hit
        return hit if hit > getattr(scheduler, "prefix_replay_tokens", 0) else 0

    def _copy(self, work: Any) -> KVConnectorOutput:
        """Every copy between tiers ends in the step that asks for it."""
        if self._layout.connector == "OffloadingConnector":
            done = OffloadingWorkerMetadata(dict.fromkeys([*work.load_jobs, *work.store_jobs], 1))
            loaded = {job.req_id for job in work.load_jobs.values() if not getattr(job, "sync", False)}
        else:
            done = SimpleCPUOffloadWorkerMetadata({work.store_event: 1} if work.store_event >= 0 else {})
            loaded = set(work.load_event_to_reqs.get(work.load_event, ()))
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)


def _request_indexes(names: list[str]) -> dict[str, Any]:
    """A field of the runner's output that later releases have dropped."""
    is_needed = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__
    return {"req_id_to_index": {name: index for index, name in enumerate(names)}} if is_needed else {}


def _next_token(tokens: Sequence[int]) -> int:
    """Stands in for greedy decoding, so a repeated prompt gets the same reply."""
    return TOKEN_IDS[zlib.crc32(bytes(tokens[-8:])) % len(TOKEN_IDS)]


def _sample(request: Request, drafts: Sequence[int]) -> list[int]:
    if request.num_computed_tokens < request.num_tokens:
        return []
    tail = list(request.all_token_ids[-8:])
    accepted = [_next_token(tail)]
    for draft in drafts:
        if draft != accepted[-1]:
            break
        accepted.append(_next_token(tail + accepted))
    return accepted


def _draft(request: Request, count: int) -> list[int]:
    """A drafter that is wrong one time in four."""
    tail, drafts = list(request.all_token_ids[-8:]), []
    for _ in range(count):
        token = _next_token(tail + drafts)
        drafts.append(token if token % 4 else token + 1)
    return drafts
