"""An engine's native messages as they come, after whatever its replay still has."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress

import zmq

from kvbus.base.errors import KvbusError
from kvbus.bridge.logic.sequencer import REPLAY_TIMEOUT
from kvbus.net.addresses import without_login
from kvbus.net.engine_http import EngineHttp
from kvbus.net.zmq_sockets import Reader, Subscriber, attach, open_socket
from kvbus.plugin import Source, ZmqSource

_POLL_EVERY = 0.05
_MOST_TOPICS = 16


def drains(source: Source) -> str:
    """The warning that goes with reading a polled source."""
    return f"a read of {without_login(source.events)} takes its events away from any running bridge"


class Capture:
    def __init__(self, source: Source, http: EngineHttp, on_message: Callable[[list[bytes]], None]) -> None:
        self.connected = asyncio.Event()
        self.caught_up = asyncio.Event()  # with the engine's past, as far as it can be had
        self.replay_answered = False
        self.topics: set[bytes] = set()  # that the engine has used, wanted or not
        self._source, self._http, self._on_message = source, http, on_message
        self._topic = source.topic.encode() if isinstance(source, ZmqSource) else b""
        self._live: asyncio.Queue[list[bytes] | None] = asyncio.Queue()  # None is a break

    async def run(self) -> None:
        """Until cancelled. A break in the connection is a KvbusError, as nothing after it could be trusted."""
        source = self._source
        if not isinstance(source, ZmqSource):
            await self._poll()
            return
        with ExitStack() as stack:
            try:
                subscriber = Subscriber(
                    source.events,
                    [b""],
                    on_message=self._live.put_nowait,
                    on_connection=self._on_connection,
                    bind=source.bind,
                )
            except OSError as error:
                verb = "listen on" if source.bind else "connect to"
                raise KvbusError(f"cannot {verb} {source.events}: {error.strerror}; check `events`") from None
            stack.callback(subscriber.close)
            await self.connected.wait()
            replayed = await self._replay(source.replay) if source.replay else b""
            self.caught_up.set()
            while (frames := await self._live.get()) is not None:
                if len(frames) != 3 or frames[1] > replayed:  # big-endian, so bytes compare as numbers do
                    self._take(frames)
        raise KvbusError(f"the connection to {source.events} broke; check that the engine still runs")

    def _on_connection(self, connected: bool) -> None:
        if connected:
            self.connected.set()
        elif self.connected.is_set():
            self._live.put_nowait(None)

    def _take(self, frames: list[bytes]) -> None:
        if len(self.topics) < _MOST_TOPICS:
            self.topics.add(frames[0][:256])
        if not self._topic or frames[0] == self._topic:
            self._on_message(frames)

    async def _replay(self, endpoint: str) -> bytes:
        """Gives the last number replayed."""
        last = b""
        answers: asyncio.Queue[list[bytes]] = asyncio.Queue()
        dealer = Reader(open_socket(zmq.DEALER, endpoint, rcvhwm=0), answers.put_nowait)
        try:
            with suppress(TimeoutError, OSError):
                attach(dealer.socket, endpoint, bind=False)
                dealer.send([b"", bytes(8)])
                while len(frames := await _next_answer(answers)) >= 3:
                    self.replay_answered = True
                    if not frames[-1]:
                        break
                    last = frames[-2]
                    if len(frames) > 3:
                        self._take(frames[-3:])
                    else:  # this engine's replay leaves the topic out
                        self._on_message([self._topic, *frames[-2:]])
        finally:
            dealer.close()
        return last

    async def _poll(self) -> None:
        while True:
            self._on_message([await self._http.post(self._source.events)])
            self.connected.set()
            self.caught_up.set()
            await asyncio.sleep(_POLL_EVERY)


async def _next_answer(answers: asyncio.Queue[list[bytes]]) -> list[bytes]:
    async with asyncio.timeout(REPLAY_TIMEOUT):  # in Python 3.11, wait_for can swallow a cancellation
        return await answers.get()
