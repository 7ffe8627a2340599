"""Follows the manual as a reader would. Each address in it gives way to that of a local stand-in."""

import gzip
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property
from urllib.parse import urlsplit

import typer

from harness.ports import free_endpoint, free_ports
from harness.processes import Processes, kvbus, toml
from harness.waiting import listening, until
from kvbus.cli import app
from support.engine_urls import engine_url, vllm
from support.manual import ROOT
from support.rig import MODEL
from support.router import Router

COMMANDS = typer.main.get_command(app).commands
_URL = re.compile(r"\b(https?|tcp|nats)://[^/\s\"']+")
_SERVERS = ("bridge", "router", "picker")
_TOKENS = list(range(1000, 1200))


class Fleet(ExitStack):
    """What a page takes to be running: two engines, a bridge and a router. One has served `_TOKENS`."""

    def __init__(self, folder):
        super().__init__()
        self.engine, idle = self.enter_context(vllm()), self.enter_context(vllm())
        self.engine.cache(_TOKENS, {"model": MODEL}, 0)
        self.bus, self.metrics = free_endpoint(), free_ports(1)
        self._processes = self.enter_context(Processes(folder))
        names = {"localhost:8000": self.engine, "gpu-1:8000": idle}
        workers = [{"name": name, "engine": "vllm", "url": server.url} for name, server in names.items()]
        env = {"KVBUS_METRICS": str(self.metrics)}
        bridge = self._processes.bridge(self.bus, *workers, heartbeat=0.2, env=env)
        for name in names:
            bridge.wait_for_log(f"{name}: live")

    @cached_property
    def router(self):
        return Router(self._processes, bus=self.bus).wait_for(2)

    def local(self, text):
        """The text, with each URL's host and port replaced. One with no stand-in leads to a closed port."""

        def stand_in(found):
            port = urlsplit(found[0]).port
            if found[1] in ("tcp", "nats"):
                return self.bus
            if port in (8000, 8090):
                return self.engine.url if port == 8000 else self.router.url
            return f"http://127.0.0.1:{self.metrics if port == 7610 else free_ports(1)}"

        return _URL.sub(stand_in, text)


class Reader:
    """Works through one page, in a folder of its own."""

    def __init__(self, fleet, folder, processes, nats):
        self._fleet, self._folder, self._processes, self._nats = fleet, folder, processes, nats
        for name in ("plugins", "examples", "schemas"):
            (folder / name).symlink_to(ROOT / name)

    def python(self, code):
        """What it prints."""
        code = re.sub(r'"(127\.0\.0\.1|0\.0\.0\.0)", \d+', '"127.0.0.1", 0', self._fleet.local(code))
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def curl(self, words):
        words = [re.sub(r"^(?=[\w.-]+:\d+(/|$))", "http://", word) for word in words]
        assert any(map(_URL.match, words)), "give curl a URL with its port"
        command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", *map(self._fleet.local, words)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout

    def kvbus(self, words, variables):
        name = words[0]
        flags = {flag for param in COMMANDS[name].params for flag in param.opts} if name in COMMANDS else ()
        env = {"HOME": str(self._folder)}
        for variable, value in variables.items():
            flag = "--" + variable.lower().removeprefix("kvbus_").removeprefix(f"{name}_").replace("_", "-")
            words, env = ([*words, flag, value], env) if flag in flags else (words, env | {variable: value})
        with ExitStack() as engines:
            words = words if "--help" in words else self._localised(words, flags, engines)
            if name in _SERVERS and "--help" not in words:
                self._serve(words, env)
                return
            done = kvbus(*words, env=os.environ | env, input=" ".join(map(str, _TOKENS)))
        # A stand-in may have a fault for the doctor to find.
        assert done.returncode in ((0, 1) if name == "doctor" else (0,)), done.stdout + done.stderr

    def _serve(self, words, env):
        process = self._processes.start(*words, env=env)
        port = int(words[words.index("--port") + 1]) if words[0] != "bridge" else None
        until(lambda: process.poll() is not None or (listening(port) if port else ": live" in process.log))
        process.terminate()
        assert process.wait() == 0, process.log

    def _localised(self, words, flags, engines):
        name, *words = [
            part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])
        ]
        has_engines = "--config" in words or any(re.match(r"\w+=http", word) for word in words)
        publishes = name in _SERVERS and has_engines
        # A flag that is left out must not fall back on a real address, or on running for ever.
        needed = ["--port", "--count", "--seconds", *(["--bus"] if publishes or not has_engines else [])]
        needed += ["--health-port", "--metrics-port"]
        if name in ("report", "demo"):  # these have no such defaults
            needed = ["--seconds"] if "--bus" in words else []
        words += [part for flag in needed if flag in flags and flag not in words for part in (flag, "")]
        local = [name]
        for flag, word in zip([name, *words], words, strict=False):
            if flag == "--bus":
                own = self._nats() if word.startswith("nats") else free_endpoint()
                local.append(own if publishes else self._fleet.bus)
            elif flag in ("--port", "--metrics", "--health-port", "--metrics-port"):
                local.append(str(free_ports(1)))
            elif flag in ("--host", "--count", "--seconds"):
                local.append("127.0.0.1" if flag == "--host" else "1")
            elif found := re.fullmatch(r"(\w+)=https?://.*", word):
                local.append(f"{found[1]}={engines.enter_context(engine_url(found[1].lower()))}")
            elif flag == "--config" and name != "replay":
                table = {"engine": "vllm", "url": engines.enter_context(engine_url("vllm"))}
                local.append(self._file("stand-in.toml", toml({"bus": self._fleet.bus}, [table])))
            else:
                local += self._files(name, flag, word) or [self._fleet.local(word)]
        return local

    def _files(self, name, flag, word):
        """Expands a pattern, and makes up the files that a reader would bring."""
        if "*" in word and "://" not in word:
            return sorted(map(str, self._folder.glob(word)))
        if flag == "--request":
            request = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
            return [self._file(word, json.dumps(request))]
        if name in ("replay", "report") and flag != "--records" and re.search(r"\.jsonl(\.gz)?$", word):
            sizes = {"input_length": 1000, "output_length": 5}
            rows = [{"timestamp": 100 * n, "hash_ids": [0, n + 1]} | sizes for n in range(20)]
            return [self._file(word, "\n".join(map(json.dumps, rows)))]
        return []

    def _file(self, name, text):
        path = self._folder / os.path.basename(name)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return str(path)
