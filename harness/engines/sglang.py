"""Starts SGLang on a CPU, from the environment that `install-sglang` makes."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import BUILD
from harness.client import Body, fetch
from harness.engines.server import MODELS, Server, events_port, http_port
from harness.processes import Processes, Variables
from harness.traffic import MODEL

_ENVIRONMENT = Path(os.environ.get("SGLANG_CPU", BUILD / "sglang-cpu")).absolute()
_SERVE = Path(__file__).with_name("sglang_on_cpu") / "serve.py"
_ADMIN_KEY = "live-sglang"  # SGLang serves its administrative routes only if it has such a key
_CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --grammar-backend none --max-running-requests 4 "
    "--mem-fraction-static 0.9 --sleep-on-idle --skip-server-warmup"
)
_CPU_VARIABLES = {
    "PATH": f"{_ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}
_MODEL_FLAGS = {
    "smol": "--dtype float32",
    "scripted": "--dtype float32",
    "agent": "--dtype float32 --context-length 16384",
    "llama": "--dtype float32",
    "qwen3-next": "--dtype bfloat16 --load-format dummy",
}
_RANDOM_MODEL_FLAGS = "--dtype float32 --load-format dummy"


class Sglang(Server):
    """
    Args:
        model: A folder of `MODELS`.
        number: Picks the ports.
        tap: Whether the tap is installed.
        fork: Whether SGLang forks its processes, which saves importing it again, instead of spawning them.
        overlap: Whether the scheduler prepares a batch while the last one runs, as it does by default on a GPU.
        own_events: Whether to give `--kv-events-config`.
        events: More keys for `--kv-events-config`.

    Attributes:
        argument: Names it to kvbus, which needs nothing but its URL.
    """

    def __init__(
        self,
        processes: Processes,
        model: str,
        *,
        flags: Sequence[str],
        number: int = 0,
        ranks: int = 1,
        tap: bool = False,
        fork: bool = True,
        overlap: bool = False,
        own_events: bool = True,
        events: Mapping[str, str] | None = None,
        variables: Variables | None = None,
    ) -> None:
        replay_port = events_port(number) + 5  # each rank adds its number to both ports
        events_config = {
            "publisher": "zmq",
            "endpoint": f"tcp://*:{events_port(number)}",
            "replay_endpoint": f"tcp://*:{replay_port}",
            **(events or {}),
        }
        own_flags = (
            f"--served-model-name {MODEL} --port {http_port(number)} --dp-size {ranks} --enable-cache-report "
            f"--admin-api-key {_ADMIN_KEY} {_CPU_FLAGS} {_MODEL_FLAGS.get(model, _RANDOM_MODEL_FLAGS)}"
        )
        command = [_ENVIRONMENT / "bin/python", _SERVE, "--model-path", MODELS / model, *own_flags.split()]
        command += flags
        if own_events:
            command += ["--kv-events-config", json.dumps(events_config)]
        if not overlap:
            command.append("--disable-overlap-schedule")
        own_variables = _CPU_VARIABLES | {
            "PYTHONPATH": str(BUILD / "sglang/tap") if tap else "",
            "SGLANG_PLUGINS": "kvbus" if tap else "none",
            "LIVE_SGLANG_FORK": "1" if fork else "",
        }
        if ranks > 1:
            own_variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, range(ranks)))
        super().__init__(
            processes,
            command,
            {**own_variables, **(variables or {})},
            address="127.0.0.1",
            number=number,
            replay_ports=range(replay_port, replay_port + ranks) if own_events else (),
        )
        self.argument = f"sglang={self.url}"

    def administer(self, path: str, body: Body) -> None:
        fetch(self.url + path, body, {"Authorization": f"Bearer {_ADMIN_KEY}"})

    def listed_taps(self) -> list[Body]:
        states = fetch(f"{self.url}/server_info").json["internal_states"]
        return [rank for state in states for rank in state["kvbus_tap"]["ranks"]]

    def read_events(self) -> None:
        """Go on until the idle server has no more to publish."""
        quiet_rounds = 0
        while quiet_rounds < 2:
            known = len(self.batches)
            # This changes nothing, but wakes the scheduler, which then finishes HiCache's copies, and publishes.
            self.administer("/set_internal_state", {"server_args": {}})
            super().read_events()
            quiet_rounds = quiet_rounds + 1 if len(self.batches) == known else 0
