"""A stand-in engine that serves prompts and can be set up wrongly, and `kvbus doctor` run in this process."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from harness.processes import toml
from kvbus.cli import app
from support.cache_engine import BLOCK, CacheEngine
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import batch

START = [1, 2, 3]  # what its chat template puts before a message


class StandIn(ExitStack):
    """It speaks as vLLM does. `report` turns its true hit into the figure that it gives."""

    def __init__(self, *, events=True, publishes=True, caches=True, report=int, **sockets):
        super().__init__()
        self.zmq = self.enter_context(ZmqEngine(**sockets))
        self.cache, self._lock = CacheEngine(100_000), threading.Lock()
        self._publishes, self._caches, self._report = publishes, caches, report
        endpoint = self.zmq.events if sockets.get("connect") else self.zmq.events.replace("127.0.0.1", "*")
        self.source = {
            "enable_kv_cache_events": events,
            "endpoint": endpoint,
            "replay_endpoint": self.zmq.replay,
            "topic": sockets.get("topic", b"").decode(),
        }
        self.routes = routes = {
            "/v1/models": lambda _: {"data": [{"id": MODEL}, {"id": "sql", "parent": MODEL}]},
            "/version": lambda _: {"version": "0.35.0"},
            "/kv_event_sources": lambda _: {"0": self.source},
            "/tokenize": lambda body: {"tokens": START + list(body["messages"][0]["content"].encode())},
            "/v1/completions": lambda body: {"usage": self.serve(body["prompt"])},
        }

        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                body = handler.rfile.read(int(handler.headers["Content-Length"] or 0))
                route = routes.get(handler.path)
                answer = route and route(json.loads(body or "{}"))
                handler.send_response(200 if route else 404)
                handler.end_headers()
                handler.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(*_):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self.name = f"127.0.0.1:{server.server_port}"
        self.url = f"http://{self.name}"
        self.argument = f"vllm={self.url}"

    def serve(self, prompt):
        with self._lock:
            cached = self._report(self.cache.cached(prompt))
            events = self.cache.serve(prompt, (len(prompt) - 1) // BLOCK) if self._caches else None
            if events and self._publishes:
                self.zmq.publish(batch(*events))
        return {"prompt_tokens_details": None if cached is None else {"cached_tokens": cached}}


class Report(dict):
    """Findings by their codes."""

    def __init__(self, result):
        assert isinstance(result.exception, SystemExit | None), repr(result.exception)
        self.all = [json.loads(line) for line in result.stdout.splitlines()]
        super().__init__({finding["code"]: finding for finding in self.all})
        self.faults, self.warnings = (
            {f["code"] for f in self.all if f["level"] == x} for x in ("fault", "warning")
        )
        assert result.exit_code == bool(self.faults)
        assert all(finding["fix"] for finding in self.all if finding["level"] != "ok")


def doctor(*arguments, wait=20, env=None):
    """A test that expects something never to happen shortens `wait`."""
    words = ["doctor", "--json", "--wait", wait, *arguments]
    return Report(CliRunner().invoke(app, list(map(str, words)), env=env))


def config(folder, *workers):
    path = folder / "doctor.toml"
    path.write_text(toml({}, workers))
    return "--config", path
