"""Finds which kind of engine is at a URL that was given without one."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import InstanceConfig, UncheckedOptions
from kvbus.bridge.engines.discovery import http_of
from kvbus.bridge.fleet.interfaces import Changes, FleetDiscovery, OnChange
from kvbus.http.client.pool import HttpClient
from kvbus.net.addresses import without_login
from kvbus.plugin import Engine
from kvbus.plugin.registry import installed
from kvbus.stream.messages import Pool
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
        self._unnamed = self._list_unnamed()

    def wanted(self) -> Sequence[InstanceConfig]:
        return [instance for entry in self._entries.wanted() if (instance := self._filled_in(entry))]

    def pools(self) -> Sequence[Pool]:
        return self._entries.pools()

    @property
    def complete(self) -> bool:
        return self._entries.complete and self._unnamed.keys() <= self._asked

    def problems(self) -> Mapping[str, str]:
        return {**self._entries.problems(), **self._problems}

    async def refresh(self) -> bool:
        before = self.wanted()
        await self._entries.refresh()
        self._unnamed = self._list_unnamed()
        with open_http_client() as client:
            await asyncio.gather(*(self._ask(entry, client) for entry in self._unnamed.values()))
        return self.wanted() != before

    async def watch(self, on_change: OnChange) -> None:
        running: dict[str, asyncio.Task[None]] = {}

        def follow(name: str, entry: InstanceConfig | None) -> None:
            unnamed = entry if entry and not entry.plugin else None
            if self._unnamed.pop(name, None) != unnamed and name in running:
                running.pop(name).cancel()
                self._forget(name)
            if unnamed:
                self._unnamed[name] = unnamed
                if name not in running:
                    running[name] = tasks.create_task(self._follow(unnamed, client, on_change))

        def follow_all() -> None:
            for name, entry in {**dict.fromkeys(self._unnamed), **self._list_unnamed()}.items():
                follow(name, entry)

        def on_new_entries(changes: Changes | None = None) -> None:
            if changes is None:
                follow_all()
                on_change()
                return
            for name, entry in changes.items():
                follow(name, entry)
            on_change({name: self._filled_in(entry) for name, entry in changes.items()})

        with open_http_client() as client:
            async with asyncio.TaskGroup() as tasks:
                follow_all()
                await self._entries.watch(on_new_entries)

    async def _follow(self, entry: InstanceConfig, client: HttpClient, on_change: OnChange) -> None:
        def report() -> None:
            on_change({entry.name: self._filled_in(self._unnamed.get(entry.name))})

        def stop_waiting() -> None:
            self._asked.add(entry.name)
            report()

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
                    report()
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

    def _list_unnamed(self) -> dict[str, InstanceConfig]:
        entries = self._entries.wanted()
        return {entry.name: entry for entry in entries if not entry.plugin}

    def _filled_in(self, entry: InstanceConfig | None) -> InstanceConfig | None:
        if not entry or entry.plugin:
            return entry
        if entry.name not in self._found:
            return None
        found = self._found[entry.name]
        return replace(entry, plugin=found.plugin, options=found.options)
