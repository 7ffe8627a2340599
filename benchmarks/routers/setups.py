"""How each fleet and each router is started. Options that are not named here have their defaults."""

import json
import shlex
from pathlib import Path

from benchmarks.routers import shape
from benchmarks.routers.shape import MODEL, ROUTER_PORT, WORKERS
from harness import BUILD
from harness.processes import KVBUS

_DYNAMO_PYTHON = BUILD / "dynamo-mocker/bin/python"
_URLS = [f"http://127.0.0.1:{shape.HTTP_PORT + n}" for n in range(WORKERS)]
_LISTEN = (
    f"--host 127.0.0.1 --port {ROUTER_PORT} --prometheus-host 127.0.0.1 --prometheus-port {ROUTER_PORT + 1}"
)
_KV_AWARE = f"kv_aware --kv-event-model {MODEL} --kv-event-block-size {shape.BLOCK_SIZE}" + "".join(
    f" --kv-event-source {url}=tcp://127.0.0.1:{shape.COMPLETED_PORT + n}" for n, url in enumerate(_URLS)
)
# Its cost models keep their reference values, which are not this engine's.
_PROGRAMS = {
    "program_scheduling_enable_key": "auto",
    "token_capacity_per_dp_rank": shape.BLOCKS * shape.BLOCK_SIZE,
}
_VLLM_ROUTER_POLICIES = {
    "round-robin": "round_robin",
    "vllm-cache": "cache_aware",
    "vllm-hash": "consistent_hash",
    "vllm-kv": _KV_AWARE,
    "vllm-kv-sessions": f"{_KV_AWARE} --kv-aware-session-affinity-ttl-secs 600",
    "vllm-programs": "cache_aware --enable-program-scheduling --program-scheduling-config-json "
    + shlex.quote(json.dumps(_PROGRAMS)),
}
NAMES = ("kvbus", "dynamo", "smg", *_VLLM_ROUTER_POLICIES)


class Setup:
    """A router. `text` is one of `NAMES`, or the path of another install's `kvbus`, and then any flags for it."""

    def __init__(self, text: str) -> None:
        self.name, *self._flags = shlex.split(text)
        self.is_kvbus = Path(self.name).name == "kvbus"
        # Its frontend cannot speak HTTP to engines, so it gets the same ones with no imitation before them.
        self.is_dynamo = self.name == "dynamo"
        if not (self.name in NAMES or self.is_kvbus):
            raise ValueError(text)

    def fleet_command(self, model: Path) -> list[object]:
        flags = (
            f"--model-name {MODEL} --kv-bytes-per-token 1 --discovery-backend file --event-plane zmq "
            f"--speedup-ratio {shape.SPEED} --block-size {shape.BLOCK_SIZE} --num-gpu-blocks-override {shape.BLOCKS}"
        )
        if self.is_dynamo:
            program = f"dynamo.mocker --num-workers {WORKERS}"
        else:
            program = "benchmarks.routers.mock_fleet" + " --complete-events" * self.name.startswith("vllm-kv")
        return [_DYNAMO_PYTHON, "-m", *program.split(), "--model-path", model, *flags.split()]

    def router_command(self) -> list[object]:
        if self.is_kvbus:
            workers = [
                f"vllm={url},events={shape.EVENTS_PORT + n},replay={shape.REPLAY_PORT + n}"
                for n, url in enumerate(_URLS)
            ]
            program = KVBUS if self.name == "kvbus" else [self.name]
            return [*program, "router", *workers, "--port", ROUTER_PORT, *self._flags]
        if self.is_dynamo:
            flags = (
                f"--http-host 127.0.0.1 --http-port {ROUTER_PORT} --discovery-backend file --request-plane tcp "
                "--event-plane zmq --router-mode kv"
            )
            return [_DYNAMO_PYTHON, "-m", "dynamo.frontend", *flags.split(), *self._flags]
        if self.name == "smg":
            peer = "smg"
            flags = "launch --policy cache_aware --backend vllm --disable-tokenizer-autoload --log-level warn"
        else:
            peer = "vllm-router"
            flags = f"--policy {_VLLM_ROUTER_POLICIES[self.name]} --log-level warning"
        program = BUILD / peer / "bin" / peer
        return [program, *shlex.split(f"{flags} {_LISTEN}"), *self._flags, "--worker-urls", *_URLS]
