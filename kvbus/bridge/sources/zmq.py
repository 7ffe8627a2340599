"""The transport for an engine that publishes its events over ZMQ, as vLLM does."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.sequencer import REPLAY_TIMEOUT
from kvbus.bridge.sources.evidence import Evidence
from kvbus.bridge.sources.interfaces import Capture, SourceReader, Transport
from kvbus.bridge.sources.zmq_direct import DirectSubscriber
from kvbus.bridge.sources.zmq_replay import ReplayClient
from kvbus.net.addresses import is_loopback, zmq_endpoint
from kvbus.net.zmq_peers import publisher_listens_at
from kvbus.net.zmq_sockets import Subscriber
from kvbus.plugin import ZmqSource
from kvbus.upstream.engine_http import EngineHttp

log = logging.getLogger("kvbus")

_MOST_QUEUED = 64  # replayed messages in a socket; further ones wait in its spool, and then at the engine
_PINGS: dict[str, Any] = {"heartbeat_ivl": 1000, "heartbeat_timeout": 3000}  # milliseconds
_LONGEST_LAG = 60.0  # seconds, after which the messages that are on their way are dropped
_SUBSCRIBER_DESCRIPTORS = 4  # the socket, its connection, and the two ends of its monitor
_REPLAY_DESCRIPTORS = 2
_MOST_TOPICS = 16


class ZmqTransport(Transport[ZmqSource]):
    @property
    def evidence(self) -> Evidence:
        if self.source.doubtful:
            return Evidence.DOUBTFUL
        return Evidence.ASSUMED if self.source.assumed else Evidence.REPORTED

    def without(self, is_taken: Callable[[str], bool]) -> ZmqSource:
        source = self.source
        return replace(source, replay=None) if source.replay and is_taken(source.replay) else source

    async def checked(self) -> ZmqSource:
        # An engine that has bound a port of its own choice reports it just like an address that it connects to.
        source = self.source
        if source.bind and source.events.startswith("tcp://") and await publisher_listens_at(source.events):
            return replace(source, bind=False)
        return source

    @property
    def descriptors(self) -> int:
        # There is one more for the port that the bridge binds, or else for its direct connection.
        return _SUBSCRIBER_DESCRIPTORS + 1 + _REPLAY_DESCRIPTORS * bool(self.source.replay)

    def endpoints(self) -> list[tuple[str, str]]:
        source = self.source
        return [(address, source.topic) for address in (source.events, source.replay) if address]

    def with_addresses(self, change: Callable[[str], str]) -> ZmqSource:
        source = self.source
        return replace(source, events=change(source.events), replay=source.replay and change(source.replay))

    def open_reader(
        self, publisher: Publisher, profile: Profile, identity: RankIdentity, http: EngineHttp
    ) -> SourceReader:
        reader = _ZmqReader(self.source, publisher, profile, identity)
        if self.source.bind and not is_loopback(self.source.events):
            log.warning(
                "%s: anyone who can reach %s can send it events; let only the engine reach that port",
                identity.name,
                self.source.events,
            )
        return reader

    def capture(self, http: EngineHttp, on_message: Callable[[list[bytes]], None]) -> Capture:
        return _ZmqCapture(self.source, on_message)

    def deliver(self, frames: list[bytes], feed: Feed, now: float) -> None:
        feed.on_frames(frames, now)


class _ZmqReader:
    def __init__(
        self, source: ZmqSource, publisher: Publisher, profile: Profile, identity: RankIdentity
    ) -> None:
        try:
            for endpoint in filter(None, (source.events, source.replay)):
                zmq_endpoint(endpoint)
            self._topic = source.topic.encode()
        except (ValueError, AttributeError):
            raise KvbusError("the engine reports endpoints that cannot be used; set `events`") from None
        self._events, self._meter = source.events, LagMeter(time.time, can_probe=not source.bind)
        self._replay = (
            ReplayClient(source.replay, self._on_replay, _MOST_QUEUED, self._is_paused)
            if source.replay
            else None
        )
        self.feed = Feed(
            publisher,
            profile,
            identity,
            request_replay=self._replay.request if self._replay else None,
            lag_meter=self._meter,
        )
        self._pinger: Subscriber | None = None
        self._probe: Subscriber | None = None
        # Only pings reveal an engine that has hung, and their answers must not queue behind events. So the pings
        # use a second connection that subscribes to nothing. When the bridge binds, it cannot open one, so the one
        # socket has pings. libzmq aborts if such a socket stays full, so only its spool bounds its queue.
        self._subscriber: Subscriber | DirectSubscriber
        try:
            if source.bind:
                self._subscriber = Subscriber(
                    source.events,
                    [self._topic],
                    on_message=lambda frames: self._on_run([frames]),
                    on_connection=self._on_connection,
                    bind=True,
                    paused=self._is_paused,
                    rcvhwm=0,
                    **_PINGS,
                )
            else:
                self._pinger = Subscriber(
                    source.events,
                    [],
                    on_message=lambda _: None,
                    on_connection=self._on_pinger_connection,
                    bind=False,
                    **_PINGS,
                )
                self._subscriber = DirectSubscriber(
                    source.events,
                    self._topic,
                    on_run=self._on_run,
                    on_connection=self._on_connection,
                    paused=self._is_paused,
                    after_round=publisher.flush_now,  # the rounds are paced, so their changes need not wait again
                )
        except OSError as error:
            self.feed.close()
            raise _cannot_open(source, error) from None

    def tick(self, now: float) -> None:
        self.feed.set_backlog(self._subscriber.backlog)
        self.feed.tick(now)
        if self.feed.lag > _LONGEST_LAG:
            self._subscriber.start_over()
        if self._replay:
            self._replay.retry()
        if not self._meter.wants_probe:
            self._close_probe()
        elif not self._probe:
            self._probe = Subscriber(
                self._events, [self._topic], on_message=self._on_probe, on_connection=lambda _: None, rcvhwm=1
            )

    def close(self) -> None:
        for socket in (self._subscriber, self._pinger, self._probe, self._replay):
            if socket:
                socket.close()
        self.feed.close()

    def _on_run(self, run: list[list[bytes]]) -> None:
        if self._topic:  # ZMQ matches by prefix, so w1 also gets w10
            run = [frames for frames in run if frames[0] == self._topic]
        self.feed.on_run(run, time.monotonic())

    def _on_pinger_connection(self, connected: bool) -> None:
        self.feed.set_unresponsive(not connected)
        if connected and isinstance(self._subscriber, DirectSubscriber):
            self._subscriber.hurry()

    def _on_probe(self, frames: list[bytes]) -> None:
        if len(frames) == 3 and (not self._topic or frames[0] == self._topic):
            self._meter.probed(int.from_bytes(frames[1]), time.monotonic())
            self._close_probe()

    def _close_probe(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _is_paused(self) -> bool:
        return self.feed.paused

    def _on_replay(self, frames: list[bytes]) -> None:
        self.feed.on_replay_frames(frames, time.monotonic())

    def _on_connection(self, connected: bool) -> None:
        if self._replay and not connected:
            self._replay.close()
        self.feed.on_connection(connected, time.monotonic())


class _ZmqCapture(Capture):
    def __init__(self, source: ZmqSource, on_message: Callable[[list[bytes]], None]) -> None:
        super().__init__()
        self._source, self._on_message, self._topic = source, on_message, source.topic.encode()
        self._live: asyncio.Queue[list[bytes] | None] = asyncio.Queue()  # None marks a broken connection

    async def run(self) -> None:
        source = self._source
        try:
            subscriber = Subscriber(
                source.events,
                [b""],  # every topic, so that the doctor can name the right one
                on_message=self._live.put_nowait,
                on_connection=self._on_connection,
                bind=source.bind,
            )
        except OSError as error:
            raise _cannot_open(source, error) from None
        with closing(subscriber):
            await self.connected.wait()
            last_replayed = await self._read_replay(source.replay) if source.replay else b""
            self.caught_up.set()
            while (frames := await self._live.get()) is not None:
                # Sequence numbers are big-endian, so their bytes compare as the numbers do.
                if len(frames) != 3 or frames[1] > last_replayed:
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

    async def _read_replay(self, endpoint: str) -> bytes:
        """Hand over all that the engine can replay, and return the frame with the last sequence number."""
        last = b""
        answers: asyncio.Queue[list[bytes]] = asyncio.Queue()
        client = ReplayClient(endpoint, answers.put_nowait, most_queued=0)
        with closing(client), suppress(TimeoutError):
            client.request(0)
            while len(frames := await _next_answer(answers)) >= 3:
                self.replay_answered = True
                if not frames[-1]:
                    break
                last = frames[-2]
                if len(frames) > 3:
                    self._take(frames[-3:])
                else:  # this engine's replay leaves the topic out
                    self._on_message([self._topic, *frames[-2:]])
        return last


async def _next_answer(answers: asyncio.Queue[list[bytes]]) -> list[bytes]:
    async with asyncio.timeout(REPLAY_TIMEOUT):  # in Python 3.11, wait_for can swallow a cancellation
        return await answers.get()


def _cannot_open(source: ZmqSource, error: OSError) -> KvbusError:
    verb = "listen on" if source.bind else "connect to"
    return KvbusError(f"cannot {verb} {source.events}: {error.strerror}; check `events`")
