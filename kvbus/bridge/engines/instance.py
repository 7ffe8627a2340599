"""Looks after one engine: discovers it, opens its sources, and follows changes in its settings."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.checkpoints.feed_store import FeedStore
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.engines.discovery import discover, http_of, identity_of, profile_of, sources_of
from kvbus.bridge.engines.endpoint_claims import EndpointClaims
from kvbus.bridge.engines.endpoint_proof import EndpointProof
from kvbus.bridge.engines.endpoints import ASSUMED, UNREAD_RANKS, EngineEndpoints
from kvbus.bridge.engines.load_reader import follow_load
from kvbus.bridge.engines.without_events import FirstStepAdvice, are_only_guesses
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.bridge.sources import transport_of
from kvbus.bridge.sources.interfaces import SourceReader
from kvbus.http.client.pool import HttpClient
from kvbus.net.addresses import without_login
from kvbus.plugin import Deployment, Prompt, Source

log = logging.getLogger("kvbus")

_STEP_INTERVAL = 1.0  # seconds
_DISCOVERY_INTERVAL = 10.0  # seconds; it is repeated because adapters come and go while an engine runs
_LONGEST_CONNECTING = 5.0  # seconds, after which a source that has never connected gets a warning


@dataclass(frozen=True)
class BridgeResources:
    """What all the instances of a bridge use."""

    publisher: Publisher
    http: HttpClient
    store: FeedStore
    load_interval: float
    first_step: FirstStepAdvice | None = (
        None  # if a router in this process can use engines that have no events
    )
    claims: EndpointClaims = field(default_factory=EndpointClaims)


class Instance:
    """One running engine, with a reader for each of its sources.

    Once a second it brings its readers into line with the config and with what the engine last said about
    itself. If that fails, the cause is logged once and kept in `problem`, and it tries again.
    """

    def __init__(self, config: InstanceConfig, resources: BridgeResources) -> None:
        self.config = config
        self._publisher = resources.publisher
        self._store = resources.store
        self.http = http_of(config, resources.http)
        self._first_step = resources.first_step
        self.deployment: Deployment[Any] | None = None
        self._discover_at = 0.0
        self.profile: Profile | None = None  # known once the model is, even if the engine has no events
        self._readers_profile: Profile | None = None
        self._sources: Sequence[Source] = ()
        self._readers: list[SourceReader] = []
        self._proofs: dict[Feed, EndpointProof] = {}  # for the sources that may be another engine's
        self._unconnected: dict[Feed, float] = {}  # when to warn of each source that has never connected
        self.problem, self._tried = "", False
        self._endpoints = EngineEndpoints(config, resources.claims, self._yield_to_rival)
        self._tasks = [asyncio.create_task(self._run())]
        if config.url and resources.load_interval:
            reading = follow_load(config, self.http, self._workers, resources.load_interval)
            self._tasks.append(asyncio.create_task(reading))

    @property
    def feeds(self) -> list[Feed]:
        return [reader.feed for reader in self._readers]

    @property
    def settled(self) -> bool:
        """Whether it has had its first chance to find its workers and bring them up to date."""
        return self._tried and all(worker.state == "live" for feed in self.feeds for worker in feed.workers)

    def start(self) -> None:
        """If the config leaves nothing to ask the engine, open the readers now. May raise KvbusError."""
        if self.config.sources and self.config.model and not self.config.url:
            self._update_readers()

    def rediscover(self) -> None:
        """Ask the engine about itself at the next step, which is within a second."""
        self._discover_at = 0.0

    def reload(self) -> None:
        try:
            self.http.client.reload(self.config.ca_file)
        except KvbusError as error:
            log.warning("%s: %s. What was read before stays in force", self.config.name, error)

    def set_drained(self, drained: bool) -> None:
        """Tell routers to send it no new requests, or to send them again. An operator's drain is separate."""
        self.config = replace(self.config, drained=drained)
        self.profile = self.profile and replace(self.profile, drained=drained)
        if self._readers_profile:
            self._readers_profile = replace(self._readers_profile, drained=drained)
            for feed in self.feeds:
                feed.configure(self._readers_profile)

    def tick(self, now: float) -> None:
        for reader in self._readers:
            reader.tick(now)
        for feed, proof in self._proofs.items():
            feed.set_doubt(ASSUMED, not proof.is_proven())

    def routed(self, worker: BridgeWorker | None, prompt: Prompt) -> None:
        """Take note of a prompt that was sent to a worker, which may be any engine's."""
        for feed, proof in self._proofs.items():
            if not proof.is_proven():
                proof.routed(worker if worker in feed.workers else None, prompt)

    def close(self, *, removed: bool = False, is_gone: bool = False) -> None:
        """`removed` says that the engine has left the fleet, so its checkpoints can go.

        With `is_gone`, routers stop using it at once. Otherwise they allow for a bridge that is only restarting.
        """
        for worker in self._workers() if is_gone else ():
            self._publisher.remove(worker, is_gone=True)
        for task in self._tasks:
            task.cancel()
        self._close_readers(removed=removed)
        self._endpoints.release()

    def _workers(self) -> list[BridgeWorker]:
        return [worker for feed in self.feeds for worker in feed.workers]

    def _close_readers(self, *, removed: bool = False) -> None:
        for reader in self._readers:
            self._store.release(reader.feed, keep=not removed)
            reader.close()
        self._proofs, self._unconnected = {}, {}
        self._readers, self._sources, self._readers_profile = [], (), None

    async def _run(self) -> None:
        while True:
            try:
                await self._step()
                self.problem = ""
            except Exception as error:  # one engine's plugin must not stop the others
                self._report(error)
            self._tried = True
            await asyncio.sleep(_STEP_INTERVAL)

    def _report(self, error: Exception) -> None:
        problem = _describe_failure(error)
        if problem == self.problem:
            return
        found = self.deployment
        if self._first_step and found and problem == found.no_sources and not found.tap_problem:
            self._first_step.give(self.config.name, self.config.engine.name, problem)
        else:
            log.warning("%s: %s", self.config.name, problem)
        self.problem = problem

    async def _step(self) -> None:
        config = self.config
        if not self._readers or any(worker.state != "live" for feed in self.feeds for worker in feed.workers):
            self._discover_at = 0.0  # ask at once, as the engine may come back with another model
        failure, connections = None, {feed: feed.connections for feed in self.feeds}
        discovered = False
        if config.url and time.monotonic() >= self._discover_at:
            try:
                connected = [s for s, feed in zip(self._sources, self.feeds, strict=True) if feed.connections]
                self._adopt(await self._discover(connected))
                self._discover_at = time.monotonic() + _DISCOVERY_INTERVAL
                discovered = True
            except KvbusError as error:
                failure = error
        if self.deployment or (config.sources and config.model):
            self._update_readers()
        for feed in self.feeds if discovered and not config.model else ():
            feed.confirm_model(connections.get(feed, 0))
        if failure:
            raise failure
        self._warn_of_unconnected(time.monotonic())

    async def _discover(self, connected: Sequence[Source]) -> Deployment[Any]:
        found = await discover(self.config, self.http, connected)
        has_events = connected or self.config.sources
        if self._first_step and not has_events and await are_only_guesses(found.sources):
            return replace(found, sources=())
        return found

    def _adopt(self, found: Deployment[Any]) -> None:
        is_news = not self.deployment or found.tap_problem != self.deployment.tap_problem
        if found.tap_problem and found.sources and is_news:
            log.warning(
                "%s: reading the engine's own events, because %s", self.config.name, found.tap_problem
            )
        self.deployment = found

    def _warn_of_unconnected(self, now: float) -> None:
        for source, feed in zip(self._sources, self.feeds, strict=True):
            if (
                self._unconnected.get(feed, now) < now
                and self._unconnected.pop(feed)
                and not feed.connections
            ):
                log.warning(
                    "%s: there is still no connection with %s, so this worker matches nothing; check that the "
                    "engine publishes its events there, or set `events`. `kvbus doctor` can find the cause",
                    feed.workers[0].identity.name,
                    without_login(source.events),
                )

    def _yield_to_rival(self) -> None:
        try:
            if self._readers:
                self._update_readers()
        except KvbusError as error:
            self._report(error)

    def _update_readers(self) -> None:
        """Make the readers agree with the config and what the engine last said about itself."""
        config = self.config
        found = self.deployment or Deployment(config.options, ())
        sources = sources_of(config, found)
        self._endpoints.claim(sources)
        if problem := self._endpoints.conflict(sources) if sources else found.no_sources:
            self._close_readers()
            self.profile = profile_of(config, found) if config.model or found.models else None
            raise KvbusError(problem)
        sources = [self._endpoints.usable(source) for source in sources]
        profile = self.profile = profile_of(config, found)
        before = self._readers_profile
        if not before or profile.model != before.model or list(sources) != list(self._sources):
            self._open_readers(profile, sources)
        elif profile != before:
            for reader in self._readers:
                reader.feed.configure(profile)
        self._readers_profile = profile
        for source, feed in zip(sources, self.feeds, strict=True):
            feed.set_doubt(UNREAD_RANKS, self._endpoints.leaves_ranks_unread(found.sources))
            if self._endpoints.is_in_doubt(source):
                feed.set_doubt(ASSUMED, not self._proofs.setdefault(feed, EndpointProof()).is_proven())
            elif self._proofs.pop(feed, None):
                feed.set_doubt(ASSUMED, False)

    def _open_readers(self, profile: Profile, sources: Sequence[Source]) -> None:
        self._close_readers()
        self._sources = sources
        try:
            for source in sources:
                identity = identity_of(profile.instance, source, len(sources))
                reader = transport_of(source).open_reader(self._publisher, profile, identity, self.http)
                self._readers.append(reader)
                self._unconnected[reader.feed] = time.monotonic() + _LONGEST_CONNECTING
                events = without_login(source.events)
                log.info("%s: reading %s for the model %s", identity.name, events, profile.model)
                self._store.adopt(reader.feed)
        except Exception:
            self._close_readers()
            raise


def _describe_failure(error: Exception) -> str:
    if isinstance(error, KvbusError):
        return str(error)
    return f"its plugin failed: {type_and_place(error)}; report this to the plugin's author"
