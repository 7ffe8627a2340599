"""A bridge that runs in the router's own process. No other module of the router imports `kvbus.bridge`."""

import errno
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from msgspec.structs import replace
from prometheus_client import Metric
from prometheus_client.registry import Collector

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.daemon import Bridge
from kvbus.bridge.engines.instance import Instance
from kvbus.bridge.metrics import BridgeMetrics
from kvbus.bus.in_process import InProcessLink
from kvbus.http.client.pool import Tls
from kvbus.net.access import consumer_keys, own_keys
from kvbus.net.addresses import reachable
from kvbus.plugin import Scope
from kvbus.upstream.client import ApiKey

_SCOPES_PER_SECOND = 256
_LONGEST_NAME = 1024  # characters in an adapter's name or a salt


class EmbeddedBridge(Collector):
    """A bridge on the router's event loop. It serves its bus like any other.

    Attributes:
        link: Carries its stream straight to the router's index. It is None if the router may hear other bridges too,
            on NATS or on more buses. The router then follows them all in one thread, with `address`, `access`
            and `secret`.
    """

    def __init__(
        self,
        config: BridgeConfig,
        clock: Callable[[], float],
        command: str = "router",
        *,
        has_more_buses: bool = False,
    ) -> None:
        is_alone = config.bus.startswith("tcp://") and not has_more_buses
        if not is_alone:
            _check_admitted(config)
        self._command = command  # of the CLI, for a remedy to name
        self.address = reachable(config.bus, "http://127.0.0.1")
        self.access = replace(config.access, curve_bridge=config.access.curve_key)
        self.secret = config.secret
        self.link = InProcessLink(self.address) if is_alone else None
        self._bridge = Bridge(config, is_embedded=True, link=self.link)
        self.descriptions = self._bridge.descriptions
        self.routed = self._bridge.routed
        self.learn = ScopeLimiter(self._bridge.learn, clock).learn

    async def run(self) -> None:
        try:
            await self._bridge.run()
        except KvbusError as error:
            if os.strerror(errno.EADDRINUSE) not in str(error) or not self.address.startswith("tcp://"):
                raise
            raise KvbusError(
                f"{error}. If a bridge already runs there, leave the engines out of this command: "
                f"kvbus {self._command} --bus {self.address}"
            ) from None

    def catch_up(self) -> None:
        if self.link:  # through a bus, the changes would come too late for the request
            self._bridge.catch_up()

    def reload(self) -> None:
        _tls_context.cache_clear()
        self._bridge.reload()

    def rediscover(self, url: str) -> None:
        if instance := self._instance_at(url):
            instance.rediscover()

    def tls(self, url: str) -> Tls:
        # An engine's `ca_file` and DNS name are in the bridge's config, and are not published on the bus.
        if instance := self._instance_at(url):
            with suppress(OSError):  # if the file is gone, only the system's CAs are trusted
                return Tls(_tls_context(instance.config.ca_file), instance.config.dns_name)
        return Tls()

    def api_key(self, url: str) -> ApiKey | None:
        instance = self._instance_at(url)
        key = instance.http.client.key_of(url) if instance else None
        return key if key and key.value else None

    def collect(self) -> Iterator[Metric]:
        """The bridge's metrics, for the router's own /metrics."""
        return BridgeMetrics(self._bridge.publisher.workers, self._bridge.instances).collect()

    def _instance_at(self, url: str) -> Instance | None:
        return next(
            (each for each in self._bridge.instances.values() if each.config.advertised_url == url), None
        )


class ScopeLimiter:
    """Passes on the adapters and salts of requests, at a rate that no client can raise.

    Each is passed on again in every second in which it is used, because a restarted engine's translator
    knows none of them.
    """

    def __init__(self, tell: Callable[[Scope, int | None], None], clock: Callable[[], float]) -> None:
        self._tell, self._clock = tell, clock
        self._told: set[tuple[Scope, int | None]] = set()
        self._second = 0

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        if self._second != (second := int(self._clock())):
            self._second, self._told = second, set()
        fits = all(len(text or "") <= _LONGEST_NAME for text in scope)
        if fits and len(self._told) < _SCOPES_PER_SECOND and (scope, adapter_id) not in self._told:
            self._told.add((scope, adapter_id))
            self._tell(scope, adapter_id)


def _check_admitted(config: BridgeConfig) -> None:
    """The router connects with its bridge's own CURVE key. If that is not admitted, it never gets an index."""
    keys = config.access
    if config.bus.startswith("tcp://") and keys.curve_key and own_keys(keys)[0] not in consumer_keys(keys):
        raise KvbusError(
            "the router follows its own bridge with `curve_key`, which `curve_consumers` does not admit; "
            f"copy the .key file that goes with {keys.curve_key} into {keys.curve_consumers}"
        )


@cache
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    # The system's CAs stay trusted too, as an `advertise_url` may have a public certificate.
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    return context
