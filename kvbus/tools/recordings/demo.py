"""Plays a recording from a stand-in engine, through a real bridge and bus, to a real consumer."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

import zmq
from aiohttp import web

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import BridgeConfig, InstanceConfig
from kvbus.bridge.daemon import Bridge
from kvbus.consumer.index import Index, connect
from kvbus.net.listening import serving
from kvbus.net.zmq_sockets import Reader, open_socket
from kvbus.plugin import PollSource, Source, ZmqSource
from kvbus.tools.recordings.format import Probe, RecordedMessage, Recording
from kvbus.tools.recordings.score import Score
from kvbus.tools.recordings.verify import profile_of

_WORKER = "demo"
_HEARTBEAT = 0.001  # each probe waits for one, as proof that the consumer has caught up
_TIMEOUT = 30.0

_Send: TypeAlias = Callable[[list[bytes]], None]
_StandIn: TypeAlias = tuple[Source, _Send, asyncio.Event]  # the event is set once the bridge has connected


def free_bus_address() -> str:
    """A loopback address for a ZMQ bus, which needs two free ports in a row."""
    while True:
        with socket.socket() as first, socket.socket() as second, suppress(OSError, OverflowError):
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            second.bind(("127.0.0.1", port + 1))
            return f"tcp://127.0.0.1:{port}"


async def play(recording: Recording) -> Score:
    profile = profile_of(recording, _WORKER)
    polled = any(isinstance(record, RecordedMessage) and len(record.frames) == 1 for record in recording)
    score, batches = Score(recording), 0
    async with (_polled_engine if polled else _zmq_engine)() as (source, send, bridge_connected):
        instance = InstanceConfig(_WORKER, profile.engine, profile.options, profile.model, sources=(source,))
        config = BridgeConfig(free_bus_address(), (instance,), _HEARTBEAT)
        bridge = asyncio.create_task(Bridge(config).run())
        try:
            async with connect(config.bus) as index, asyncio.timeout(_TIMEOUT):
                await bridge_connected.wait()
                for record in recording:
                    if isinstance(record, Probe):
                        await _caught_up(index, batches)
                        score.ask(index, _WORKER, record)
                    else:
                        send(record.frames)
                        batches += len(list(profile.engine.decode(record.frames[-1])))
        except TimeoutError:
            cause = bridge.exception() if bridge.done() else "its sockets on 127.0.0.1 did not connect"
            raise KvbusError(f"the demo stalled: {cause}") from None
        finally:
            bridge.cancel()
            await asyncio.wait([bridge])
    return score


async def _caught_up(index: Index, batches: int) -> None:
    while True:
        status = index.workers().get(_WORKER)
        if status and status.state == "live" and status.counters.get("batches") == batches:
            return
        await asyncio.sleep(_HEARTBEAT / 2)


@asynccontextmanager
async def _zmq_engine() -> AsyncIterator[_StandIn]:
    subscribed = asyncio.Event()
    publisher = Reader(open_socket(zmq.XPUB, "", sndhwm=0), lambda _: subscribed.set())
    try:
        port = publisher.socket.bind_to_random_port("tcp://127.0.0.1")
        yield ZmqSource(f"tcp://127.0.0.1:{port}"), publisher.send, subscribed
    finally:
        publisher.close()


@asynccontextmanager
async def _polled_engine() -> AsyncIterator[_StandIn]:
    polled = asyncio.Event()
    bodies: asyncio.Queue[bytes] = asyncio.Queue()

    async def answer(_request: web.BaseRequest) -> web.Response:
        polled.set()
        with suppress(TimeoutError):
            return web.Response(body=await asyncio.wait_for(bodies.get(), 0.05))
        return web.Response(body=b"[]")

    app = web.Application()
    app.router.add_post("/", answer)
    async with serving(app, "127.0.0.1", 0, "port") as url:
        yield PollSource(f"{url}/"), lambda frames: bodies.put_nowait(frames[0]), polled
