"""Starts vLLM on a CPU, from the environment that `install-vllm` makes."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from harness import BUILD
from harness.client import complete, fetch
from harness.engines.server import MODELS, Server, events_port, http_port
from harness.network import Host
from harness.processes import Processes, Variables
from harness.traffic import MODEL
from harness.waiting import until

ENVIRONMENT = Path(os.environ.get("VLLM_CPU", BUILD / "vllm-cpu")).absolute()
BLOCK_SIZE = 32
CPU_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
_MODEL_FLAGS = {
    "smol": "--dtype float32 --max-model-len 1024 --max-num-batched-tokens 1024",
    "scripted": "--dtype float32",
    "agent": "--dtype float32",
}
_RANDOM_MODEL_FLAGS = "--load-format dummy --dtype bfloat16 --max-model-len 1024 --max-num-batched-tokens 256"


def serve_arguments(model: str, *, blocks: int, number: int = 0) -> list[str]:
    """`model` is a folder of `MODELS`, `blocks` the size of the cache, and `number` picks the port."""
    flags = (
        f"--served-model-name {MODEL} --port {http_port(number)} --enforce-eager --block-size {BLOCK_SIZE} "
        f"--num-gpu-blocks-override {blocks} --enable-prompt-tokens-details "
        + _MODEL_FLAGS.get(model, _RANDOM_MODEL_FLAGS)
    )
    return ["serve", str(MODELS / model), *flags.split()]


def serve_command(model: str, *, blocks: int, number: int = 0, kept_batches: int = 10_000) -> list[str]:
    """With vLLM's own events on, and a replay socket that keeps `kept_batches`."""
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://*:{events_port(number)}",
        "replay_endpoint": f"tcp://*:{events_port(number) + 1}",
        "buffer_steps": kept_batches,
    }
    arguments = serve_arguments(model, blocks=blocks, number=number)
    return [str(ENVIRONMENT / "bin/vllm"), *arguments, "--kv-events-config", json.dumps(events)]


class Vllm(Server):
    """`options` are those of `serve_command`.

    Attributes:
        argument: Names it to kvbus. This release does not say where its events are, so it has their ports.
    """

    def __init__(
        self,
        processes: Processes,
        model: str,
        *,
        number: int = 0,
        host: Host | None = None,
        flags: Sequence[str] = (),
        variables: Variables | None = None,
        **options: int,
    ) -> None:
        self.events_port = events_port(number)
        self.replay_port = self.events_port + 1
        super().__init__(
            processes,
            [*(host.prefix if host else []), *serve_command(model, number=number, **options), *flags],
            {**CPU_VARIABLES, **(variables or {})},
            address=host.address if host else "127.0.0.1",
            number=number,
            replay_ports=[self.replay_port],
        )
        self.argument = f"vllm={self.url},events={self.events_port},replay={self.replay_port}"

    def core_pid(self) -> int:
        """That of the engine core, which is a child of the HTTP server."""
        return int(subprocess.check_output(["pgrep", "--parent", str(self.process.pid), "EngineCor"]))

    def new_events(self) -> list[dict[str, Any]]:
        """Those that `read_events` has not fetched before."""
        known = len(self.batches)
        self.read_events()
        return [event for *_, payload in self.batches[known:] for event in msgspec.msgpack.decode(payload)[1]]

    def clear(self) -> None:
        self.read_events()
        fetch(f"{self.url}/reset_prefix_cache", {})
        # An idle vLLM announces the reset only with its next step.
        complete(self.url, {"model": MODEL, "prompt": "a", "max_tokens": 1})
        until(lambda: any(event["type"] == "AllBlocksCleared" for event in self.new_events()), "the reset")
