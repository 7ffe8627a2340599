"""Finds which kind of engine is at a URL that was given without one."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import InstanceConfig, UncheckedOptions
from kvbus.bridge.engines.discovery import http_of
from kvbus.bridge.fleet.interfaces import FleetDiscovery
from kvbus.http.client.pool import HttpClient
from kvbus.net.addresses import without_login
from kvbus.plugin import Engine
from kvbus.plugin.registry import installed
from kvbus.upstream.engine_http import open_http_client

log = logging.getLogger("kvbus")

_RETRY_INTERVAL = 1.0  # seconds, as are the next two
_RECHECK_INTERVAL = 10.0  # another kind of engine may take over the address
_FIRST_WAIT = 1.0  # for which a starting bridge waits for the answers


async def with_its_engine(config: InstanceConfig, client: HttpClient) -> InstanceConfig:
    """Fill in the engine, if the config leaves it out. A failure is a KvbusError."""
    if not isinstance(config.options, UncheckedOptions):
        return config
    engine = await _recognize(config, client)
    options = settings.convert(config.options.given, engine.options, f"the options for {engine.name}")
    return replace(config, plugin=engine, options=options)


async def _recognize(config: InstanceConfig, client: HttpClient) -> Engine[Any]:
    http, engines = http_of(config, client), installed().added
    for engine in engines.values():
        # A plugin may stumble over the pages of a server that is not its own.
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            if await engine.recognizes(http):
                return engine
    raise KvbusError(
        f"no installed plugin ({', '.join(sorted(engines)) or 'there is none'}) recognizes the server at "
        f"{without_login(http.url)}; install its engine's plugin, or name the engine, as in ENGINE=URL"
    )


class EngineKindDiscovery:
    """Holds back each entry that names no engine, until its server has shown which it is. The others pass through."""

    def __init__(self, entries: FleetDiscovery) -> None:
        self._entries = entries
        self._found: dict[str, InstanceConfig] = {}
        self._problems: dict[str, str] = {}
        self._asked: set[str] = set()  # the entries that have had their first chance to answer

    def wanted(self) -> Sequence[InstanceConfig]:
        return [instance for entry in self._entries.wanted() if (instance := self._filled_in(entry))]

    @property
    def complete(self) -> bool:
        return self._entries.complete and self._unnamed().keys() <= self._asked

    def problems(self) -> Mapping[str, str]:
        return {**self._entries.problems(), **self._problems}

    async def refresh(self) -> bool:
        before = self.wanted()
        await self._entries.refresh()
        with open_http_client() as client:
            await asyncio.gather(*(self._ask(entry, client) for entry in self._unnamed().values()))
        return self.wanted() != before

    async def watch(self, on_change: Callable[[], None]) -> None:
        running: dict[str, tuple[InstanceConfig, asyncio.Task[None]]] = {}

        def follow_entries() -> None:
            unnamed = self._unnamed()
            for name, (entry, task) in list(running.items()):
                if unnamed.get(name) != entry:
                    task.cancel()
                    del running[name]
                    self._forget(name)
            for name in unnamed.keys() - running.keys():
                running[name] = (
                    unnamed[name],
                    tasks.create_task(self._follow(unnamed[name], client, on_change)),
                )

        def on_new_entries() -> None:
            follow_entries()
            on_change()

        with open_http_client() as client:
            async with asyncio.TaskGroup() as tasks:
                follow_entries()
                await self._entries.watch(on_new_entries)

    async def _follow(self, entry: InstanceConfig, client: HttpClient, on_change: Callable[[], None]) -> None:
        def stop_waiting() -> None:
            self._asked.add(entry.name)
            on_change()

        # One server that hangs must not keep the others from starting.
        timer = asyncio.get_running_loop().call_later(_FIRST_WAIT, stop_waiting)
        try:
            while True:
                before = self._found.get(entry.name), entry.name in self._asked
                problem = self._problems.get(entry.name)
                await self._ask(entry, client)
                timer.cancel()
                if self._problems.get(entry.name, problem) != problem:
                    log.warning("%s: %s", entry.name, self._problems[entry.name])
                if before != (self._found.get(entry.name), True):
                    on_change()
                await asyncio.sleep(_RECHECK_INTERVAL if entry.name in self._found else _RETRY_INTERVAL)
        finally:
            timer.cancel()

    async def _ask(self, entry: InstanceConfig, client: HttpClient) -> None:
        try:
            self._found[entry.name] = await with_its_engine(entry, client)
            self._problems.pop(entry.name, None)
        except Exception as error:  # one engine's plugin must not stop the others
            # An engine that was found stays, as its instance deals with its going down.
            if entry.name not in self._found:
                failure = f"a plugin failed: {type_and_place(error)}; report this to its author"
                self._problems[entry.name] = str(error) if isinstance(error, KvbusError) else failure
        self._asked.add(entry.name)

    def _forget(self, name: str) -> None:
        self._found.pop(name, None)
        self._problems.pop(name, None)
        self._asked.discard(name)

    def _unnamed(self) -> dict[str, InstanceConfig]:
        entries = self._entries.wanted()
        return {entry.name: entry for entry in entries if not entry.plugin}

    def _filled_in(self, entry: InstanceConfig) -> InstanceConfig | None:
        if entry.plugin:
            return entry
        if entry.name not in self._found:
            return None
        found = self._found[entry.name]
        return replace(entry, plugin=found.plugin, options=found.options)
