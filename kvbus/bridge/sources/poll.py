"""Polls an engine whose every answer drains its queue of events."""

import asyncio
import time

from kvbus.bridge.feed import Feed
from kvbus.bridge.http import EngineHttp
from kvbus.bridge.publisher import Publisher
from kvbus.bridge.worker import Profile, Seat
from kvbus.errors import KvbusError
from kvbus.plugin import PollSource

_IDLE, _RETRY = 0.02, 0.5
_EMPTY = 16  # bytes: an answer no longer than this holds no event


class PollReader:
    def __init__(
        self, source: PollSource, publisher: Publisher, profile: Profile, seat: Seat, http: EngineHttp
    ) -> None:
        self.feed = Feed(publisher, profile, seat)
        self._task = asyncio.create_task(self._poll(source.events, http))

    async def _poll(self, url: str, http: EngineHttp) -> None:
        connected = False
        while True:
            try:
                body = await http.post(url)
            except KvbusError:
                # The engine may have drained its queue into an answer that never came.
                if connected:
                    self.feed.connection(connected := False, time.monotonic())
                await asyncio.sleep(_RETRY)
                continue
            if not connected:
                self.feed.connection(connected := True, time.monotonic())
            self.feed.message(None, body, time.monotonic())
            await asyncio.sleep(_IDLE if len(body) <= _EMPTY else 0)

    def close(self) -> None:
        self._task.cancel()
        self.feed.close()
