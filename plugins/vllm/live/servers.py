"""Starts vLLM, LMCache and the router, and talks to them."""

import base64
import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import zmq

from harness.processes import KVBUS
from harness.waiting import listening, until

BUILD, MODEL, ROUTER = Path("build/live-vllm-layouts"), "tiny", "http://127.0.0.1:8090"
_FLAGS = (
    f"--host 127.0.0.1 --served-model-name {MODEL} --load-format dummy --dtype bfloat16 --enforce-eager "
    "--block-size 32 --max-model-len 1024 --max-num-batched-tokens 256 --enable-prompt-tokens-details"
)
_VARIABLES = {
    **dict.fromkeys(("VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS", "TORCH_COMPILE_DISABLE"), "1"),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_MP_TRANSFER_MODE": "lmcache_driven",  # as on a GPU; in the CPU's own mode it announces nothing
}
_LMCACHE_PORT = 6555


def call(url, body=None):
    """Return the response's headers and its JSON."""
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}), timeout=120) as response:
        return response.headers, json.loads(response.read() or "null")


def workers():
    return call(f"{ROUTER}/workers")[1]


class Processes(ExitStack):
    """Ends all that it has started when it is closed. Their logs are in `BUILD`, under `name`."""

    def __init__(self, name, environment):
        super().__init__()
        self.name, self.environment = name, environment

    def start(self, label, port, *command, variables=None):
        with (BUILD / f"{self.name}.{label}.log").open("wb") as log:
            env = os.environ | _VARIABLES | (variables or {})
            process = subprocess.Popen(
                map(str, command), stdout=log, stderr=log, env=env, start_new_session=True
            )
        self.callback(_stop, process, port)
        until(lambda: listening(port) or process.poll() is not None, label, timeout=900)
        assert process.poll() is None, f"{label} ended; see {log.name}"

    def lmcache(self):
        """Start an LMCache server that evicts within a run. Return the flags and variables that attach vLLM."""
        variables = {"PYTHONPATH": "build/lmcache"}
        flags = (
            f"--host 127.0.0.1 --port {_LMCACHE_PORT} --http-port 6556 --prometheus-port 6557 --chunk-size 64"
        )
        flags += " --l1-size-gb 0.003 --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode auto"
        main = [self.environment / "bin/python", "-c", "from lmcache.cli.main import main; main()"]
        self.start("lmcache", _LMCACHE_PORT, *main, "server", *flags.split(), variables=variables)
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": _LMCACHE_PORT}
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": address,
        }
        return {"flags": ["--kv-transfer-config", json.dumps(config)], "variables": variables}

    def router(self, *arguments, flags=()):
        # Heartbeats carry the count of batches, by which a check knows that the router has caught up.
        config = BUILD / "router.toml"
        config.write_text("heartbeat = 0.02\n")
        self.start(
            "router", 8090, *KVBUS, "router", *(["--config", config] if arguments else []), *arguments, *flags
        )
        until(lambda: workers() and all(each["state"] in ("live", "unheard") for each in workers().values()))


class Server:
    """One vLLM server. Its replay port follows its events' port."""

    def __init__(
        self, processes, model, *, port=8000, events=5557, blocks=96, keep=10_000, flags=(), variables=None
    ):
        self.name, self.url, self._received = f"127.0.0.1:{port}", f"http://127.0.0.1:{port}", 0
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "buffer_steps": keep}
        config |= {"endpoint": f"tcp://*:{events}", "replay_endpoint": f"tcp://*:{events + 1}"}
        command = [
            processes.environment / "bin/vllm",
            "serve",
            BUILD / "models" / model,
            *_FLAGS.split(),
            *flags,
        ]
        command += [
            "--port",
            port,
            "--num-gpu-blocks-override",
            blocks,
            "--kv-events-config",
            json.dumps(config),
        ]
        processes.start(f"vllm-{port}", port, *command, variables=variables)
        until(lambda: call(f"{self.url}/v1/models"))
        self._replay = processes.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        self._replay.rcvtimeo, self._replay.linger = 60_000, 0
        self._replay.connect(f"tcp://127.0.0.1:{events + 1}")

    def new_batches(self):
        """The batches since the last call, as the lines of a recording."""
        self._replay.send_multipart([b"", self._received.to_bytes(8)])
        lines = []
        while (frames := self._replay.recv_multipart())[-1]:
            self._received = int.from_bytes(frames[-2]) + 1
            lines.append(
                {"type": "message", "frames": [base64.b64encode(f).decode() for f in (b"", *frames[-2:])]}
            )
        return lines

    def settle(self, missed=0):
        """Wait until the router has applied every batch but the first `missed`. Return the new ones."""
        lines = self.new_batches()
        until(lambda: workers()[self.name]["counters"].get("batches", 0) + missed >= self._received)
        return lines


def _stop(process, port):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    until(lambda: not listening(port))
