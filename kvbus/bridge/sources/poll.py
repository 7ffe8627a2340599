"""The transport for an engine that is polled over HTTP. Each answer empties the engine's queue of events."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from kvbus.base.errors import KvbusError
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.bridge.sources.interfaces import Capture, SourceReader, Transport
from kvbus.net.addresses import without_login
from kvbus.net.engine_http import EngineHttp
from kvbus.plugin import PollSource

log = logging.getLogger("kvbus")

# Seconds between requests.
_IDLE_INTERVAL = 0.02
_RETRY_INTERVAL = 0.5
_CAPTURE_INTERVAL = 0.05


class PollTransport(Transport[PollSource]):
    @property
    def read_warning(self) -> str:
        return f"reading {without_login(self.source.events)} takes its events away from any running bridge"

    def endpoints(self) -> list[tuple[str, str]]:
        return [(self.source.events, "")]

    def with_addresses(self, change: Callable[[str], str]) -> PollSource:
        return replace(self.source, events=change(self.source.events))

    def open_reader(
        self, publisher: Publisher, profile: Profile, identity: RankIdentity, http: EngineHttp
    ) -> SourceReader:
        return _PollReader(self.source, publisher, profile, identity, http)

    def capture(self, http: EngineHttp, on_message: Callable[[list[bytes]], None]) -> Capture:
        return _PollCapture(self.source, http, on_message)

    def deliver(self, frames: list[bytes], feed: Feed, now: float) -> None:
        feed.on_message(None, frames[0], now)


class _PollReader:
    def __init__(
        self,
        source: PollSource,
        publisher: Publisher,
        profile: Profile,
        identity: RankIdentity,
        http: EngineHttp,
    ) -> None:
        self.feed = Feed(publisher, profile, identity)
        self._task = asyncio.create_task(self._poll(source.events, http, identity.name))

    async def _poll(self, url: str, http: EngineHttp, name: str) -> None:
        problem: str | None = ""  # None while the engine answers
        while True:
            try:
                body = await http.post(url)
            except KvbusError as error:
                # The engine may have emptied its queue into an answer that never came, so this is a loss.
                if problem is None:
                    self.feed.on_connection(False, time.monotonic())
                if problem != (problem := str(error)):
                    log.warning("%s: %s", name, problem)
                await asyncio.sleep(_RETRY_INTERVAL)
                continue
            if problem is not None:
                self.feed.on_connection(True, time.monotonic())
            problem, applied = None, self._applied()
            self.feed.on_message(None, body, time.monotonic())
            # An answer that was empty, or of no use, must not make this loop spin.
            await asyncio.sleep(_IDLE_INTERVAL if self._applied() == applied else 0)

    def _applied(self) -> int:
        return sum(worker.counters["batches"] for worker in self.feed.workers)

    def tick(self, now: float) -> None:
        self.feed.tick(now)

    def close(self) -> None:
        self._task.cancel()
        self.feed.close()


class _PollCapture(Capture):
    def __init__(
        self, source: PollSource, http: EngineHttp, on_message: Callable[[list[bytes]], None]
    ) -> None:
        super().__init__()
        self._source, self._http, self._on_message = source, http, on_message

    async def run(self) -> None:
        while True:
            self._on_message([await self._http.post(self._source.events)])
            self.connected.set()
            self.caught_up.set()
            await asyncio.sleep(_CAPTURE_INTERVAL)
