"""Sends traffic to the engine, and writes down its events and answers in the order in which they came."""

from collections.abc import Callable
from dataclasses import asdict

import vllm
import zmq
from vllm.v1.request import Request

from harness.recorders.vllm.configuration import VOCABULARY
from harness.recorders.vllm.engine import Engine
from harness.recorders.vllm.layouts import SCOPED, Layout
from harness.recordings import Line, message_line, probe_line
from harness.traffic import TOKEN_IDS, Prompt, Traffic

_MOST_STEPS = 5000
_UNSEEN_TOKEN = VOCABULARY - 1


class Recorder:
    """Most probes repeat the scheduler's lookup. Some are then sent as requests, whose hit must equal it."""

    def __init__(self, name: str, layout: Layout, seed: int) -> None:
        self._name, self._layout, self._seed = name, layout, seed
        endpoint = f"inproc://{name}-{seed}"
        self._engine = Engine(layout, endpoint)
        self._traffic = Traffic(seed, TOKEN_IDS, unit=layout.length_unit, scopes=layout.scopes)
        self._publisher = self._engine.scheduler.kv_event_publisher
        self._subscriber = zmq.Context.instance().socket(zmq.SUB)
        self._subscriber.rcvtimeo = 60_000
        self._subscriber.subscribe(b"")
        self._subscriber.connect(endpoint)
        self._lines: list[Line] = []
        self._running: dict[Request, Prompt] = {}
        self._received = 0

    def record(self) -> list[Line]:
        scheduler = self._engine.scheduler
        traffic = self._traffic
        sent = {}
        for number in range(self._layout.requests):
            prompt = traffic.next_prompt()
            if traffic.random.random() < 0.4:
                self._run_while(scheduler.has_requests)
                if line := self._probe(prompt):
                    sent[f"request-{number}"] = line
            request = self._engine.request(f"request-{number}", prompt, traffic.length(0.2, 3))
            scheduler.add_request(request)
            self._running[request] = prompt
            self._step()
            self._probe_a_variation()
            most = traffic.random.choice((1, 2, 2, 2))
            self._run_while(lambda most=most: scheduler.get_num_unfinished_requests() > most)
            for _ in range(3):
                self._probe_a_variation()
        self._run_while(scheduler.has_requests)
        self._publisher.shutdown()
        self._subscriber.close()
        for name, line in sent.items():
            assert line["cached_tokens"] == self._engine.reported[name], "the lookup differs from a real hit"
            line["sent"] = True
        return self._lines

    def _run_while(self, busy: Callable[[], bool]) -> None:
        for _ in range(_MOST_STEPS):
            if not busy():
                return
            self._step()
        raise RuntimeError("the engine is stuck; give the layout more blocks")

    def _step(self) -> None:
        self._engine.step()
        self._publisher._event_queue.join()
        while self._received < len(self._publisher._buffer):
            frames = self._subscriber.recv_multipart()
            assert int.from_bytes(frames[1]) == self._received, "a message was lost"
            self._received += 1
            self._lines.append(message_line(frames))
        for request in [request for request in self._running if request.is_finished()]:
            self._traffic.finish(self._running.pop(request), request.output_token_ids)

    def _probe_a_variation(self) -> None:
        self._probe(self._traffic.variation(SCOPED).plus("user", [_UNSEEN_TOKEN]))

    def _probe(self, prompt: Prompt) -> Line | None:
        hit = self._engine.look_up(self._engine.request(f"probe-{len(self._lines)}", prompt))
        assert not self._engine.scheduler.kv_cache_manager.block_pool.kv_event_queue, "some events are unsent"
        if hit is None:
            return None
        self._lines.append(probe_line(prompt.tokens, prompt.scope, hit))
        return self._lines[-1]

    def header(self) -> Line:
        layout = self._layout
        return {
            "engine": "vllm",
            "version": vllm.__version__,
            "model": f"example/{self._name}",
            "about": layout.about,
            "origin": "vLLM's scheduler, cache managers, connector and publisher on a CPU, with declared cache "
            f"groups and no model. Made by `make record PART=vllm`, with seed {self._seed}.",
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
            },
        }
