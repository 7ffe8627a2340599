"""Starts the server and the router, and talks to them. All of it runs in a network namespace of its own."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

BUILD = Path("build/live-sglang").absolute()
MODELS = BUILD / "models"
MODEL = "tiny"  # the name under which every model is served
SERVER, ROUTER = "http://127.0.0.1:30000", "http://127.0.0.1:8090"
REPLAY_PORT = 5657
ADMIN_KEY = "live-sglang"  # SGLang serves its administrative routes only if it has such a key

COMMON_FLAGS = (
    f"--served-model-name {MODEL} --device cpu --attention-backend torch_native "
    "--grammar-backend none --max-total-tokens 3072 --context-length 2560 --max-running-requests 4 "
    "--mem-fraction-static 0.9 --sleep-on-idle --enable-cache-report --skip-server-warmup "
    f"--admin-api-key {ADMIN_KEY}"
)
WEIGHT_FLAGS = {
    "smol": "--dtype bfloat16",
    "llama": "--dtype float32",
    "qwen3-next": "--dtype bfloat16 --load-format dummy",
}


def call(url, body=None, headers=None):
    """GET, or POST if there is a `body`. Returns the response's headers and text."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
    with urllib.request.urlopen(request, timeout=300) as response:
        return response.headers, response.read().decode()


def call_json(url, body=None):
    return json.loads(call(url, body)[1])


def administer(path, body):
    call(SERVER + path, body, {"Authorization": f"Bearer {ADMIN_KEY}"})


def wait_for(condition, what, seconds=60, poll=0.005):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if condition():
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(poll)


def workers():
    return call_json(f"{ROUTER}/workers")


def start_server(stack, name, configuration, environment):
    """Start SGLang from the virtual `environment`, and wait until it serves. `stack` stops it."""
    events = {"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": f"tcp://*:{REPLAY_PORT}"}
    weights = WEIGHT_FLAGS.get(configuration.model, "--dtype float32 --load-format dummy")
    flags = f"{COMMON_FLAGS} {weights} {configuration.flags}".split()
    flags += ["--kv-events-config", json.dumps(events | configuration.events)]
    if not configuration.overlap:
        flags.append("--disable-overlap-schedule")
    if configuration.adapters:
        flags += ["--lora-paths", f"first={MODELS / 'adapter'}"]
    variables = {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": str(BUILD / "tap") if configuration.tap else "",
        "SGLANG_PLUGINS": "kvbus" if configuration.tap else "none",
        "SGLANG_USE_CPU_ENGINE": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "LIVE_SGLANG_FORK": "1" if configuration.fork else "",
        **({"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if configuration.ranks == 2 else {}),
    }
    serve = Path(__file__).parent / "engine" / "serve.py"
    command = [environment / "bin/python", serve, "--model-path", MODELS / configuration.model, *flags]
    server = _start(stack, f"{name}.sglang", command, variables)
    _wait_while_running(server, lambda: call(f"{SERVER}/server_info"), "SGLang")


def start_router(stack, name, ranks):
    """Start a router that is told nothing of the engine but its URL."""
    # Heartbeats carry the count of batches, by which the comparison knows that the router has caught up.
    config = BUILD / "router.toml"
    config.write_text("heartbeat = 0.02\n")
    command = [sys.executable, "-m", "kvbus", "router", f"sglang={SERVER}", "--config", config]
    router = _start(stack, f"{name}.router", [*command, "--tokenize-timeout", "30"], {})

    def all_live():
        return [each["state"] == "live" and each["healthy"] for each in workers().values()] == [True] * ranks

    _wait_while_running(router, all_live, "the router")


def _wait_while_running(process, condition, what):
    def ready():
        if process.poll() is not None:
            raise RuntimeError(f"{what} ended")
        return condition()

    wait_for(ready, what, seconds=900, poll=0.2)


def _start(stack, name, command, variables):
    with (BUILD / f"{name}.log").open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True
        )
    stack.callback(_stop, process)
    return process


def _stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

    def group_is_gone():
        # The scheduler is a grandchild, and the next server needs its ports.
        return not subprocess.run(
            ["pgrep", "-g", str(process.pid), "-r", "R,S,D"], capture_output=True
        ).stdout

    wait_for(group_is_gone, "the processes to end", poll=0.05)
