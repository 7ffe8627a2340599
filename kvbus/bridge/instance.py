"""Looks after one engine: discovers it, opens its sources, and follows changes in its settings."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.discovery import discover, http_of, identity_of, profile_of, sources_of
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile
from kvbus.bridge.sources.poll import PollReader
from kvbus.bridge.sources.zmq import ZmqReader
from kvbus.bridge.store import Store
from kvbus.net.addresses import is_loopback, without_login
from kvbus.plugin import Deployment, Source, ZmqSource

log = logging.getLogger("kvbus")

_STEP = 1.0
_REDISCOVER = 10.0  # adapters come and go while an engine runs


@dataclass(frozen=True)
class Shared:
    """What all the instances of a bridge use."""

    publisher: Publisher
    session: aiohttp.ClientSession
    store: Store | None
    owners: dict[str, str] = field(default_factory=dict)  # which instance reads each endpoint


class Instance:
    def __init__(self, config: InstanceConfig, shared: Shared) -> None:
        self.config = config
        self._publisher, self._store, self._owners = shared.publisher, shared.store, shared.owners
        self._http = http_of(config, shared.session)
        self.deployment: Deployment[Any] | None = None
        self._discover_at = 0.0
        self.profile: Profile | None = None  # known once the model is, even if the engine has no events
        self._profile: Profile | None = None  # the one that the open readers have
        self._sources: Sequence[Source] = ()
        self._readers: list[ZmqReader | PollReader] = []
        self.problem, self._tried = "", False
        self._task = asyncio.create_task(self._run())

    @property
    def feeds(self) -> list[Feed]:
        return [reader.feed for reader in self._readers]

    @property
    def settled(self) -> bool:
        """Whether it has had its first chance to find its workers and bring them up to date."""
        return self._tried and all(worker.state == "live" for feed in self.feeds for worker in feed.workers)

    def start(self) -> None:
        """Open what needs no discovery, without waiting for the first step."""
        if self.config.sources and self.config.model and not self.config.url:
            self._follow()

    def tick(self, now: float) -> None:
        for reader in self._readers:
            reader.feed.tick(now)
            if isinstance(reader, ZmqReader):
                reader.tick()

    def close(self, *, for_good: bool = False) -> None:
        self._task.cancel()
        self._close_readers(for_good=for_good)

    def _close_readers(self, *, for_good: bool = False) -> None:
        for reader in self._readers:
            if self._store:
                self._store.release(reader.feed, keep=not for_good)
            reader.close()
        for source in self._sources:
            self._owners.pop(source.events, None)
        self._readers, self._sources, self._profile = [], (), None

    async def _run(self) -> None:
        while True:
            try:
                await self._step()
                self.problem = ""
            except Exception as error:  # one engine's plugin must not stop the others
                problem = str(error) if isinstance(error, KvbusError) else f"its plugin failed: {error!r}"
                if problem != self.problem:
                    log.warning("%s: %s", self.config.name, problem)
                self.problem = problem
            self._tried = True
            await asyncio.sleep(_STEP)

    async def _step(self) -> None:
        config = self.config
        if not self._readers or any(worker.state != "live" for feed in self.feeds for worker in feed.workers):
            self._discover_at = 0.0  # it may come back with another model
        failure, connections = None, {feed: feed.connections for feed in self.feeds}
        discovered = False
        if config.url and time.monotonic() >= self._discover_at:
            try:
                self.deployment = await discover(config, self._http)
                self._discover_at = time.monotonic() + _REDISCOVER
                discovered = True
            except KvbusError as error:
                failure = error
        if self.deployment or (config.sources and config.model):
            self._follow()
        for feed in self.feeds if discovered and not config.model else ():
            feed.confirm_model(connections.get(feed, 0))
        if failure:
            raise failure

    def _follow(self) -> None:
        """Make the readers agree with the config and the last discovery."""
        config = self.config
        found = self.deployment or Deployment(config.options, ())
        sources = sources_of(config, found)
        if not sources:
            self._close_readers()
            self.profile = profile_of(config, found) if config.model or found.models else None
            raise KvbusError(found.no_sources)
        profile = self.profile = profile_of(config, found)
        if not self._profile or (profile.model, list(sources)) != (self._profile.model, list(self._sources)):
            self._open(profile, sources)
        elif profile != self._profile:
            for reader in self._readers:
                reader.feed.configure(profile)
        self._profile = profile

    def _open(self, profile: Profile, sources: Sequence[Source]) -> None:
        self._close_readers()
        for source in () if self.config.sources else sources:
            if (owner := self._owners.get(source.events)) is not None:
                raise KvbusError(f"{source.events} belongs to {owner}; set `events` to this engine's own")
        self._sources = sources
        try:
            for source in sources:
                self._owners[source.events] = profile.instance
                identity = identity_of(profile.instance, source, len(sources))
                name = identity.name
                if isinstance(source, ZmqSource):
                    self._readers.append(ZmqReader(source, self._publisher, profile, identity))
                else:
                    self._readers.append(PollReader(source, self._publisher, profile, identity, self._http))
                log.info("%s: reading %s for the model %s", name, without_login(source.events), profile.model)
                if isinstance(source, ZmqSource) and source.bind and not is_loopback(source.events):
                    log.warning("%s: anyone who can reach %s can send it events", name, source.events)
                if self._store:
                    self._store.adopt(self._readers[-1].feed)
        except KvbusError:
            self._close_readers()
            raise
