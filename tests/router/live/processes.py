"""Starts and stops the programs of a live run."""

import os
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress

VLLM_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}


def wait_for(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if condition():
                return
        assert time.monotonic() < deadline, "timed out; see the logs under build/"
        time.sleep(0.1)


def fetch(url, data=None):
    with urllib.request.urlopen(url, data, timeout=30) as response:
        return response.read().decode()


def start(stack, log_path, *command, env=None):
    """`stack` ends the program, with all its children."""
    with log_path.open("ab") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (env or {}), start_new_session=True
        )
    stack.callback(stop, process)
    return process


def stop(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_serving(process, url):
    def serving():
        assert process.poll() is None, f"the server for {url} ended; see the logs under build/"
        return fetch(f"{url}/v1/models")

    wait_for(serving)
