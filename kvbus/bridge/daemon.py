"""Runs a bridge on an asyncio loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge import descriptor_budget
from kvbus.bridge.checkpoints.command_store import CommandStore, state_folder
from kvbus.bridge.checkpoints.feed_store import FeedStore
from kvbus.bridge.checkpoints.store import CheckpointStore
from kvbus.bridge.commands import Commands
from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.engines.instance import BridgeResources, Instance
from kvbus.bridge.engines.without_events import FirstStepAdvice
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.ledger_queue import Threads
from kvbus.bridge.events.pacing import Pacing
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.fleet import fleet_discovery
from kvbus.bridge.fleet.reconciler import Reconciler
from kvbus.bridge.late_start.known_prompts import KnownPrompts
from kvbus.bridge.metrics import BridgeMetrics
from kvbus.bridge.responder import BridgeResponder
from kvbus.bridge.sources import rounds
from kvbus.bus import exposure
from kvbus.bus.in_process import InProcessLink
from kvbus.net import addresses
from kvbus.plugin import Prompt, Scope
from kvbus.stream.messages import Description
from kvbus.stream.proofs import ProofChecker
from kvbus.upstream.engine_http import open_http_client

log = logging.getLogger("kvbus")

# All in seconds.
_TICK_INTERVAL = 0.1
_SHORTEST_STALL = 1.5  # a longer pause of the event loop may have cost events
_LONGEST_OPENING = 1.0  # how long consumers wait for a starting bridge to find its workers
_BUDGET_INTERVAL = 2.0

_LEDGER_THREADS = 4


class Bridge:
    """Joins the engines of a config to its bus. It owns the timers that drive the state machines."""

    def __init__(
        self, config: BridgeConfig, *, is_embedded: bool = False, link: InProcessLink | None = None
    ) -> None:
        """Raises a KvbusError if strangers could work out prompts from the stream.

        A consumer at the other end of `link` is served as well as those on the bus.
        """
        if not config.secret:
            exposure.require_keys(config.bus, config.access)
        canonical = canonical_hash(config.secret)
        self._proofs = ProofChecker(canonical.proof_key, time.monotonic) if config.secret else None
        self._stream_key = canonical.stream_key
        self._config = config
        self._link = link
        self._first_step = FirstStepAdvice() if is_embedded else None
        self.instances: dict[str, Instance] = {}
        self._ran_at = time.monotonic()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._pacing = Pacing()
        self._sent_bytes = 0
        self._warnings = Throttle()
        self._ledger_threads = ThreadPoolExecutor(_LEDGER_THREADS, "kvbus-ledger")
        self.publisher = Publisher(
            canonical,
            first_epoch=time.time_ns() // 1000,  # higher than any that an earlier process used
            heartbeat=config.heartbeat,
            clock=time.monotonic,
            send=self._send,
            on_change=self._flush_soon,
            flush_now=self._flush_if_changed,
            threads=Threads(self._ledger_threads.submit, self._call_soon),
            challenge=self._proofs.challenge if self._proofs else bytes,
        )
        self._prompts = KnownPrompts(self.publisher, config.prompts)

    async def run(self) -> None:
        """Serve until cancelled. A KvbusError means that it could not start, or that its bus is unsafe."""
        config = self._config
        self._loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            store = FeedStore(
                commands=CommandStore(state_folder(config.bus)),
                checkpoints=CheckpointStore(config.checkpoint) if config.checkpoint else None,
            )
            stack.callback(store.close)
            commands = Commands(
                self.publisher,
                self._feeds,
                store.save_now,
                anyone_may_reset=config.reset_by == "anyone",
                wall_clock=time.time,
            )
            self._responder = BridgeResponder(self.publisher, commands, self._proofs)
            self._bus = bus.serve(config.bus, self._responder, config.access, stream_key=self._stream_key)
            stack.push_async_callback(self._bus.close)
            if self._link:
                self._link.serve(self._responder)
                stack.callback(self._link.stop_serving)
            stack.callback(self._flush)
            http = stack.enter_context(open_http_client())
            resources = BridgeResources(self.publisher, http, store, config.load_interval, self._first_step)
            fleet = Reconciler(fleet_discovery(config), resources)
            stack.callback(fleet.close)
            self.instances = fleet.instances
            if config.metrics:
                from kvbus.bridge.routes import serve_routes  # aiohttp takes a third of the time to start

                metrics = BridgeMetrics(self.publisher.workers, self.instances)
                await stack.enter_async_context(serve_routes(*config.metrics, metrics, self._status))
            fleet.start()
            if problem := descriptor_budget.shortfall(self.instances.values()):
                raise KvbusError(problem)
            log.info("publishing on %s", addresses.without_login(config.bus))
            try:
                async with asyncio.TaskGroup() as tasks:
                    for coroutine in (
                        self._bus.watch(),
                        self._open_when_settled(fleet),
                        self._send_heartbeats(fleet),
                        self._tick(commands),
                        self._watch_descriptors(),
                        fleet.run(),
                        self._prompts.tokenize_hot_prompts(self.instances),
                        store.run(),
                    ):
                        tasks.create_task(coroutine)
            except ExceptionGroup as group:
                if isinstance(first := group.exceptions[0], KvbusError):
                    raise first from None
                raise

    def reload(self) -> None:
        """Read the engines' keys and CAs again. The bus's are read for each new connection."""
        for instance in self.instances.values():
            instance.reload()

    def catch_up(self) -> None:
        """Read and publish the small changes that are being gathered. Call it on the bridge's event loop."""
        try:
            rounds.read_now()
            self._flush_if_changed()
        except Exception as error:  # it must not fail the request that happened to ask
            if self._warnings.allows(cause := type_and_place(error), time.monotonic()):
                log.error("the bridge could not catch up with its engines' events: %s", cause)

    def learn(self, scope: Scope, adapter_id: int | None = None) -> None:
        """Tell every translator the adapter and salt of a request. Call it on the bridge's event loop."""
        for worker in self.publisher.workers.values():
            worker.learn(scope, adapter_id)
            self.publisher.changed(worker)

    def routed(self, name: str, prompt: Prompt | None, notices: Sequence[str]) -> None:
        """Take note of a request that is about to be sent to a worker. Call it on the bridge's event loop."""
        worker = self.publisher.workers.get(name)
        if notices and worker:
            worker.notice(notices)
            self.publisher.changed(worker)
        if prompt and worker:
            self._prompts.routed(worker, prompt)
        if prompt:
            for instance in self.instances.values():
                instance.routed(worker, prompt)

    def descriptions(self) -> dict[str, Description | None]:
        """Every worker by name, with its description once it has one. Call on the bridge's loop.

        An engine that gives no events never reaches the bus. It is listed here as one worker that holds
        nothing, so that a router in this process can still send it requests.
        """
        found = {name: worker.stream.description for name, worker in self.publisher.workers.items()}
        for name, instance in self.instances.items():
            if instance.feeds:
                continue
            found[name] = None
            if instance.deployment and instance.profile:
                found[name] = instance.profile.describe(
                    fingerprint="",
                    state="unheard",
                    accuracy="at_least",
                    block_size=0,
                    reasons=(instance.problem,),
                )
        return found

    def _feeds(self) -> list[Feed]:
        return [feed for instance in self.instances.values() for feed in instance.feeds]

    def _status(self) -> str:
        """The status for /ready. An engine that is down does not count, as the bridge reports it correctly."""
        if not self._responder.is_open:
            return "starting"
        return "ok" if self._bus.connected else "no_bus"

    async def _open_when_settled(self, fleet: Reconciler) -> None:
        """Hold greetings back for a moment, or a consumer would be ready before there is anything to match."""
        while not fleet.begun:
            await asyncio.sleep(0.005)
        deadline = time.monotonic() + _LONGEST_OPENING
        while time.monotonic() < deadline and not all(each.settled for each in self.instances.values()):
            await asyncio.sleep(0.005)
        self.publisher.set_pools(fleet.pools())
        self._responder.open()

    async def _send_heartbeats(self, fleet: Reconciler) -> None:
        while True:
            self._notice_stall()
            self.publisher.set_pools(fleet.pools())
            self.publisher.send_heartbeats(self._bus.largest)
            await asyncio.sleep(self._config.heartbeat)

    async def _tick(self, commands: Commands) -> None:
        while True:
            await asyncio.sleep(_TICK_INTERVAL)
            self._notice_stall()
            for instance in self.instances.values():
                instance.tick(self._ran_at)
            commands.tick()
            self._prompts.tick()

    async def _watch_descriptors(self) -> None:
        """Engines are also added and discovered after the start, when a shortage must not stop the others."""
        problem = None
        while True:
            await asyncio.sleep(_BUDGET_INTERVAL)
            if problem != (problem := descriptor_budget.shortfall(self.instances.values())) and problem:
                log.warning("%s", problem)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _notice_stall(self) -> None:
        before, self._ran_at = self._ran_at, time.monotonic()
        if self._ran_at - before > _SHORTEST_STALL:
            log.warning(
                "the bridge did not run for %.1f seconds, and may have missed events; check its CPU limit",
                self._ran_at - before,
            )
            for feed in self._feeds():
                feed.stalled(self._ran_at)

    def _flush_soon(self) -> None:
        if self._flush_timer is None:
            delay = self._pacing.delay(time.monotonic())
            self._flush_timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush_if_changed(self) -> None:
        if self._flush_timer:
            self._flush()

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        self._flush_timer = None
        self._sent_bytes = 0
        self.publisher.flush(self._bus.largest)
        self._pacing.handled(self._sent_bytes, time.monotonic())

    def _send(self, model: str, payload: bytes) -> None:
        self._sent_bytes += len(payload)
        self._bus.publish(model, payload)
        if self._link:
            self._link.publish(payload)
