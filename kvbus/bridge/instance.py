"""Looks after one engine: discovers it, opens its sources, and follows changes in its settings."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvbus.addresses import without_login
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.http import EngineHttp
from kvbus.bridge.publisher import Publisher
from kvbus.bridge.sources.poll import PollReader
from kvbus.bridge.sources.zmq import ZmqReader
from kvbus.bridge.worker import Profile, Seat
from kvbus.errors import KvbusError
from kvbus.plugin import Deployment, Source, ZmqSource

log = logging.getLogger("kvbus")

_STEP = 1.0
_REDISCOVER = 10.0  # adapters come and go while an engine runs


class Instance:
    def __init__(
        self, config: InstanceConfig, publisher: Publisher, http: EngineHttp, owners: dict[str, str]
    ) -> None:
        """`owners` is shared by all instances: which of them reads each discovered endpoint."""
        self.config = config
        self._publisher, self._http, self._owners = publisher, http, owners
        self._deployment: Deployment[Any] | None = None
        self._discover_at = 0.0
        self._profile: Profile | None = None
        self._sources: Sequence[Source] = ()
        self._readers: list[ZmqReader | PollReader] = []
        self._problem = ""

    def start(self) -> None:
        """Open what needs no discovery. A KvbusError here is a fault in the config."""
        if self.config.sources and self.config.model:
            self._follow()

    async def run(self) -> None:
        while True:
            try:
                await self._step()
                self._problem = ""
            except KvbusError as error:
                if self._problem != (problem := str(error)):
                    log.warning("%s: %s", self.config.name, problem)
                    self._problem = problem
            await asyncio.sleep(_STEP)

    def tick(self, now: float) -> None:
        for reader in self._readers:
            reader.feed.tick(now)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        for source in self._sources:
            self._owners.pop(source.events, None)
        self._readers, self._sources, self._profile = [], (), None

    async def _step(self) -> None:
        down = any(worker.state != "live" for reader in self._readers for worker in reader.feed.workers)
        try:
            if self.config.url and (down or not self._readers or time.monotonic() >= self._discover_at):
                self._deployment = await self._discover()
                self._discover_at = time.monotonic() + _REDISCOVER
        finally:
            if self._deployment or self._readers:
                self._follow()

    async def _discover(self) -> Deployment[Any]:
        engine = self.config.engine
        try:
            return await engine.discover(self._http, self.config.options)
        except (LookupError, TypeError, ValueError, AttributeError):
            url = without_login(self._http.url)
            raise KvbusError(
                f"{url} does not answer as {engine.name} does; check `engine` and `url`"
            ) from None

    def _follow(self) -> None:
        """Make the readers agree with the config and the last discovery."""
        config = self.config
        found = self._deployment or Deployment(config.options, ())
        sources = self._addressed(config.sources, found.sources) or found.sources
        if not sources:
            self.close()
            raise KvbusError(found.no_sources)
        model = config.model or next(iter(found.models), None)
        if not model:
            raise KvbusError("the engine names no model; set `model`")
        profile = Profile(
            instance=config.name,
            engine=config.engine,
            options=config.engine.reload(found.options),
            model=model,
            aliases=tuple(found.models),
            adapters=tuple(found.adapters),
            url=config.advertised_url,
            role=config.role,
            instance_id=config.instance_id,
        )
        if not self._profile or (model, list(sources)) != (self._profile.model, list(self._sources)):
            self._open(profile, sources)
        elif profile != self._profile:
            for reader in self._readers:
                reader.feed.configure(profile)
        self._profile = profile

    @staticmethod
    def _addressed(given: Sequence[Source], found: Sequence[Source]) -> Sequence[Source]:
        """Configured sources, with what discovery knows of how to send a request to each rank."""
        if len(given) != len(found):
            return given
        return [replace(source, headers=other.headers) for source, other in zip(given, found, strict=True)]

    def _open(self, profile: Profile, sources: Sequence[Source]) -> None:
        self.close()
        for source in () if self.config.sources else sources:
            if (owner := self._owners.get(source.events)) is not None:
                raise KvbusError(f"{source.events} belongs to {owner}; set `events` to this engine's own")
        self._sources = sources
        try:
            for source in sources:
                self._owners[source.events] = profile.instance
                name = profile.instance if len(sources) == 1 else f"{profile.instance}/{source.rank}"
                seat = Seat(name, source.rank, dict(source.headers))
                if isinstance(source, ZmqSource):
                    self._readers.append(ZmqReader(source, self._publisher, profile, seat))
                else:
                    self._readers.append(PollReader(source, self._publisher, profile, seat, self._http))
                log.info("%s: reading %s for the model %s", name, without_login(source.events), profile.model)
        except KvbusError:
            self.close()
            raise
