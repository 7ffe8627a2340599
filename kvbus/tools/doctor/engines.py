"""Reads an engine as a bridge would, into a pipeline of the doctor's own."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import aiohttp

from kvbus.base.errors import KvbusError
from kvbus.bridge import discovery
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.net.addresses import without_login
from kvbus.net.engine_http import EngineHttp
from kvbus.plugin import Deployment, PollSource, Source, ZmqSource
from kvbus.tools.doctor import wiring
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.workers import about_worker
from kvbus.tools.recordings.capture import Capture, drains
from kvbus.tools.recordings.verify import Pipeline

log = logging.getLogger("kvbus.doctor")


class Line:
    """One source, open for as long as the examination lasts."""

    def __init__(
        self,
        source: Source,
        found: Deployment[Any],
        http: EngineHttp,
        profile: Profile,
        identity: RankIdentity,
        to: Pipeline,
    ) -> None:
        self.name, self._source, self._found, self._pipeline = identity.name, source, found, to
        self._answers = bool(found.models)
        told = next((each for each in found.sources if each.rank == source.rank), None)
        self._told = told if isinstance(told, ZmqSource) else None
        self.feed = Feed(to.publisher, profile, identity)
        self._capture = Capture(source, http, self._on_message)
        self._task = asyncio.create_task(self._capture.run())

    async def connect(self, wait: float) -> Finding | None:
        """Gives the fault, if it cannot."""
        capture, source, deadline = self._capture, self._source, monotonic() + wait
        while not (capture.caught_up.is_set() or self._task.done()):
            if not capture.connected.is_set() and monotonic() > deadline:
                break
            await asyncio.sleep(0.01)
        if capture.caught_up.is_set():
            self.feed.connection(True, monotonic())
            return None
        failure = await self.close()
        self.feed.close()
        if not isinstance(source, ZmqSource) or (failure and not source.bind):
            words = failure or f"{without_login(source.events)} does not answer; check the engine"
            return Finding.from_words("fault", self.name, "unreachable", words)
        if not failure:
            return await wiring.why_unconnected(
                self.name, source, self._told, self._found, answers=self._answers
            )
        fix = "if a bridge listens there, examine it with --bus; if the engine does, remove `bind`"
        return wiring.about_direction(self.name, source, self._told) or Finding(
            "fault", self.name, "cannot_listen", failure.partition("; ")[0], fix
        )

    @property
    def heard(self) -> bool:
        return any(
            worker.counters["batches"] or worker.counters["undecodable"] for worker in self.feed.workers
        )

    def findings(self, probed: set[str]) -> Iterator[Finding]:
        """Call it last, as it empties the ledgers."""
        if self._task.done():
            yield Finding.from_words("fault", self.name, "down", self._task.exception())
            return
        if isinstance(self._source, ZmqSource):
            if finding := wiring.about_topic(self.name, self._source, self._told, self._capture):
                yield finding
                return
            yield from wiring.about_replay(self.name, self._source, self._told, self._capture)
        for worker in self.feed.workers:
            status = self._pipeline.view.workers()[worker.identity.name]
            # What the doctor missed by coming late is no fault of the engine's. A clear leaves the other reasons.
            worker.ledger.clear()
            status = replace(status, reasons=tuple(worker.ledger.caveats()))
            yield from about_worker(worker.identity.name, status, probed=worker.identity.name in probed)

    async def close(self) -> str | None:
        """Gives the reason, if it had already failed."""
        self._task.cancel()
        try:
            with suppress(asyncio.CancelledError):
                await self._task
        except KvbusError as error:
            return str(error)
        return None

    def _on_message(self, frames: list[bytes]) -> None:
        if isinstance(self._source, PollSource):
            self.feed.message(None, frames[0], monotonic())
        else:
            self.feed.frames(frames, monotonic())


async def open_engine(
    config: InstanceConfig, session: aiohttp.ClientSession, pipeline: Pipeline, *, poll: bool, wait: float
) -> tuple[list[Finding], list[Line]]:
    """What there is to say so far, and the sources that have connected."""
    name, http = config.name, discovery.http_of(config, session)
    try:
        found = await discovery.discover(config, http)
    except KvbusError as error:
        return [Finding.from_words("fault", name, "unreachable", error)], []
    sources = discovery.sources_of(config, found)
    if not sources:
        return [Finding.from_words("fault", name, "events_off", found.no_sources, "turn them on")], []
    try:
        profile = discovery.profile_of(config, found)
    except KvbusError as error:
        return [Finding.from_words("fault", name, "bad_config", error)], []

    findings, lines = list(_about_engine(config, found)), []
    for source in sources:
        identity = discovery.identity_of(name, source, len(sources))
        if isinstance(source, PollSource) and not poll:
            fix = "examine the running bridge with --bus; or, if there is none, add --poll"
            findings.append(Finding("warning", identity.name, "not_read", drains(source), fix))
            continue
        if isinstance(source, PollSource):
            log.warning("%s", drains(source))
        lines.append(Line(source, found, http, profile, identity, pipeline))
    faults = await asyncio.gather(*(line.connect(wait) for line in lines))
    findings += filter(None, faults)
    return findings, [line for line, fault in zip(lines, faults, strict=True) if not fault]


def _about_engine(config: InstanceConfig, found: Deployment[Any]) -> Iterator[Finding]:
    if not found.models:
        return
    served = ", ".join(found.models)
    yield Finding("ok", config.name, "engine", f"{config.engine.name} answers, and serves {served}")
    if config.model and config.model not in found.models:
        text = f"its blocks are published as {config.model!r}, which is not a name that it serves"
        fix = f'unless those are one model, set `model = "{found.models[0]}"` or remove it'
        yield Finding("warning", config.name, "wrong_model", text, fix)
