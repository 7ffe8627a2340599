"""The real `kvbus` program."""

import json
import os
import subprocess
import sys

from support.waiting import until

KVBUS = [sys.executable, "-m", "kvbus"]


def kvbus(*arguments, **options):
    """Run a command to its end."""
    done = subprocess.run(
        [*KVBUS, *map(str, arguments)], capture_output=True, text=True, timeout=100, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def toml(settings, workers):
    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {value(inner)}" for key, inner in item.items()) + "}"
        return json.dumps(item)

    def lines(table):
        return [f"{key} = {value(item)}" for key, item in table.items() if item is not None]

    return "\n".join(
        lines(settings) + [line for worker in workers for line in ("[[worker]]", *lines(worker))]
    )


class Process(subprocess.Popen):
    def __init__(self, arguments, log_path, env):
        self._log_path = log_path
        with log_path.open("wb") as log:
            super().__init__([*KVBUS, *map(str, arguments)], stdout=log, stderr=log, env=os.environ | env)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, text):
        until(lambda: text in self.log, lambda: f"{text!r} in:\n{self.log}")


class Processes:
    """Those that a test starts. None may print a traceback."""

    def __init__(self, folder):
        self._folder, self._started = folder, []

    def start(self, *arguments, env=None):
        self._started.append(Process(arguments, self._folder / f"{len(self._started)}.log", env or {}))
        return self._started[-1]

    def bridge(self, bus, *workers, env=None, **settings):
        """With quick heartbeats, so that `caught_up` is quick."""
        path = self._folder / f"{len(self._started)}.toml"
        path.write_text(toml({"bus": bus, "heartbeat": 0.002} | settings, workers))
        process = self.start("bridge", "--config", path, env=env)
        process.config = path
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        for process in self._started:
            assert "Traceback" not in process.log, process.log


def caught_up(index, worker, batches):
    """Wait until the consumer has all that the bridge made of the worker's first `batches` batches."""

    def done():
        status = index.workers().get(worker)
        return status and status.state == "live" and status.counters.get("batches") == batches and status

    return until(done, lambda: f"{batches} batches of {worker}: {index.workers().get(worker)}")


def while_live(index, worker, ask):
    """Return what `ask` gives while the worker is live.

    On a loaded machine the bridge or this process may pause, which rightly hides the worker for a moment.
    """

    def is_live():
        status = index.workers().get(worker)
        return status and status.state == "live"

    def attempt():
        was_live, answer = is_live(), ask()
        return was_live and is_live() and [answer]

    return until(attempt, lambda: f"{worker} to be live: {index.workers().get(worker)}")[0]
