"""Starts, waits for, measures and stops programs: the real `kvbus`, and any other."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from harness.waiting import START_PATIENCE, listening, until

KVBUS = [sys.executable, "-m", "kvbus"]

Variables = Mapping[str, str]


def kvbus(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a command to its end."""
    done = subprocess.run(
        [*KVBUS, *map(str, arguments)], capture_output=True, text=True, timeout=100, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def toml(settings: Mapping[str, object], workers: Iterable[Mapping[str, object]]) -> str:
    """The text of a bridge's config."""

    def value(item: object) -> str:
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {value(inner)}" for key, inner in item.items()) + "}"
        return json.dumps(item)

    def lines(table: Mapping[str, object]) -> list[str]:
        return [f"{key} = {value(item)}" for key, item in table.items() if item is not None]

    return "\n".join(
        lines(settings) + [line for worker in workers for line in ("[[worker]]", *lines(worker))]
    )


def unwind_on_sigterm() -> None:
    """Treat SIGTERM like Ctrl-C, so that this program stops those that it has started."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


class Process(subprocess.Popen[str]):
    """A program whose output goes to the file `log_path`. Leaving a `with` block stops it.

    Args:
        env: Variables to add to those of this process.
        own_group: Whether it leads a process group, so that its children are measured and stopped with it.
        answers: Whether it answers each line of JSON on its standard input with one, for `ask`.
    """

    def __init__(
        self,
        command: Iterable[object],
        log_path: Path,
        *,
        env: Variables | None = None,
        own_group: bool = True,
        answers: bool = False,
    ) -> None:
        self.log_path = log_path
        self._is_stopped = False
        with log_path.open("w") as log:
            super().__init__(
                list(map(str, command)),
                stdin=subprocess.PIPE if answers else None,
                stdout=subprocess.PIPE if answers else log,
                stderr=log,
                text=True,
                env={**os.environ, **(env or {})},
                start_new_session=own_group,
            )

    @property
    def log(self) -> str:
        return self.log_path.read_text()

    def ask(self, *question: object) -> Any:
        print(json.dumps(question), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())

    def wait_for_log(self, text: str) -> None:
        until(lambda: text in self.log, lambda: f"{text!r} in:\n{self.log}")

    def wait_until(self, condition: Callable[[], Any], timeout: float = START_PATIENCE) -> Any:
        """Wait for the program to start. Until it has, `condition` may fail to connect to it."""

        def holds() -> Any:
            assert self.poll() is None, f"the program ended, and {self.log_path} has:\n{self.log[-3000:]}"
            with suppress(OSError):
                return condition()

        return until(holds, f"the program whose log is {self.log_path}", timeout)

    def wait_for_port(self, port: int, timeout: float = START_PATIENCE) -> None:
        self.wait_until(lambda: listening(port), timeout)

    def cpu_seconds(self) -> float:
        # Linux derives the id of a process's CPU clock from its pid. Unlike /proc, it counts nanoseconds.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._members())

    def resident_bytes(self) -> int:
        return self._memory("VmRSS")

    def peak_bytes(self) -> int:
        return self._memory("VmHWM")

    def reset_peak(self) -> None:
        for pid in self._members():
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def received_bytes(self) -> int:
        """On its open TCP connections."""
        listing = subprocess.check_output(["ss", "-tinpHO"], text=True)
        return sum(map(int, re.findall(rf"pid={self.pid},.*bytes_received:(\d+)", listing)))

    def stop(self) -> None:
        if self._is_stopped:  # its id may be another program's by now
            return
        self._is_stopped = True
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except ProcessLookupError:  # it leads no group
            self.kill()
        else:
            until(lambda: not self._members(), "its children to end, and free their ports")
        self.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _members(self) -> list[int]:
        """The ids of the process and of those in its group, unless they have ended."""
        members = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, _, group, *_ = (path / "stat").read_text().rpartition(")")[2].split()
                if state != "Z" and self.pid in (int(path.name), int(group)):
                    members.append(int(path.name))
        return members

    def _memory(self, field: str) -> int:
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in self._members())
        return 1024 * sum(map(int, re.findall(rf"{field}:\s+(\d+)", statuses)))


class Processes:
    """The programs of one test or run, with their logs in `folder`. No `kvbus` may print a traceback."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._started: list[Process] = []
        self._kvbus_commands: list[Process] = []

    def launch(self, name: str, *command: object, **options: Any) -> Process:
        """Start any program. `name` is for its log, and `options` are those of `Process`."""
        process = Process(command, self.folder / f"{len(self._started)}-{name}.log", **options)
        self._started.append(process)
        return process

    def start(self, *arguments: object, env: Variables | None = None) -> Process:
        """Start a `kvbus` command. It stays in our process group, so whatever kills a test run kills it too."""
        process = self.launch("kvbus", *KVBUS, *arguments, env=env, own_group=False)
        self._kvbus_commands.append(process)
        return process

    def bridge(
        self, bus: str, *workers: Mapping[str, object], env: Variables | None = None, **settings: object
    ) -> Process:
        """With quick heartbeats, so that `caught_up` is quick."""
        path = self.folder / f"{len(self._started)}.toml"
        path.write_text(toml({"bus": bus, "heartbeat": 0.002} | settings, workers))
        process = self.start("bridge", "--config", path, env=env)
        process.config = path
        return process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.stop()
        for process in self._kvbus_commands:
            assert "Traceback" not in process.log, process.log
