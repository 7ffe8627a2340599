"""Polls an engine whose every answer drains its queue of events."""

import asyncio
import logging
import time

from kvbus.base.errors import KvbusError
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.net.engine_http import EngineHttp
from kvbus.plugin import PollSource

log = logging.getLogger("kvbus")

_IDLE, _RETRY = 0.02, 0.5


class PollReader:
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
                # The engine may have drained its queue into an answer that never came, so this is a loss.
                if problem is None:
                    self.feed.connection(False, time.monotonic())
                if problem != (problem := str(error)):
                    log.warning("%s: %s", name, problem)
                await asyncio.sleep(_RETRY)
                continue
            if problem is not None:
                self.feed.connection(True, time.monotonic())
            problem, applied = None, self._applied()
            self.feed.message(None, body, time.monotonic())
            # An answer that was empty, or of no use, must not make this loop spin.
            await asyncio.sleep(_IDLE if self._applied() == applied else 0)

    def _applied(self) -> int:
        return sum(worker.counters["batches"] for worker in self.feed.workers)

    def close(self) -> None:
        self._task.cancel()
        self.feed.close()
