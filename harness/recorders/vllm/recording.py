"""Sends traffic to the engine, and writes down its events and answers in the order in which they came."""

from collections.abc import Callable
from dataclasses import asdict

import vllm
from vllm.v1.request import Request, RequestStatus

from harness.recorders.vllm.configuration import VOCABULARY
from harness.recorders.vllm.engine import Engine
from harness.recorders.vllm.layouts import ADAPTER, SCOPED, Layout
from harness.recorders.vllm.readers import StockReader, TapReader
from harness.recordings import Line, message_line, probe_line
from harness.traffic import TOKEN_IDS, Prompt, Traffic

_MOST_STEPS = 5000
_UNSEEN_TOKEN = VOCABULARY - 1


class Recorder:
    """Most probes repeat the scheduler's lookup. Some are then sent as requests, whose hit must equal it.

    With `tap`, vLLM's own events are off. Reading starts only once the cache has been evicting for a while, and
    starts again later, so the recording has two snapshots of a busy engine.
    """

    def __init__(self, name: str, layout: Layout, seed: int, *, tap: bool) -> None:
        self._name = name
        self._layout = layout
        self._seed = seed
        self._has_tap = tap
        endpoint = f"inproc://{name}-{seed}"
        self._engine = Engine(layout, None if tap else endpoint)
        self._traffic = Traffic(seed, TOKEN_IDS, unit=layout.length_unit, scopes=layout.scopes)
        scheduler = self._engine.scheduler
        self._reader = TapReader(scheduler) if tap else StockReader(scheduler, endpoint)
        self._lines: list[Line] = []
        self._running: dict[Request, Prompt] = {}
        self._probes = 0

    def record(self) -> list[Line]:
        scheduler = self._engine.scheduler
        traffic = self._traffic
        requests = self._layout.requests
        sent = {}
        for number in range(requests):
            prompt = traffic.next_prompt()
            if traffic.random.random() < 0.4:
                self._run_while(scheduler.has_requests)
                if line := self._probe(prompt):
                    sent[f"request-{number}"] = line
            request = self._engine.request(f"request-{number}", prompt, traffic.length(0.2, 3))
            scheduler.add_request(request)
            self._running[request] = prompt
            self._step()
            if self._has_tap and number in (requests // 5, 2 * requests // 5):
                self._lines += map(message_line, self._reader.subscribe())
            self._probe_a_variation()
            if self._layout.is_turbulent:
                self._cause_upheaval(request)
            most = traffic.random.choice((1, 2, 2, 2))
            self._run_while(lambda most=most: scheduler.get_num_unfinished_requests() > most)
            for _ in range(3):
                self._probe_a_variation()
            if self._has_tap:
                self._probe_whole_blocks()
        self._run_while(scheduler.has_requests)
        self._reader.close()
        scheduler.shutdown()
        for name, line in sent.items():
            if name in self._engine.reported:  # or else it was aborted
                assert line["cached_tokens"] == self._engine.reported[name], (
                    "the lookup differs from a real hit"
                )
                line["sent"] = True
        return self._lines

    def _cause_upheaval(self, request: Request) -> None:
        """vLLM's own events show neither a reset of an idle engine nor a new adapter, so those need the tap."""
        scheduler = self._engine.scheduler
        roll = self._traffic.random.random()
        if roll < 0.15:
            scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            self._step()
        elif roll < 0.3 and self._has_tap:
            self._run_while(scheduler.has_requests)
            if roll < 0.22:
                scheduler.reset_prefix_cache(reset_connector=roll < 0.18)
            else:
                self._engine.replace_adapter(ADAPTER)
            self._read()
            self._probe_a_variation()

    def _read(self) -> None:
        self._lines += map(message_line, self._reader.new_messages())

    def _run_while(self, busy: Callable[[], bool]) -> None:
        for _ in range(_MOST_STEPS):
            if not busy():
                return
            self._step()
        raise RuntimeError("the engine is stuck; give the layout more blocks")

    def _step(self) -> None:
        self._engine.step()
        self._read()
        for request in [request for request in self._running if request.is_finished()]:
            self._traffic.finish(self._running.pop(request), request.output_token_ids)

    def _probe_a_variation(self) -> None:
        self._probe(self._traffic.variation(SCOPED).plus("user", [_UNSEEN_TOKEN]))

    def _probe_whole_blocks(self) -> None:
        """A known prompt that ends on a block boundary, or just after one, meets the rules for a last token."""
        prompt = self._traffic.variation()
        size = self._engine.scheduler.block_size
        if length := len(prompt.tokens) // size * size:
            ending = self._traffic.random.choice(([], [], [_UNSEEN_TOKEN]))
            self._probe(Prompt(scope=prompt.scope).plus("user", [*prompt.tokens[:length], *ending]))

    def _probe(self, prompt: Prompt) -> Line | None:
        if not self._reader.is_reading:
            return None
        self._probes += 1
        hit = self._engine.look_up(self._engine.request(f"probe-{self._probes}", prompt))
        assert not self._engine.scheduler.kv_cache_manager.block_pool.kv_event_queue, "some events are unsent"
        if hit is None:
            return None
        self._lines.append(probe_line(prompt.tokens, prompt.scope, hit))
        return self._lines[-1]

    def header(self) -> Line:
        layout = self._layout
        part = "vllm-tap" if self._has_tap else "vllm"
        header = {
            "engine": "vllm",
            "version": vllm.__version__,
            "model": f"example/{self._name}",
            "about": layout.about,
            "origin": "vLLM's scheduler, cache managers, connector and publisher on a CPU, with declared cache "
            f"groups and no model. Made by `make record PART={part}`, with seed {self._seed}.",
        }
        if self._has_tap:
            return header | {"options": {"tap": True}}
        return header | {
            "config": {
                "num_gpu_blocks": layout.blocks,
                "kv_cache_groups": [asdict(group) for group in layout.groups],
                "hash_block_size": self._engine.hash_size,
                "num_hash_lookahead_tokens": self._engine.lookahead,
                "prefix_cache_retention_interval": layout.retention,
                "prefix_match_unit": layout.match_unit,
                "prefix_caching_hash_algo": layout.hash_algo,
                "kv_connector": layout.connector,
                "kv_connector_extra_config": layout.connector_config,
                "VLLM_BATCH_INVARIANT": "prefill_chunk_alignment" in layout.mamba_settings,
            },
        }
