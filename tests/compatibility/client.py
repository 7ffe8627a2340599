"""Runs the first release's client program in a process of its own, and checks what it says."""

import json
import subprocess
import sys
from types import SimpleNamespace

from compatibility import RELEASES
from harness.waiting import PATIENCE


class Client:
    def __init__(self, bus):
        command = [sys.executable, RELEASES / "5c3beaf/client.py", bus]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, question, **arguments):
        print(json.dumps([question, arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the client program failed; its traceback is on stderr"
        return json.loads(line)

    def workers(self):
        """As `Index.workers` does, so that `caught_up` can wait on this consumer too."""
        return {name: SimpleNamespace(**status) for name, status in self.ask("workers").items()}

    def answers(self, engine, probe):
        """The cached tokens of one worker, by each of the library's ways to ask."""
        prompt = {key: probe[key] for key in ("tokens", "adapter", "salt", "media")}
        return self.ask("cached", worker=engine.name, model=engine.model, **prompt)

    def check(self, engine, probes):
        """Every way to ask must give the engine's own answer."""
        hits = 0
        for probe in probes:
            answers = self.answers(engine, probe)
            assert answers == dict.fromkeys(answers, probe["cached_tokens"]), (engine.name, probe, answers)
            hits += probe["cached_tokens"] > 0
        assert hits, f"no probe of {engine.name} was a hit, so nothing was shown"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate(timeout=PATIENCE)
        finally:
            self._process.kill()
