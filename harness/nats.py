"""A real nats-server."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, debian
from harness.ports import free_ports
from harness.processes import Process

_UNPACKED = BUILD / "nats"


def find_nats_server():
    """The one on PATH, or else Debian's build, unpacked under build/ with no need for root."""
    path = os.pathsep.join(
        [os.environ["PATH"], "/usr/sbin", str(_UNPACKED / "usr/sbin"), str(_UNPACKED / "usr/bin")]
    )
    _UNPACKED.mkdir(parents=True, exist_ok=True)
    with (_UNPACKED / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process of a parallel run may be unpacking it
        try:
            if not shutil.which("nats-server", path=path):
                debian.unpack("nats-server", _UNPACKED)
        except (OSError, subprocess.SubprocessError, StopIteration) as error:
            pytest.fail(
                f"these tests need nats-server, and Debian's package could not be fetched ({error}). "
                "Put it on PATH: `apt-get install nats-server`, or see https://nats.io/download",
                pytrace=False,
            )
    return shutil.which("nats-server", path=path)


def cluster_commands(ports: list[int]) -> list[list[object]]:
    """The command of each node of a cluster. A node takes its clients' port and the next."""
    routes = [f"nats://127.0.0.1:{port + 1}" for port in ports]
    node = [find_nats_server(), "-a", "127.0.0.1", "--cluster_name", "kvbus", "--routes", ",".join(routes)]
    return [[*node, "-p", port, "--cluster", route] for port, route in zip(ports, routes, strict=True)]


class NatsServer:
    def __init__(self, program, *arguments):
        self.port = free_ports()
        self.address = f"nats://127.0.0.1:{self.port}"
        self._command = [program, "-a", "127.0.0.1", "-p", str(self.port), *map(str, arguments)]

    def start(self):
        self.process = Process(self._command, Path(os.devnull), own_group=False)
        self.process.wait_for_port(self.port)

    def stop(self):
        self.process.stop()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
