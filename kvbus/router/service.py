"""Puts the router together, and runs it on an asyncio loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.daemon import Bridge
from kvbus.consumer.index import open_index
from kvbus.net import addresses
from kvbus.net.access import Access, consumer_keys, own_keys
from kvbus.net.listening import listen
from kvbus.plugin import Scope
from kvbus.router.api.app import make_app
from kvbus.router.api.operations import Operations
from kvbus.router.api.queries import Queries
from kvbus.router.api.reservations import Reservations
from kvbus.router.dispatch import Dispatcher
from kvbus.router.metrics import Metrics
from kvbus.router.proxy import relay
from kvbus.router.proxy.local_tokenizer import LocalTokenizer
from kvbus.router.proxy.routes import Proxy
from kvbus.router.proxy.tokenizing import Tokenizing
from kvbus.router.watch import Watch
from kvbus.selection import Selector

log = logging.getLogger("kvbus")

_SYNC_EVERY = 0.1
_SCOPES_A_SECOND, _LONGEST_NAME = 256, 1024


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    buses: Sequence[str]
    access: Access
    bridge: BridgeConfig | None  # one to run in this process
    host: str
    port: int
    selector: Selector
    tokenizers: Mapping[str, LocalTokenizer]
    prefer_local: bool
    tokenize_timeout: float
    timeout: float
    grace: float
    secret: bytes
    token: bytes


class Scopes:
    """Tells a bridge the scopes that requests show, at a rate that no client can raise.

    Each is told again every second that it is in use, since an engine's new life begins knowing none.
    """

    def __init__(self, tell: Callable[[Scope, int | None], None], clock: Callable[[], float]) -> None:
        self._tell, self._clock = tell, clock
        self._told: set[tuple[Scope, int | None]] = set()
        self._second = 0

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        if self._second != (second := int(self._clock())):
            self._second, self._told = second, set()
        fits = all(len(text or "") <= _LONGEST_NAME for text in scope)
        if fits and len(self._told) < _SCOPES_A_SECOND and (scope, adapter_id) not in self._told:
            self._told.add((scope, adapter_id))
            self._tell(scope, adapter_id)


async def run(config: RouterConfig) -> None:
    """Serve until cancelled, and then finish the requests in hand. A KvbusError means it could not start."""
    if config.bridge:
        _check_admitted(config.bridge)
    async with AsyncExitStack() as stack:
        chores: list[asyncio.Task[None]] = []
        index, follower = open_index(config.buses, secret=config.secret, access=config.access)
        await stack.enter_async_context(index)
        session = await stack.enter_async_context(_open_session())
        relayed = await stack.enter_async_context(relay.open_session())
        stack.push_async_callback(_stop, chores)

        bridge = Bridge(config.bridge) if config.bridge else None
        watch = Watch(index, follower, session, bridge)
        upstream = relay.Relay(relayed, watch.tls, config.timeout)
        scopes = Scopes(bridge.learn if bridge else lambda *_: None, time.monotonic)
        dispatcher, metrics = Dispatcher(watch, config.selector), Metrics(watch, config.selector)
        tokenizing = Tokenizing(
            session, watch, metrics, config.tokenizers, config.prefer_local, config.tokenize_timeout
        )
        routes = [
            *Queries(watch).routes,
            *Reservations(watch, dispatcher, config.secret).routes,
            *Proxy(watch, dispatcher, tokenizing, upstream, metrics, config.secret, scopes.learn).routes,
            *Operations(watch, dispatcher, metrics).routes,
        ]
        logging.getLogger("aiohttp.server").addFilter(_not_the_clients_fault)
        runner = web.AppRunner(
            make_app(routes, metrics, config.token),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.grace / 2,  # aiohttp waits this long twice
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen(runner, config)

        chores += map(
            asyncio.create_task, [_sync(watch), watch.check_health(), *([bridge.run()] if bridge else [])]
        )
        # Cancelling this wait leaves the chores running, so they last while requests drain.
        ended, _ = await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()


def _not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers broken HTTP with a 400, but would also log a traceback that quotes the request."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


def _check_admitted(bridge: BridgeConfig) -> None:
    """The router follows its own bridge with that bridge's key, and would otherwise never have an index."""
    keys = bridge.access
    over_zmq = bridge.bus.startswith(("tcp://", "ipc://"))
    if over_zmq and keys.curve_key and own_keys(keys)[0] not in consumer_keys(keys):
        raise KvbusError(
            "the router follows its own bridge with `curve_key`, which `curve_consumers` does not admit; "
            f"copy the .key file that goes with {keys.curve_key} into {keys.curve_consumers}"
        )


def _open_session() -> aiohttp.ClientSession:
    """For tokenizing and health checks, which are safe to repeat. Engines keep a connection for 5 s."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=60, sock_connect=2),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def _listen(runner: web.AppRunner, config: RouterConfig) -> None:
    url = await listen(runner, config.host, config.port, "--host or --port")
    log.info("listening on %s", url)
    if not config.token and not addresses.is_loopback(url):
        log.warning("anyone who reaches this port can query caches and drain workers; set KVBUS_ROUTER_TOKEN")


async def _sync(watch: Watch) -> None:
    while True:
        watch.sync()
        await asyncio.sleep(_SYNC_EVERY)


async def _stop(chores: Sequence[asyncio.Task[None]]) -> None:
    for chore in chores:
        chore.cancel()
    await asyncio.gather(*chores, return_exceptions=True)
