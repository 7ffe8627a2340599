"""The transport for a tap inside the engine.

On each connection a tap sends a snapshot of the cache, and then the events since that snapshot, in one numbered
sequence. So there is nothing to join or to replay. Whatever goes wrong, the reader connects again.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from kvbus.base.errors import KvbusError
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.sources.interfaces import Capture, SourceReader, Transport
from kvbus.bridge.sources.tap_connection import TapConnection
from kvbus.plugin import TapSource
from kvbus.tap import protocol
from kvbus.tap.server import MOST_READERS
from kvbus.upstream.engine_http import EngineHttp

# In seconds.
_UNRESPONSIVE = 3.0  # of silence, after which the worker is `down`
_FIRST_WAIT = 0.5  # between a snapshot and the next. It doubles while they do not help, to spare the engine
_LONGEST_WAIT = 30.0

_DESCRIPTORS = 4  # the socket, its connection, and the two ends of its monitor
_NUMBERED = (protocol.SNAPSHOT, protocol.EVENTS)


class TapTransport(Transport[TapSource]):
    @property
    def descriptors(self) -> int:
        return _DESCRIPTORS

    def endpoints(self) -> list[tuple[str, str]]:
        return [(self.source.events, "")]

    def with_addresses(self, change: Callable[[str], str]) -> TapSource:
        return replace(self.source, events=change(self.source.events))

    def open_reader(
        self, publisher: Publisher, profile: Profile, identity: RankIdentity, http: EngineHttp
    ) -> SourceReader:
        return _TapReader(self.source, publisher, profile, identity)

    def capture(self, http: EngineHttp, on_message: Callable[[list[bytes]], None]) -> Capture:
        return _TapCapture(self.source, on_message)

    def deliver(self, frames: list[bytes], feed: Feed, now: float) -> None:
        feed.on_frames(frames, now)


class _TapReader:
    def __init__(
        self, source: TapSource, publisher: Publisher, profile: Profile, identity: RankIdentity
    ) -> None:
        self.feed = Feed(publisher, profile, identity, one_rank=True, lag_meter=LagMeter(time.time))
        self._heard_at: float | None = None  # None while there is no connection
        self._current_at: float | None = None  # when the last snapshot ended, if it has
        self._is_unresponsive = False
        self._acknowledged_at = 0.0
        self._resets = 0  # the feed's, when the last snapshot was asked for
        self._wait = _FIRST_WAIT
        try:
            self._connection = TapConnection(
                source,
                protocol.SUBSCRIBE,
                on_message=self._on_message,
                on_connection=self._on_connection,
                paused=lambda: self.feed.paused,
            )
        except KvbusError:
            self.feed.close()
            raise

    def tick(self, now: float) -> None:
        self.feed.set_backlog(self._connection.socket.backlog)
        self.feed.tick(now)
        if self._heard_at is None:
            return
        if self.feed.paused:  # so the tap's messages are not being read
            self._heard_at = now
        self._set_unresponsive(now - self._heard_at > _UNRESPONSIVE)
        if now - self._heard_at > protocol.LONGEST_SILENCE or self._is_snapshot_due(now):
            self._connection.socket.start_over()
        elif now - self._acknowledged_at >= protocol.HEARTBEAT:
            self._connection.acknowledge()
            self._acknowledged_at = now

    def close(self) -> None:
        self._connection.close()
        self.feed.close()

    def _is_snapshot_due(self, now: float) -> bool:
        """Whether the ledger has lost blocks, or an operator has cleared it, which the engine may not have done."""
        if self.feed.resets != self._resets:
            return True
        ledger = self.feed.workers[0].idle_ledger
        if self._current_at is None or not ledger or now - self._current_at < self._wait:
            return False
        self._wait = _FIRST_WAIT if ledger.complete else min(2 * self._wait, _LONGEST_WAIT)
        return not ledger.complete

    def _on_connection(self, connected: bool) -> None:
        now = time.monotonic()
        self._heard_at = now if connected else None
        self._current_at = None
        self._is_unresponsive = False
        self._resets = self.feed.resets
        if connected:
            self.feed.await_snapshot(now)
        else:
            self.feed.on_connection(False, now)

    def _on_message(self, frames: list[bytes]) -> None:
        now = self._heard_at = time.monotonic()
        self._set_unresponsive(False)
        if frames[0] in _NUMBERED:
            self.feed.on_frames(frames, now)
        elif frames[0] == protocol.CURRENT and self._current_at is None:
            self._current_at = now
            self.feed.snapshot_ended()

    def _set_unresponsive(self, unresponsive: bool) -> None:
        if unresponsive != self._is_unresponsive:
            self._is_unresponsive = unresponsive
            self.feed.set_unresponsive(unresponsive)


class _TapCapture(Capture):
    def __init__(self, source: TapSource, on_message: Callable[[list[bytes]], None]) -> None:
        super().__init__()
        self._source = source
        self._on_message = on_message
        self._broken = asyncio.Event()

    async def run(self) -> None:
        connection = TapConnection(
            self._source, protocol.SUBSCRIBE, on_message=self._take, on_connection=self._on_connection
        )
        with closing(connection):
            while not self._broken.is_set():
                connection.acknowledge()
                with suppress(TimeoutError):
                    async with asyncio.timeout(protocol.HEARTBEAT):
                        await self._broken.wait()
        raise KvbusError(
            f"the tap at {self._source.events} ended the connection; check that the engine still runs, and that "
            f"fewer than {MOST_READERS} bridges read it"
        )

    def _on_connection(self, connected: bool) -> None:
        (self.connected if connected else self._broken).set()

    def _take(self, frames: list[bytes]) -> None:
        if frames[0] in _NUMBERED:
            self._on_message(frames)
        elif frames[0] == protocol.CURRENT:
            self.caught_up.set()
