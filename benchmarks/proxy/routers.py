"""Starts each router before the stand-in engines, and reads what it has used."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.proxy.engine import EVENT_PORTS, MODEL, PORTS

BUILD = Path("build")
LOGS = BUILD / "bench-proxy"
NAMES = ("kvbus", "vllm-router", "smg")

_URLS = [f"http://127.0.0.1:{port}" for port in PORTS]
_EVENTS = [f"tcp://127.0.0.1:{port}" for port in EVENT_PORTS]


class Process:
    """A program with all its children. Use it in a `with` block."""

    def __init__(self, name, command, port=None):
        self.name, self.port = name, port
        with (LOGS / f"{name}.log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def cpu_seconds(self):
        return sum(int(stat[11]) + int(stat[12]) for stat in self._stats()) / os.sysconf("SC_CLK_TCK")

    def resident_bytes(self):
        return sum(int(stat[21]) for stat in self._stats()) * os.sysconf("SC_PAGESIZE")

    def _stats(self):
        """The fields of /proc/PID/stat after the name, for each process of the group."""
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int((stat := path.read_text().rpartition(")")[2].split())[2]) == self._process.pid:
                    yield stat

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def start_engines():
    return Process("engines", [sys.executable, "-m", "benchmarks.proxy.engine"])


def engines_config():
    """Write a bridge's config for the stand-in engines, and return its path."""
    tables = (
        f'[[worker]]\nengine = "vllm"\nurl = "{u}"\nevents = "{e}"\n'
        for u, e in zip(_URLS, _EVENTS, strict=True)
    )
    (config := LOGS / "kvbus.toml").write_text("".join(tables))
    return config


def start_router(name, port):
    """Each routes in the best way that it has for HTTP engines: smg by text, and the others by tokens."""
    if name == "kvbus":
        command = [sys.executable, "-m", "kvbus", "router", "--config", engines_config(), "--port", str(port)]
        return Process(name, command, port)
    if name == "smg":
        flags = "launch --policy cache_aware --backend vllm --disable-tokenizer-autoload --log-level warn"
        flags += " --max-concurrent-requests 32768"  # as vllm-router has by default
    else:
        flags = f"--policy kv_aware --log-level warning --kv-event-model {MODEL}"
        flags += "".join(f" --kv-event-source {u}={e}" for u, e in zip(_URLS, _EVENTS, strict=True))
    flags += f" --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {port + 100}"
    return Process(name, [BUILD / name / "bin" / name, *flags.split(), "--worker-urls", *_URLS], port)
