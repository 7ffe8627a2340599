"""Keeps the fleet up to date: from the index, and from the engines when the index cannot say."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

from kvbus.bridge.daemon import Bridge
from kvbus.consumer.follower import Follower
from kvbus.consumer.index import Index
from kvbus.router.fleet import UNHEARD, Fleet, Heard, Member
from kvbus.router.trust import tls_options
from kvbus.stream.messages import Description

_CHECK_EVERY, _CHECK_TIMEOUT = 0.5, 2.0
_LOAD_TIMEOUT = 30.0
_OWN_BRIDGE = ""


class Watch:
    def __init__(
        self, index: Index, follower: Follower, session: aiohttp.ClientSession, bridge: Bridge | None
    ) -> None:
        self.index, self.fleet = index, Fleet()
        self.on_sync: list[Callable[[Sequence[str]], None]] = []  # each gets the workers just forgotten
        self._follower, self._session, self._bridge = follower, session, bridge
        self._ready_once, self._started_at = False, time.monotonic()

    @property
    def loaded(self) -> bool:
        """Whether the index has been ready, or has had its time: one dead bridge must not stop the rest."""
        return self._ready_once or time.monotonic() - self._started_at > _LOAD_TIMEOUT

    def describe(self, name: str) -> Description | None:
        """As of now, where the fleet may be a moment behind."""
        return self._follower.description(name)

    def serving(self, model: str) -> Sequence[Member]:
        if model not in self.fleet.models:
            self.sync()
        return self.fleet.serving(model)

    def tls(self, url: str) -> dict[str, Any]:
        return tls_options(self._bridge, url)

    def sync(self) -> None:
        self._ready_once |= self.index.ready
        heard = {name: Heard(*known) for name, known in self._follower.known_workers().items()}
        own = {name for name, member in self.fleet.members.items() if member.bridge == _OWN_BRIDGE}
        for name, description in self._bridge.descriptions().items() if self._bridge else ():
            own.add(name)
            if description and description.url and name not in heard:
                heard[name] = Heard(description, UNHEARD, _OWN_BRIDGE)
        for name in own & heard.keys():  # this bridge is known to run, even with no worker left to speak of
            heard[name] = heard[name]._replace(bridge=_OWN_BRIDGE)
        gone = self.fleet.sync(heard, time.monotonic(), running=[_OWN_BRIDGE])
        for listener in self.on_sync:
            listener(gone)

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
