"""A real nats-server."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD
from harness.ports import free_ports
from harness.waiting import listening, until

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
                _unpack_debian_package()
        except (OSError, subprocess.SubprocessError, StopIteration) as error:
            pytest.fail(
                f"these tests need nats-server, and Debian's package could not be fetched ({error}). "
                "Put it on PATH: `apt-get install nats-server`, or see https://nats.io/download",
                pytrace=False,
            )
    return shutil.which("nats-server", path=path)


def _unpack_debian_package():
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=100)

        try:
            run("apt-get", "download", "nats-server")
        except subprocess.CalledProcessError:  # the package lists are missing or old
            Path(folder, "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
            run(*apt, "update")
            run(*apt, "download", "nats-server")
        run("dpkg-deb", "-x", next(Path(folder).glob("*.deb")), _UNPACKED)


class NatsServer:
    def __init__(self, program, *arguments):
        self.port = free_ports()
        self.address = f"nats://127.0.0.1:{self.port}"
        self._command = [program, "-a", "127.0.0.1", "-p", str(self.port), *map(str, arguments)]

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        until(lambda: listening(self.port), "nats-server")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
