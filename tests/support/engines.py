"""An engine's sockets and HTTP server, which give out whatever a test puts in."""

import asyncio
import threading

import zmq
from aiohttp import web

from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE
from kvbus.sim.publisher import EventPublisher


class ZmqEngine(EventPublisher):
    """The simulated engine's sockets, open, with faults and with a list of the replay `requests`."""

    def __init__(self, events=None, replay=None, *, replay_topic=True, connect=False, history=(), **options):
        super().__init__(events or free_endpoint(), replay or free_endpoint(), **options)
        self.requests = []
        self._replay_topic = replay_topic
        self._connects = connect
        for payload in history:  # from before anything could connect
            self.publish(payload, lose=True)
        self.open()

    def wait_for_subscriber(self):
        while True:
            assert self._publisher.poll(PATIENCE * 1000), "nothing subscribed to the engine"
            if self._publisher.recv().startswith(b"\x01"):
                return

    def publish(self, payload, *, lose=False):
        (self._keep if lose else super().publish)(payload)

    def _open_publisher(self):
        socket = self._context.socket(zmq.XPUB)
        socket.sndhwm = 0
        socket.xpub_verbose = 1
        (socket.connect if self._connects else socket.bind)(self.events)
        return socket

    def _replayed(self, start):
        self.requests.append(int.from_bytes(start))
        return [frames if self._replay_topic else frames[1:] for frames in super()._replayed(start)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class CannedServer:
    """Answers each path in `routes`: bytes or text as they are, anything else as JSON, or by a function.

    It runs on an event loop in a thread of its own.
    """

    def __init__(self, routes, port=None, host="127.0.0.1", api_key=None, tls=None):
        self.routes = routes
        self.api_key = api_key
        self.port = port or free_ports(1)
        self.name = f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.name}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start(host, tls))

    def stop(self):
        """As on SIGTERM: it stops listening, and finishes what it has."""
        if self._thread.is_alive():
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    async def _start(self, host, tls):
        @web.middleware
        async def intercept(request, handler):
            if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
                raise web.HTTPUnauthorized
            return await self._handle(request)

        app = self._application()
        app.middlewares.append(intercept)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, self.port, ssl_context=tls).start()

    def _application(self):
        return web.Application()

    async def _handle(self, request):
        found = self.routes.get(request.path_qs)
        if callable(found):
            found = await asyncio.to_thread(found)  # a test's function may block
        if isinstance(found, str | bytes):
            return web.Response(body=found)
        return web.json_response(found, status=404 if found is None else 200)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
