"""Starts each router before some engines."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from benchmarks.proxy.engine import EVENT_PORTS, MODEL, PORTS
from harness import BUILD
from harness.processes import KVBUS, Process, toml

LOGS = BUILD / "bench-proxy"
NAMES = ("kvbus", "vllm-router", "smg")


class Engines(NamedTuple):
    model: str
    urls: Sequence[str]
    events: Sequence[str]
    replays: Sequence[str] = ()


SIMULATED = Engines(
    model=MODEL,
    urls=[f"http://127.0.0.1:{port}" for port in PORTS],
    events=[f"tcp://127.0.0.1:{port}" for port in EVENT_PORTS],
)


class Router(NamedTuple):
    name: str
    port: int
    process: Process


def start_engines(processes):
    processes.launch("engines", sys.executable, "-m", "benchmarks.proxy.engine")


def engines_config(engines=SIMULATED):
    """Write a bridge's config for the engines, and return its path."""
    tables = [
        {"engine": "vllm", "url": url, "events": events} | ({"replay": replay} if replay else {})
        for url, events, replay in zip_longest(engines.urls, engines.events, engines.replays)
    ]
    (config := LOGS / "kvbus.toml").write_text(toml({}, tables))
    return config


def start_router(processes, name, port, engines=SIMULATED):
    """Each routes in the best way that it has for HTTP engines: smg by text, and the others by tokens."""
    if name == "kvbus":
        command = [*KVBUS, "router", "--config", engines_config(engines), "--port", port]
        return Router(name, port, processes.launch(name, *command))
    if name == "smg":
        flags = "launch --policy cache_aware --backend vllm --disable-tokenizer-autoload --log-level warn"
        flags += " --max-concurrent-requests 32768"  # as vllm-router has by default
    else:
        flags = f"--policy kv_aware --log-level warning --kv-event-model {engines.model}"
        flags += "".join(
            f" --kv-event-source {u}={e}" for u, e in zip(engines.urls, engines.events, strict=True)
        )
    flags += f" --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {port + 100}"
    command = [BUILD / name / "bin" / name, *flags.split(), "--worker-urls", *engines.urls]
    return Router(name, port, processes.launch(name, *command))
