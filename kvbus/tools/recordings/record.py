"""Saves one worker's native messages as a recording."""

import asyncio
import gzip
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.engines import discovery
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.fleet.engine_kinds import with_its_engine
from kvbus.bridge.sources import transport_of
from kvbus.net.addresses import without_login
from kvbus.tools.recordings.format import Header, RecordedMessage
from kvbus.upstream.engine_http import open_http_client

log = logging.getLogger("kvbus")

_CONNECT_TIMEOUT = 5.0  # seconds


def choose(instances: Sequence[InstanceConfig], name: str | None) -> InstanceConfig:
    """The engine that --worker names, or the only one."""
    named = {instance.name: instance for instance in instances}
    if name is None and len(named) != 1:
        raise KvbusError(f"a recording is of one worker; choose with --worker from: {', '.join(named)}")
    if name is not None and name not in named:
        raise KvbusError(f"no worker is named {name!r}; {settings.suggest(name, named)}")
    chosen = named[name] if name else instances[0]
    if chosen.pods:
        raise KvbusError(
            f"{chosen.name} stands for many engines, and a recording is of one; give that Pod's URL"
        )
    return chosen


async def record(
    config: InstanceConfig, path: Path, *, rank: int | None, poll: bool, seconds: float | None
) -> None:
    """Save what the engine can replay, and then its live events for `seconds`, or until cancelled.

    `poll` allows reading a source that a running bridge may need. The file is valid however this ends.
    """
    with open_http_client() as client:
        config = await with_its_engine(config, client)
        http = discovery.http_of(config, client)
        found = await discovery.discover(config, http)
        sources = {source.rank: source for source in discovery.sources_of(config, found)}
        if not sources:
            raise KvbusError(found.no_sources)
        if not (source := sources.get(min(sources) if rank is None else rank)):
            raise KvbusError(f"the engine has no rank {rank}; use one of: {', '.join(map(str, sources))}")
        transport = transport_of(source)
        if transport.read_warning:
            if not poll:
                raise KvbusError(f"{transport.read_warning}; stop the bridge, and add --poll")
            log.warning("%s", transport.read_warning)
        profile = discovery.profile_of(config, found)
        with _create_private(path) as file:
            writer = _RecordingWriter(file, profile)
            log.warning("%s will hold prompt tokens and salts in the clear; guard it like the prompts", path)
            capture = transport.capture(http, writer.write)
            running = asyncio.create_task(capture.run())
            try:
                events = without_login(source.events)
                if not await _wait_for(capture.connected, running, _CONNECT_TIMEOUT):
                    raise KvbusError(f"nothing answers at {events}; `kvbus doctor` can say why")
                log.info("recording rank %d from %s", source.rank, events)
                await _wait_for(capture.caught_up, running, None)
                if (await asyncio.wait([running], timeout=seconds))[0]:
                    running.result()
            finally:
                running.cancel()
                await asyncio.wait([running])
                if capture.connected.is_set():
                    log.info("saved %d messages in %s", writer.count, path)
                else:
                    path.unlink()


async def _wait_for(event: asyncio.Event, running: "asyncio.Task[None]", seconds: float | None) -> bool:
    """Wait for `event`, and say whether it was set in time. If `running` fails first, raise its error."""
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([running, waiting], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    if running.done():
        running.result()
    return event.is_set()


class _RecordingWriter:
    def __init__(self, file: IO[bytes] | gzip.GzipFile, profile: Profile) -> None:
        self.count = 0
        self._file, self._engine = file, profile.engine
        self._ranks: set[int | None] = set()
        self._decode_errors = Throttle()
        options = msgspec.to_builtins(profile.options)
        self._write_line(Header(self._engine.name, profile.model, origin="kvbus record", options=options))

    def write(self, frames: list[bytes]) -> None:
        try:
            ranks = {batch.rank for batch in self._engine.decode(frames[-1])}
        except Exception as error:  # a message that cannot be decoded is the best reason to make a recording
            if self._decode_errors.allows(place := type_and_place(error), time.monotonic()):
                log.warning(
                    "the %s plugin could not decode a message: %s; it is saved anyway",
                    self._engine.name,
                    place,
                )
        else:
            if not ranks and len(frames) == 1:  # an empty answer to a poll
                return
            if len(self._ranks) < 2 <= len(self._ranks | ranks):
                log.warning("several ranks share this source, and `kvbus verify` will take them for one")
            self._ranks |= ranks
        self._write_line(RecordedMessage(frames))
        self.count += 1

    def _write_line(self, record: Header | RecordedMessage) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()


@contextmanager
def _create_private(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if path.suffix.lower() == ".gz":
                with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as packed:
                    yield packed
            else:
                yield file
    except OSError as error:
        raise KvbusError(f"cannot write {path}: {error.strerror}; give another --output") from None
