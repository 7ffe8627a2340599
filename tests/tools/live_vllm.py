"""`kvbus doctor`, `record` and `top` against a real vLLM server on the CPU: make live-doctor

The server takes the default ports, in the network namespace that the make target gives this script.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.processes import KVBUS, kvbus
from harness.waiting import listening, until

URL = "vllm=http://127.0.0.1:8000"
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
OPTIONS = (
    "--host 127.0.0.1 --served-model-name smol --dtype float32 --enforce-eager --block-size 32 "
    "--max-model-len 1024 --num-gpu-blocks-override 64 --enable-prompt-tokens-details"
)
ENVIRONMENT = (
    "VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 VLLM_HOST_IP=127.0.0.1 "
    "VLLM_NO_USAGE_STATS=1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 TORCH_COMPILE_DISABLE=1"
)


def start(stack, log, *command):
    process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
    return process


def expect(words, *arguments):
    done = kvbus(*arguments)
    print("$ kvbus", *arguments, f"\n{done.stderr}{done.stdout}", flush=True)
    return words in done.stdout + done.stderr


def main(vllm, weights):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context(open("build/live-doctor.log", "wb"))
        serve = [f"{vllm}/bin/vllm", "serve", weights, *OPTIONS.split()]
        serve += ["--kv-events-config", json.dumps(EVENTS | {"publisher": "zmq"})]
        server = start(stack, log, "env", *ENVIRONMENT.split(), *serve)
        while not listening(8000):
            with suppress(subprocess.TimeoutExpired):
                sys.exit(f"vLLM ended with {server.wait(1)}; see {log.name}")
        request, recording = folder / "request.json", folder / "events.jsonl.gz"
        request.write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
        passed = [
            expect("silent:", "doctor", URL),
            expect("ok       probe:", "doctor", URL, "--probe"),
            expect("prompt_differs:", "doctor", URL, "--request", request, "--tokens", "19556"),
            expect("saved", "record", URL, "--output", recording, "--seconds", 1),
            expect("accuracy exact", "verify", recording),
        ]
        start(stack, log, *KVBUS, "bridge", URL)
        until(lambda: listening(7600))
        passed += [expect("ok       probe:", "doctor", "--probe"), expect("exact", "top")]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*sys.argv[1:])
