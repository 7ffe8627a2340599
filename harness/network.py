"""Network namespaces. `python -m harness.network COMMAND...` runs a command in one that has only loopback.

The engines publish their events on every interface, and some peers listen on every one. In a namespace nothing
outside can reach them, and their usual ports are free. It needs Linux with user namespaces, and `ip`.
"""

import itertools
import os
import subprocess
import sys
from functools import cache

from harness.processes import Processes

OWN_ADDRESS = "10.1.0.1"  # of this namespace, on the network that it shares with each `Host`
_host_numbers = itertools.count(2)


@cache
def require_isolation() -> None:
    if len(_ip("-oneline link show up").splitlines()) > 1:
        sys.exit("this needs a network namespace of its own, so run it through its make target")


@cache
def open_network() -> None:
    """Give this namespace `OWN_ADDRESS`."""
    require_isolation()
    _ip("link add hosts type bridge")
    _ip(f"address add {OWN_ADDRESS}/16 dev hosts")
    _ip("link set hosts up")


class Host:
    """Stands in for another machine, with its own address, ports and mounts. It ends with `processes`.

    Attributes:
        prefix: The words that run a command on it.
    """

    def __init__(self, processes: Processes) -> None:
        open_network()
        number = next(_host_numbers)
        self.address = f"10.1.0.{number}"
        holder = processes.launch(
            "host", "unshare", "--net", "--mount", "sh", "-c", "echo ready; exec sleep infinity"
        )
        holder.wait_for_log("ready")
        self.prefix = ["nsenter", f"--target={holder.pid}", "--net", "--mount", f"--wd={processes.folder}"]
        _ip(f"link add host{number} type veth peer name eth0 netns {holder.pid}")
        _ip(f"link set host{number} master hosts up")
        self.run(f"ip address add {self.address}/16 dev eth0 && ip link set eth0 up && ip link set lo up")

    def run(self, script: str) -> None:
        subprocess.run([*self.prefix, "sh", "-c", script], check=True)


def _ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


if __name__ == "__main__":
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *sys.argv[1:]])
