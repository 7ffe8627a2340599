"""Runs a bridge on an asyncio loop."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

from kvbus import addresses, bus
from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.http import EngineHttp, open_session
from kvbus.bridge.instance import Instance
from kvbus.bridge.publisher import Publisher
from kvbus.hashing import canonical_hash
from kvbus.plugin import Scope

log = logging.getLogger("kvbus")

_TICK = 0.1
_COALESCE = 0.001  # the shortest time between flushes


class Bridge:
    def __init__(self, config: BridgeConfig) -> None:
        self._config = config
        self._instances: list[Instance] = []
        self._flushing: asyncio.TimerHandle | None = None
        self._flushed_at = 0.0
        self.publisher = Publisher(
            canonical_hash(config.secret),
            first_epoch=time.time_ns() // 1000,  # higher than any that an earlier process used
            heartbeat=config.heartbeat,
            clock=time.monotonic,
            send=lambda model, payload: self._bus.publish(model, payload),
            on_change=self._flush_soon,
        )

    async def run(self) -> None:
        """Serve until cancelled. A KvbusError means that it could not start."""
        config = self._config
        async with AsyncExitStack() as stack:
            self._bus = bus.serve(config.bus, self.publisher)
            stack.push_async_callback(self._bus.close)
            stack.callback(self._flush)
            session = await stack.enter_async_context(open_session())
            owners: dict[str, str] = {}
            for entry in config.instances:
                instance = Instance(entry, self.publisher, EngineHttp(session, entry.url or ""), owners)
                stack.callback(instance.close)
                instance.start()
                self._instances.append(instance)
            self._announce()
            async with asyncio.TaskGroup() as tasks:
                for coroutine in (self._beat(), self._tick(), *(each.run() for each in self._instances)):
                    tasks.create_task(coroutine)

    def learn(self, scope: Scope, adapter_id: int | None = None) -> None:
        """Tell every translator of a scope that a request has shown. Call on the bridge's loop."""
        for worker in self.publisher.workers.values():
            worker.translator.learn(scope, adapter_id)
            self.publisher.changed(worker)

    def _announce(self) -> None:
        address = self._config.bus
        log.info("publishing on %s", addresses.without_login(address))
        if not self._config.secret and not all(map(addresses.is_loopback, address.split(","))):
            log.warning(
                "the stream leaves this machine with no hash secret, so a listener can test guesses at "
                "unsalted prompts, and at a block size of 1 can read them; set KVBUS_SECRET"
            )

    async def _beat(self) -> None:
        while True:
            self.publisher.beat(self._bus.largest)
            await asyncio.sleep(self._config.heartbeat)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            for instance in self._instances:
                instance.tick(now)

    def _flush_soon(self) -> None:
        if self._flushing is None:
            delay = self._flushed_at + _COALESCE - time.monotonic()
            self._flushing = asyncio.get_running_loop().call_later(max(delay, 0), self._flush)

    def _flush(self) -> None:
        if self._flushing:
            self._flushing.cancel()
        self._flushing, self._flushed_at = None, time.monotonic()
        self.publisher.flush(self._bus.largest)
