"""Reads the engines' own /v1/models, for their model cards and for adapters that the bridge has not seen yet."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from kvbus.http.client.exchange import NoResponse
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.own_bridge import OwnBridge
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.client import EngineClient
from kvbus.upstream.plugin_calls import dialect_of

Card = dict[str, Any]

_SHORTEST_INTERVAL = 1.0  # seconds between rounds, whatever clients ask for
_RECHECK_INTERVAL = 10.0  # while an engine's list differs from its bridge's
_LONGEST_WAIT = 1.0  # for the engines' answers; a later one still counts, but nobody waits for it
_TIMEOUT = 5.0


class _Listing(msgspec.Struct):
    data: list[Card]


class ModelListings:
    """Asks all engines in one round, when somebody wants one. Its owner runs `run` beside it."""

    def __init__(self, fleet: Fleet, engines: EngineClient, bridge: OwnBridge | None) -> None:
        self._fleet, self._engines, self._bridge = fleet, engines, bridge
        self._cards: dict[str, dict[tuple[str, bool], Card]] = {}  # by URL, then by id and being an adapter
        self._wanted, self._next_round = asyncio.Event(), asyncio.Event()
        self._is_fresh = False
        self._client_headers: Mapping[str, str] = {}

    def refresh_soon(self, headers: Mapping[str, str]) -> None:
        """Ask for a round. An engine whose key the router lacks is sent that in the client's `headers`."""
        if key := headers.get("Authorization"):
            self._client_headers = {"Authorization": key}
        self._wanted.set()

    async def refresh(self, headers: Mapping[str, str]) -> None:
        """Wait for a round that starts after this call, and so sees every adapter that was loaded before it."""
        self.refresh_soon(headers)
        await self._next_round.wait()

    async def cards(self, headers: Mapping[str, str]) -> dict[str, Card]:
        """The card of each model and adapter in the fleet, models first."""
        fleet = self._fleet
        if not self._is_fresh or any(w.url and w.url not in self._cards for w in fleet.workers.values()):
            await self.refresh(headers)
        cards = {name: self._card(name, None, fleet.models[name]) for name in sorted(fleet.models)}
        for name, model in sorted(fleet.adapters.items()):
            having = [worker for worker in fleet.models[model] if name in worker.adapters]
            cards.setdefault(name, self._card(name, model, having))
        return cards

    async def run(self) -> None:
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._until_wanted()
                pause = tasks.create_task(asyncio.sleep(_SHORTEST_INTERVAL))
                this_round, self._next_round = self._next_round, asyncio.Event()
                headers, self._client_headers = self._client_headers, {}
                by_url = {worker.url: worker for worker in self._fleet.workers.values() if worker.url}
                self._cards = {url: self._cards.get(url, {}) for url in by_url}
                running = {url: task for url, task in running.items() if not task.done()}
                started = {
                    url: tasks.create_task(self._read(worker, headers))
                    for url, worker in by_url.items()
                    if worker.reachable and url not in running
                }
                running |= started
                if started:
                    await asyncio.wait(started.values(), timeout=_LONGEST_WAIT)
                self._is_fresh = True
                this_round.set()
                await pause
                self._is_fresh = False

    async def _until_wanted(self) -> None:
        while not self._wanted.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_INTERVAL):
                    await self._wanted.wait()
            if any(set(w.adapters) != set(w.description.adapters) for w in self._fleet.workers.values()):
                break
        self._wanted.clear()

    async def _read(self, worker: FleetWorker, client_headers: Mapping[str, str]) -> None:
        url = worker.url
        try:
            headers = self._engines.own_headers(url) or client_headers
            status, answer = await self._engines.get(url, "/v1/models", headers, _TIMEOUT)
            if status != 200:
                return
            cards = msgspec.json.decode(answer, type=_Listing).data
        except (NoResponse, ValueError, RecursionError):
            return
        self._cards[url] = {(str(card.get("id")), bool(card.get("parent"))): card for card in cards}
        if dialect_of(worker.engine, "completions").lists_adapters:
            adapters = tuple(name for name, is_adapter in self._cards[url] if is_adapter)
            if self._fleet.set_adapters(url, adapters) and self._bridge:
                self._bridge.rediscover(url)

    def _card(self, name: str, parent: str | None, workers: list[FleetWorker]) -> Card:
        """An engine's own card under the fleet's name for it, with the shortest context of any worker."""
        keys = ((w.url, (name, True) if parent else (w.served_name(name), False)) for w in workers)
        given = [own for url, key in keys if (own := self._cards.get(url, {}).get(key))]
        card: Card = {"id": name, "object": "model", "created": 0, "owned_by": "kvbus"}
        for each in reversed(given):
            card |= each
        if lengths := [length for each in given if type(length := each.get("max_model_len")) is int]:
            card["max_model_len"] = min(lengths)
        return card | {"id": name, "root": card.get("root") or name, "parent": parent}
