"""Starts each router before the simulated engines."""

import sys
from typing import NamedTuple

from benchmarks.proxy.engine import EVENT_PORTS, MODEL, PORTS
from harness import BUILD
from harness.processes import KVBUS, Process

LOGS = BUILD / "bench-proxy"
NAMES = ("kvbus", "vllm-router", "smg")

_URLS = [f"http://127.0.0.1:{port}" for port in PORTS]
_EVENTS = [f"tcp://127.0.0.1:{port}" for port in EVENT_PORTS]


class Router(NamedTuple):
    name: str
    port: int
    process: Process


def start_engines(processes):
    processes.launch("engines", sys.executable, "-m", "benchmarks.proxy.engine")


def engines_config():
    """Write a bridge's config for the simulated engines, and return its path."""
    tables = (
        f'[[worker]]\nengine = "vllm"\nurl = "{u}"\nevents = "{e}"\n'
        for u, e in zip(_URLS, _EVENTS, strict=True)
    )
    (config := LOGS / "kvbus.toml").write_text("".join(tables))
    return config


def start_router(processes, name, port):
    """Each routes in the best way that it has for HTTP engines: smg by text, and the others by tokens."""
    if name == "kvbus":
        command = [*KVBUS, "router", "--config", engines_config(), "--port", port]
        return Router(name, port, processes.launch(name, *command))
    if name == "smg":
        flags = "launch --policy cache_aware --backend vllm --disable-tokenizer-autoload --log-level warn"
        flags += " --max-concurrent-requests 32768"  # as vllm-router has by default
    else:
        flags = f"--policy kv_aware --log-level warning --kv-event-model {MODEL}"
        flags += "".join(f" --kv-event-source {u}={e}" for u, e in zip(_URLS, _EVENTS, strict=True))
    flags += f" --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {port + 100}"
    command = [BUILD / name / "bin" / name, *flags.split(), "--worker-urls", *_URLS]
    return Router(name, port, processes.launch(name, *command))
