"""The HTTP client, against servers that are scripted byte by byte."""

import asyncio
import socket
import struct
import time
from contextlib import asynccontextmanager, closing

import pytest
import uvloop

from harness.waiting import PATIENCE, until_async
from kvbus.http.client.exchange import NoResponse
from kvbus.http.client.pool import HttpClient
from kvbus.http.client.watchdog import Deadline

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Engine:
    """Accepts connections, and leaves the rest to the test."""

    def __init__(self, listening):
        self._listening, self.url = listening, f"http://127.0.0.1:{listening.getsockname()[1]}"
        self.client, self.accepted = HttpClient(), []

    def ask(self, timeout=PATIENCE):
        async def fetch():
            with await self.client.send(self.url, "GET", "/", {}, (), timeout) as exchange:
                body = await exchange.read(1000)
                return exchange.status, body

        return asyncio.create_task(fetch())

    async def request(self, on=None):
        """The connection on which a request has arrived: a new one, unless it is given."""
        loop = asyncio.get_running_loop()
        if not on:
            self.accepted.append(on := (await loop.sock_accept(self._listening))[0])
        assert (await loop.sock_recv(on, 1000)).startswith(b"GET / HTTP/1.1\r\n")
        return on

    async def stream(self):
        sending = asyncio.create_task(self.client.send(self.url, "GET", "/", {}, (), PATIENCE))
        (connection := await self.request()).send(CHUNKED)
        return connection, await sending


@asynccontextmanager
async def scripted():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        engine = Engine(listening)
        try:
            with closing(engine.client):
                async with asyncio.timeout(PATIENCE):
                    yield engine
        finally:
            for connection in engine.accepted:
                connection.close()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def test_a_connection_is_reused_and_one_that_was_already_closed_is_replaced():
    async def run():
        async with scripted() as engine:
            connection = None
            for _ in range(2):
                asked = engine.ask()
                (connection := await engine.request(connection)).send(OK)
                assert await asked == (200, b"hi")
            # The request is written before the event loop can have seen this.
            asked = engine.ask()
            connection.close()
            (await engine.request()).send(OK)
            assert await asked == (200, b"hi")

    uvloop.run(run())


@pytest.mark.parametrize("reset", [False, True])
def test_an_engine_that_hangs_up_after_reading_on_a_reused_connection_is_not_asked_again(reset):
    async def run():
        async with scripted() as engine:
            asked = engine.ask()
            (connection := await engine.request()).send(OK)
            await asked
            asked = engine.ask()
            await engine.request(connection)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
            connection.close()
            with pytest.raises(NoResponse) as failure:
                await asked
            assert failure.value.fault == "broke"

    uvloop.run(run())


@pytest.mark.parametrize(
    ("answer", "body"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, b"hi"),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil it closes", b"until it closes"),
        (CHUNKED + chunk(b"h") + chunk(b"i") + b"0\r\nTrailer: 1\r\n\r\n", b"hi"),
        (CHUNKED + chunk(b"cut off"), None),
        (OK[:-1], None),
        (b"SSH-2.0-OpenSSH\r\n", None),
    ],
)
def test_a_response_is_whole_or_is_a_failure_however_it_is_cut(answer, body):
    async def run():
        async with scripted() as engine:
            asked, connection = engine.ask(), await engine.request()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for at in range(len(answer)):
                if not asked.done():
                    connection.send(answer[at : at + 1])
                    for _ in range(3):
                        await asyncio.sleep(0)
            connection.close()
            (result,) = await asyncio.gather(asked, return_exceptions=True)
            assert result == (200, body) if body else isinstance(result, NoResponse)

    uvloop.run(run())


def test_many_streams_are_each_relayed_exactly_and_one_that_breaks_fails_alone():
    """With so many, the pump reads them instead of the event loop."""

    async def run():
        async with scripted() as engine:
            streams = [await engine.stream() for _ in range(20)]
            sent, written, noted = ([bytearray() for _ in streams] for _ in range(3))
            relays = [
                asyncio.create_task(exchange.relay(written[n].extend, noted[n].extend, framed=True))
                for n, (_, exchange) in enumerate(streams)
            ]
            await until_async(lambda: engine.client._pump.streams == 20)
            for part in (b"one", b"two", b"three", b""):
                for number, (connection, _) in enumerate(streams):
                    if number or part:
                        connection.send(data := chunk(part and b"%b%d" % (part, number)))
                        sent[number] += data
                await until_async(lambda: written == sent)
            assert list(engine.client._pump._protocols.values()) == [streams[0][1]]
            streams[0][0].close()
            broken, *others = await asyncio.gather(*relays, return_exceptions=True)
            assert (broken.fault, others, noted[7]) == ("broke", [None] * 19, b"one7two7three7")
            asked = engine.ask()
            (await engine.request(engine.accepted[-1])).send(OK)  # it is the event loop's again
            assert await asked == (200, b"hi")

    uvloop.run(run())


def test_a_pause_of_the_router_is_not_the_engines_silence():
    async def run():
        async with scripted() as engine:
            asked, connection = engine.ask(timeout=0.2), await engine.request()
            with Deadline(0.2):
                time.sleep(0.3)  # the pause itself
                for _ in range(3):
                    await asyncio.sleep(0)
                connection.send(OK)
                assert await asked == (200, b"hi")
            with pytest.raises(NoResponse) as failure:
                await engine.ask(timeout=0.01)
            assert failure.value.fault == "stalled"

    uvloop.run(run())
