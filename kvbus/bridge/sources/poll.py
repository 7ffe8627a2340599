"""The transport for an engine that is polled over HTTP. Each answer empties the engine's queue of events."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from kvbus.base.errors import KvbusError
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.sources.interfaces import Capture, SourceReader, Transport
from kvbus.bridge.sources.poll_pacing import PollPacer
from kvbus.net.addresses import without_login
from kvbus.plugin import PollSource
from kvbus.upstream.engine_http import TIMEOUT, EngineHttp

log = logging.getLogger("kvbus")

# Seconds between requests.
_HEALTH_INTERVAL = 1.0
_RETRY_INTERVAL = 0.5
_CAPTURE_INTERVAL = 0.05
_PAUSED_INTERVAL = 0.01

_SHORTEST_BACKLOG = 0.1  # seconds; every answer takes some time

_OVERDUE = (
    "a poll has been open for longer than an idle one takes, so stores and removals may be waiting in it"
)
_SPACED_OUT = "polls stall this engine and are spaced out while it is idle, so new events are seen late"
_NO_URL = (
    "a poll is slow, and without the engine's `url` kvbus cannot tell whether the engine has stopped, "
    "or whether polling delays its clients; set `url`"
)


class PollTransport(Transport[PollSource]):
    @property
    def read_warning(self) -> str:
        return f"reading {without_login(self.source.events)} takes its events away from any running bridge"

    @property
    def cost_warning(self) -> str:
        return self.source.wait.warning if self.source.wait else ""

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
    """Keeps at most one poll open, for as long as the engine takes to answer it."""

    def __init__(
        self,
        source: PollSource,
        publisher: Publisher,
        profile: Profile,
        identity: RankIdentity,
        http: EngineHttp,
    ) -> None:
        self.feed = Feed(publisher, profile, identity)
        self._source, self._http, self._name = source, http, identity.name
        self._pacer = PollPacer(source)
        self._connected = False
        self._warned: set[str] = set()
        self._opened_at: float | None = None  # of the poll that is open
        # Polled events have no timestamps, but they are at least as old as the answer that is bringing them.
        self._behind_since: float | None = None
        self._answered_at = 0.0  # when the last answer began
        self._known_lag = 0.0  # how late the events are known to be, until the next answer has arrived
        self._watcher: asyncio.Task[None] | None = None  # runs while that poll is overdue
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        problem = ""
        while True:
            self._warn_once(self._pacer.wait.warning)
            try:
                pause, problem = await self._poll(), ""
            except KvbusError as error:
                # The engine may have emptied its queue into an answer that never came, so this is a loss.
                self._set_connected(False)
                if problem != (problem := str(error)):
                    log.warning("%s: %s", self._name, problem)
                # It may come back as another release.
                self._pacer, pause = PollPacer(self._source), _RETRY_INTERVAL
            # This lasts until the next answer, because events from the pause arrive only with it.
            self.feed.set_doubt(_SPACED_OUT, self._pacer.is_sparing)
            await asyncio.sleep(pause)

    async def _poll(self) -> float:
        """Poll once, and return the seconds to wait before the next poll."""
        while self.feed.paused:
            self._behind_since = self._behind_since or time.monotonic()
            await asyncio.sleep(_PAUSED_INTERVAL)
        opened_at = self._opened_at = time.monotonic()
        if self._behind_since and self._pacer.wait.idle:  # the engine's own wait is no backlog
            self._known_lag, self._behind_since = max(self._known_lag, opened_at - self._behind_since), None
        try:
            body = await self._http.post(self._source.events, self._on_answer)
            self._known_lag = time.monotonic() - self._answered_at
        finally:
            self._opened_at = self._behind_since = None
            self._stop_watching()
        now, applied = time.monotonic(), self._applied()
        self._set_connected(True)
        self.feed.on_message(None, body, now)
        # An answer that was of no use counts as empty, so that it cannot make the loop spin.
        return self._pacer.answered(now - opened_at, self._applied() != applied, now)

    def _on_answer(self) -> None:
        self._answered_at = time.monotonic()
        self._behind_since = self._behind_since or self._answered_at

    async def _watch_overdue_poll(self) -> None:
        """Tell an engine that is still gathering events from one that has stopped.

        The poll stays open either way. If it were abandoned, the engine would go on draining events into it.
        """
        if not self._source.health:
            await asyncio.sleep(TIMEOUT)  # by now, a connection that could not be made has failed
            self._set_connected(True)
            return
        while True:
            try:
                await self._http.text(self._source.health)
            except KvbusError:
                self.feed.set_unresponsive(True)
            else:
                self._set_connected(True)
                self.feed.set_unresponsive(False)
            await asyncio.sleep(_HEALTH_INTERVAL)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
            self.feed.set_unresponsive(False)
            self.feed.set_doubt(_OVERDUE, False)

    def _set_connected(self, connected: bool) -> None:
        if connected != self._connected:
            self._connected = connected
            self.feed.on_connection(connected, time.monotonic())

    def _warn_once(self, warning: str) -> None:
        if warning and warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s: %s", self._name, warning)

    def _applied(self) -> int:
        return sum(worker.counters["batches"] for worker in self.feed.workers)

    def tick(self, now: float) -> None:
        backlog = max(self._known_lag, now - (self._behind_since or now))
        self.feed.set_backlog(backlog if backlog > _SHORTEST_BACKLOG else 0.0)
        self.feed.tick(now)
        if self._opened_at and not self._watcher and now - self._opened_at > self._pacer.overdue_after:
            self.feed.set_doubt(_OVERDUE, True)
            if self._pacer.wait.idle:  # the next answer may never come, and the label now covers the delay
                self._known_lag = 0.0
            if not self._http.url:
                self._warn_once(_NO_URL)
            self._watcher = asyncio.create_task(self._watch_overdue_poll())

    def close(self) -> None:
        self._task.cancel()
        self._stop_watching()
        self.feed.close()


class _PollCapture(Capture):
    def __init__(
        self, source: PollSource, http: EngineHttp, on_message: Callable[[list[bytes]], None]
    ) -> None:
        super().__init__()
        self._source, self._http, self._on_message = source, http, on_message

    async def run(self) -> None:
        pacer = PollPacer(self._source)
        if self._source.wait:  # the first answer may be long in coming, and the server has answered discovery
            self._set_connected()
        elif self._source.known_waits:  # likewise, but first leave time for a wrong URL to fail
            asyncio.get_running_loop().call_later(pacer.overdue_after, self._set_connected)
        while True:
            opened_at = time.monotonic()
            body = await self._http.post(self._source.events)
            self._on_message([body])
            now = time.monotonic()
            pacer.answered(now - opened_at, body.strip() not in (b"", b"[]"), now)
            self.cost_warning = pacer.wait.warning
            self._set_connected()
            await asyncio.sleep(_CAPTURE_INTERVAL)

    def _set_connected(self) -> None:
        self.connected.set()
        self.caught_up.set()
