"""Reads an engine as a bridge would, into a pipeline of the doctor's own."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.engines import discovery
from kvbus.bridge.engines.endpoint_claims import EndpointClaims
from kvbus.bridge.engines.endpoints import ASSUMED, UNREAD_RANKS, EngineEndpoints
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.sources import transport_of
from kvbus.http.client.pool import HttpClient
from kvbus.plugin import Deployment, Source
from kvbus.tools.doctor import wiring
from kvbus.tools.doctor.findings import Finding, Level
from kvbus.tools.doctor.workers import about_worker
from kvbus.tools.pipeline import Pipeline
from kvbus.upstream.engine_http import EngineHttp

log = logging.getLogger("kvbus.doctor")


class _Discovered(NamedTuple):
    config: InstanceConfig
    http: EngineHttp
    found: Deployment[Any]
    endpoints: EngineEndpoints


class ExaminedSource:
    """One source of an engine, read into the doctor's pipeline for as long as the examination lasts."""

    def __init__(
        self,
        source: Source,
        found: Deployment[Any],
        http: EngineHttp,
        profile: Profile,
        identity: RankIdentity,
        pipeline: Pipeline,
    ) -> None:
        self.name, self._events, self._pipeline = identity.name, source.events, pipeline
        self.is_in_doubt = False  # whether its endpoint may be another engine's
        self._discovered = found.sources
        self._wiring = wiring.checks_for(identity.name, source, found)
        self.feed = Feed(pipeline.publisher, profile, identity)
        transport = transport_of(source)
        self._expected_cost = transport.cost_warning
        self._capture = transport.capture(
            http, lambda frames: transport.deliver(frames, self.feed, monotonic())
        )
        self._task = asyncio.create_task(self._capture.run())

    async def connect(self, wait: float) -> Finding | None:
        """Wait up to `wait` seconds for a connection, and then for any replay. Return the fault, if any."""
        capture, deadline = self._capture, monotonic() + wait
        while not (capture.caught_up.is_set() or self._task.done()):
            if not capture.connected.is_set() and monotonic() > deadline:
                break
            await asyncio.sleep(0.01)
        if capture.caught_up.is_set():
            self.feed.on_connection(True, monotonic())
            return None
        failure = await self.close()
        self.feed.close()
        return await self._wiring.why_unconnected(failure)

    @property
    def has_messages(self) -> bool:
        return any(
            worker.counters["batches"] or worker.counters["undecodable"] for worker in self.feed.workers
        )

    def findings(self, probed: set[str], matched: set[str]) -> Iterator[Finding]:
        """The findings about this source's workers. Call it last, as it empties their ledgers.

        `probed` are the workers that have served a probe, and `matched` those whose probe was predicted rightly.
        """
        if self._task.done():
            yield Finding.from_message("fault", self.name, "down", self._task.exception())
            return
        if finding := self._wiring.about_topic(self._capture):
            yield finding
            return
        if (cost := self._capture.cost_warning) and cost != self._expected_cost:
            yield Finding.from_message("warning", self.name, "slow_poll", cost)
        if self.is_in_doubt and self.name in matched:
            text = f"the probe shows that {self._events} is its endpoint, which a bridge only assumes"
            settings = wiring.as_settings(self._discovered)
            fix = f"set {settings}, so that it can be exact; if its replay port is another, give that"
            yield Finding("warning", self.name, "assumed_endpoint", text, fix)
        elif self.is_in_doubt:
            yield Finding.from_message("warning", self.name, "assumed_endpoint", ASSUMED)
        yield from self._wiring.about_replay(self._capture)
        for worker in self.feed.workers:
            status = self._pipeline.view.workers()[worker.identity.name]
            # Events from before the doctor connected are no fault of the engine's. Clearing the ledger
            # removes that reason for inexact answers, and leaves the others.
            worker.ledger.clear()
            status = replace(status, reasons=tuple(worker.ledger.caveats()))
            yield from about_worker(worker.identity.name, status, probed=worker.identity.name in probed)

    async def close(self) -> str | None:
        """Stop reading. If reading had already failed, return the error's message."""
        self._task.cancel()
        try:
            with suppress(asyncio.CancelledError):
                await self._task
        except KvbusError as error:
            return str(error)
        return None


async def open_engines(
    configs: Iterable[InstanceConfig],
    client: HttpClient,
    pipeline: Pipeline,
    *,
    poll: bool,
    wait: float,
) -> tuple[list[Finding], list[ExaminedSource]]:
    """Connect to the engines. Return the findings so far, and the sources that connected."""
    claims, findings = EndpointClaims(), []

    async def discover(config: InstanceConfig) -> _Discovered | None:
        http, endpoints = discovery.http_of(config, client), EngineEndpoints(config, claims)
        try:
            found = await discovery.discover(config, http)
        except KvbusError as error:
            findings.append(Finding.from_message("fault", config.name, "unreachable", error))
            return None
        endpoints.claim(discovery.sources_of(config, found))
        return _Discovered(config, http, found, endpoints)

    # Every engine must have made its claims before any endpoint is read.
    engines = filter(None, await asyncio.gather(*map(discover, configs)))
    opened = await asyncio.gather(*(_open_engine(each, pipeline, poll=poll, wait=wait) for each in engines))
    findings += [finding for some, _ in opened for finding in some]
    return findings, [source for _, some in opened for source in some]


async def _open_engine(
    engine: _Discovered, pipeline: Pipeline, *, poll: bool, wait: float
) -> tuple[list[Finding], list[ExaminedSource]]:
    config, http, found, endpoints = engine
    name, sources = config.name, discovery.sources_of(config, found)
    if conflict := endpoints.conflict(sources):
        return [Finding.from_message("fault", name, "shared_endpoint", conflict)], []
    if not sources:
        # A router can use an engine that has no events. But a tap that cannot be read was meant to work.
        level: Level = "fault" if found.tap_problem else "warning"
        return [Finding.from_message(level, name, "events_off", found.no_sources, "turn them on")], []
    try:
        profile = discovery.profile_of(config, found)
    except KvbusError as error:
        return [Finding.from_message("fault", name, "bad_config", error)], []

    findings, examined = list(_about_engine(config, found)), []
    if endpoints.leaves_ranks_unread(found.sources):
        fix = f"set `ranks = {len(found.sources)}`, or list each rank's endpoint in `events`"
        findings.append(Finding("fault", name, "unread_ranks", UNREAD_RANKS.partition("; ")[0], fix))
    for source in map(endpoints.usable, sources):
        identity = discovery.identity_of(name, source, len(sources))
        if cost := transport_of(source).cost_warning:
            findings.append(Finding.from_message("warning", identity.name, "slow_poll", cost))
        if warning := transport_of(source).read_warning:
            if not poll:
                fix = "examine the running bridge with --bus; or, if there is none, add --poll"
                findings.append(Finding("warning", identity.name, "not_read", warning, fix))
                continue
            log.warning("%s", warning)
        examined.append(ExaminedSource(source, found, http, profile, identity, pipeline))
        examined[-1].is_in_doubt = endpoints.is_in_doubt(source)
    faults = await asyncio.gather(*(each.connect(wait) for each in examined))
    findings += filter(None, faults)
    return findings, [each for each, fault in zip(examined, faults, strict=True) if not fault]


def _about_engine(config: InstanceConfig, found: Deployment[Any]) -> Iterator[Finding]:
    if not found.models:
        return
    served = ", ".join(found.models)
    yield Finding("ok", config.name, "engine", f"{config.engine.name} answers, and serves {served}")
    if found.tap_problem:
        yield Finding.from_message("warning", config.name, "tap_unused", found.tap_problem)
    elif found.taps and config.sources:
        text = "it has a kvbus tap, which is not read because `events` is set"
        yield Finding("warning", config.name, "tap_unused", text, "remove `events` and `replay`")
    if config.model and config.model not in found.models:
        text = f"its blocks are published as {config.model!r}, which is not a name that it serves"
        fix = f'unless those are one model, set `model = "{found.models[0]}"` or remove it'
        yield Finding("warning", config.name, "wrong_model", text, fix)
