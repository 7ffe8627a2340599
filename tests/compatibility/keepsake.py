"""The made-up engine for which the plugin of 455d372 was written, and a router before a fleet of them.

The engine's tokens are a prompt's bytes. It uses nothing of kvbus, so the release's own code can run beside it.
"""

import itertools
import json
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

from compatibility import RELEASES
from harness.ports import free_ports
from harness.waiting import PATIENCE

PROGRAMS = RELEASES / "455d372/programs"
# The dist-info folder among the programs shows the plugins' entry points.
ENVIRONMENT = {"PYTHONPATH": str(PROGRAMS), "KVBUS_ROUTER_TOKEN": "sesame"}
ENGINES = (
    ("a", "org/model", "aggregated"),
    ("b", "org/model", "aggregated"),
    ("p", "org/split", "prefill"),
    ("d", "org/split", "decode"),
)
_BLOCK = 16


def _tokens_of(body):
    if "messages" in body:
        return list("".join(turn["content"] for turn in body["messages"]).encode())
    prompt = body.get("ids") or body.get("prompt", [])
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


class Keepsake(ThreadingHTTPServer):
    """Each answer repeats the request, and a request whose `busy` is this engine's name gets a 503."""

    def __init__(self, name, model, role):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._about = {"model": model, "role": role, "dock": 7}
        self._blocks = {}
        self._events = deque()
        self._numbers = itertools.count()
        self.lock = threading.Lock()
        self._serve({"prompt": "a first batch, which shows that none was missed"})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A router that is stopped leaves its polls unanswered."""

    def answer(self, path, body, headers):
        match path:
            case "/about":
                return self._about
            case "/v1/models":
                return {"data": [{"id": self._about["model"]}]}
            case "/events":
                return [self._events.popleft() for _ in range(len(self._events))]
            case "/split" | "/rehearse":
                return {"pieces": _tokens_of(body)}
        seen = {"request": body, "authorization": headers["Authorization"], "x_ticket": headers["X-Ticket"]}
        return seen | {"engine": self.name, "ticket": f"from {self.name}", "usage": self._serve(body)}

    def _serve(self, body):
        tokens = _tokens_of(body)
        scope = {"charm": body.get("charm"), "salt": body.get("cache_salt")}
        prefixes = [(*scope.values(), *tokens[:end]) for end in range(_BLOCK, len(tokens) + 1, _BLOCK)]
        held = sum(prefix in self._blocks for prefix in prefixes)
        if held < len(prefixes):
            blocks = [self._blocks.setdefault(prefix, len(self._blocks)) for prefix in prefixes]
            stored = {
                "number": next(self._numbers),
                "blocks": blocks,
                "tokens": tokens[: _BLOCK * len(blocks)],
            }
            self._events.append(scope | stored)
        return {"prompt_tokens": len(tokens), "kept": _BLOCK * min(held, (len(tokens) - 1) // _BLOCK)}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        is_busy = body.get("busy") == self.server.name
        with self.server.lock:
            content = json.dumps(
                {} if is_busy else self.server.answer(self.path, body, self.headers)
            ).encode()
        self.send_response(503 if is_busy else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def fleet():
    """Gives a router's argument for each of `ENGINES`."""
    with ExitStack() as stack:
        engines = [stack.enter_context(Keepsake(*engine)) for engine in ENGINES]
        yield [f"keepsake={engine.url},name={engine.name}" for engine in engines]


class Router:
    def __init__(self, processes, bus, *flags):
        port = free_ports(1)
        self.bus = bus
        self.url = f"http://127.0.0.1:{port}"
        self.access_log = processes.folder / f"{port}.jsonl"
        flags += ("--access-log", self.access_log, "--tokenize-timeout", PATIENCE)
        process = processes.start("router", "--bus", bus, "--port", port, *flags, env=ENVIRONMENT)
        process.wait_until(lambda: self.get("/metrics").count('state="live"') == len(ENGINES))

    def get(self, path):
        with urlopen(
            Request(self.url + path, headers={"X-Kvbus-Token": "sesame"}), timeout=PATIENCE
        ) as reply:
            return reply.read().decode()

    def post(self, path, headers=None, **body):
        """Gives the response's headers and JSON."""
        headers = {"X-Kvbus-Token": "sesame", "Content-Type": "application/json"} | (headers or {})
        with urlopen(Request(self.url + path, json.dumps(body).encode(), headers), timeout=PATIENCE) as reply:
            return reply.headers, json.load(reply)
