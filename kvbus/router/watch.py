"""Keeps the fleet up to date: from the index, and from the engines when the index cannot say."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import aiohttp

from kvbus.bridge.daemon import Bridge
from kvbus.bridge.instance import Instance
from kvbus.consumer.index import Index
from kvbus.router.fleet import UNHEARD, Fleet, Heard, Member
from kvbus.router.trust import tls_options
from kvbus.stream.messages import Description

_CHECK_EVERY, _CHECK_TIMEOUT = 0.5, 2.0
_LOAD_TIMEOUT = 30.0
_OWN_BRIDGE = ""


class Watch:
    def __init__(self, index: Index, session: aiohttp.ClientSession, bridge: Bridge | None) -> None:
        self.index, self.fleet = index, Fleet()
        self.on_sync: list[Callable[[Sequence[str]], None]] = []  # each gets the workers just forgotten
        self._session, self._bridge = session, bridge
        self._ready_once, self._started_at = False, time.monotonic()

    @property
    def loaded(self) -> bool:
        """Whether the index has been ready, or has had its time: one dead bridge must not stop the rest."""
        return self._ready_once or time.monotonic() - self._started_at > _LOAD_TIMEOUT

    def describe(self, name: str) -> Description | None:
        """As of now, where the fleet may be a moment behind."""
        replica = self.index._replicas.get(name)
        return replica.description if replica else None

    def serving(self, model: str) -> Sequence[Member]:
        if model not in self.fleet.models:
            self.sync()
        return self.fleet.serving(model)

    def tls(self, url: str) -> dict[str, Any]:
        return tls_options(self._bridge, url)

    def sync(self) -> None:
        self._ready_once |= self.index.ready
        heard = {
            replica.name: Heard(description, replica.state, replica.peer.name)
            for replica in list(self.index._replicas.values())
            if (description := replica.description)
        }
        own = {name for name, member in self.fleet.members.items() if member.bridge == _OWN_BRIDGE}
        for name, description in self._own_workers():
            own.add(name)
            if description and description.url and name not in heard:
                heard[name] = Heard(description, UNHEARD, _OWN_BRIDGE)
        for name in own & heard.keys():  # this bridge is known to run, even with no worker left to speak of
            heard[name] = heard[name]._replace(bridge=_OWN_BRIDGE)
        gone = self.fleet.sync(heard, time.monotonic(), running=[_OWN_BRIDGE])
        for listener in self.on_sync:
            listener(gone)

    def _own_workers(self) -> Iterator[tuple[str, Description | None]]:
        """They can be used by load even if the bus has never carried word of them."""
        if self._bridge:
            for name, worker in self._bridge.publisher.workers.items():
                yield name, worker.description
            for name, instance in self._bridge.instances.items():
                if not instance.feeds:
                    yield name, _eventless(instance)

    async def check_health(self) -> None:
        """Only engines in doubt are asked, and one that hangs holds up no other."""
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as checks:
            while True:
                running = {url: check for url, check in running.items() if not check.done()}
                for url in self.fleet.in_doubt(time.monotonic()) - running.keys():
                    running[url] = checks.create_task(self._check(url))
                await asyncio.sleep(_CHECK_EVERY)

    async def _check(self, url: str) -> None:
        # Every engine has this route, and unlike some /health routes it generates nothing. A 401 will do.
        try:
            async with (
                asyncio.timeout(_CHECK_TIMEOUT),
                self._session.get(f"{url}/v1/models", allow_redirects=False, **self.tls(url)) as response,
            ):
                reachable = response.status < 500
        except (aiohttp.ClientError, TimeoutError, ValueError):
            reachable = False
        self.fleet.checked(url, reachable, time.monotonic())


def _eventless(instance: Instance) -> Description | None:
    """An engine that gives no events never reaches the bus, but can still be used by load."""
    config, found = instance.config, instance.deployment
    if not found or not (config.model or found.models):
        return None
    return Description(
        engine=config.engine.name,
        model=config.model or found.models[0],
        fingerprint="",
        state=UNHEARD,
        accuracy="at_least",
        block_size=0,
        reasons=(instance.problem,),
        aliases=tuple(found.models),
        adapters=tuple(found.adapters),
        instance=config.name,
        instance_id=config.instance_id,
        url=config.advertised_url,
        role=config.role,
    )
