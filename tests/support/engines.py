"""Stand-ins for an engine's sockets and HTTP server."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zmq

from harness.ports import free_endpoint
from harness.waiting import PATIENCE


class ZmqEngine:
    """Publishes numbered payloads, and replays the last `keep` of them."""

    def __init__(
        self,
        events=None,
        replay=None,
        *,
        keep=10_000,
        topic=b"",
        replay_topic=True,
        connect=False,
        history=(),
    ):
        self.events, self.replay = events or free_endpoint(), replay or free_endpoint()
        self.sequence, self.requests = 0, []
        self._topic, self._replay_topic, self._kept = topic, replay_topic, deque(maxlen=keep)
        for payload in history:  # from before anything could connect
            self.publish(payload, lose=True)
        self._context = zmq.Context()
        self._context.linger = 0
        self._publisher = self._context.socket(zmq.XPUB)
        self._publisher.sndhwm, self._publisher.xpub_verbose = 0, 1
        (self._publisher.connect if connect else self._publisher.bind)(self.events)
        router = self._context.socket(zmq.ROUTER)
        router.sndhwm = 0
        router.bind(self.replay)
        self._thread = threading.Thread(target=self._serve_replay, args=(router,), daemon=True)
        self._thread.start()

    def wait_for_subscriber(self):
        while True:
            assert self._publisher.poll(PATIENCE * 1000), "nothing subscribed to the engine"
            if self._publisher.recv().startswith(b"\x01"):
                return

    def publish(self, payload, *, lose=False):
        number = self.sequence.to_bytes(8)
        self.sequence += 1
        if not lose:
            self.send([self._topic, number, payload])
        self._kept.append((number, payload))

    def send(self, frames):
        self._publisher.send_multipart(frames)

    def _serve_replay(self, router):
        topic = [self._topic] if self._replay_topic else []
        try:
            while True:
                client, _, start = router.recv_multipart()
                self.requests.append(int.from_bytes(start))
                kept = [batch for batch in self._kept.copy() if batch[0] >= start]
                for number, payload in (*kept, (b"\xff" * 8, b"")):
                    router.send_multipart([client, b"", *topic, number, payload])
        except zmq.ContextTerminated:
            router.close()

    def close(self):
        self._publisher.close()
        self._context.term()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class HttpEngine:
    """Answers each path in `routes`: bytes or text as they are, anything else as JSON, or by a function."""

    def __init__(self, routes, port=0, host="127.0.0.1", api_key=None, tls=None):
        self.routes, self.api_key = routes, api_key

        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                body = self.routes.get(handler.path)
                body = body() if callable(body) else body
                refused = self.api_key and handler.headers["Authorization"] != f"Bearer {self.api_key}"
                handler.send_response(401 if refused else 404 if body is None else 200)
                handler.end_headers()
                body = body if isinstance(body, str | bytes) else json.dumps(body)
                handler.wfile.write(body.encode() if isinstance(body, str) else body)

            do_POST = do_GET

            def log_message(*_):
                pass

        self._server = ThreadingHTTPServer((host, port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.name = f"{host}:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.name}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
