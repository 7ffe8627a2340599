"""Runs the checks in a network namespace of their own, as vLLM publishes its events on every interface."""

import signal
import subprocess
import sys
from pathlib import Path

from live.checks import CHECKS
from live.servers import BUILD, Processes

environment, names = Path(sys.argv[1]).absolute(), sys.argv[2:] or list(CHECKS)
if unknown := set(names) - set(CHECKS):
    sys.exit(f"there is no check {min(unknown)!r}; choose from {', '.join(CHECKS)}")
sys.stdout.reconfigure(line_buffering=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
failed = []
for name in names:
    with Processes(name, environment) as processes:
        failed += [] if CHECKS[name](processes) else [name]
sys.exit(f"failed: {', '.join(failed)}; the logs are in {BUILD}" if failed else 0)
