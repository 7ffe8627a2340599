"""The bus over ZMQ, with no server. A bridge publishes on one port, and answers requests on the next."""

import asyncio
import time
from contextlib import suppress
from typing import Any
from uuid import uuid4

import zmq

from kvbus.base.errors import KvbusError
from kvbus.bus.exposure import is_local
from kvbus.bus.interfaces import Listener, Peer, Requester, Responder, model_tag
from kvbus.bus.zmq_curve import CurveAuthenticator, KeyedReader, consumer_options
from kvbus.net import dns
from kvbus.net.access import Access
from kvbus.net.addresses import offset_port
from kvbus.net.zmq_sockets import Reader, Subscriber, attach, open_dealer, open_socket

_STREAM = b"stream/"
_HELLO = b"hello/"
_SUBSCRIBE = b"\x01"
_LARGEST_REQUEST = 64 << 10
_LARGEST_PAYLOAD = 16 << 20
_LONGEST_BACKLOG = 3.0  # seconds; a consumer that is further behind starts over from snapshots
_MOST_QUEUED = 2000  # payloads for each consumer; past that they are dropped, and it takes a snapshot
_MOST_RECEIVED = (
    256  # payloads in a consumer's socket; further ones wait in its spool, and then at the bridge
)


def _topic(model: str) -> bytes:
    return b"%s%s/" % (_STREAM, model_tag(model).encode())


class ZmqBridgeTransport:
    """Binds a bridge's two ports: XPUB for the stream and greetings, and ROUTER for requests."""

    largest = 1 << 20
    connected = True  # there is no server to lose

    def __init__(self, address: str, responder: Responder, access: Access) -> None:
        self._responder, self._has_roles = responder, bool(access.curve_operators)
        self._admits_strangers = not (access.curve_key or is_local(address))
        self._authenticator = CurveAuthenticator(access) if access.curve_key else None
        options: dict[str, Any] = {
            "maxmsgsize": _LARGEST_REQUEST,
            **(self._authenticator.options if self._authenticator else {}),
        }
        publisher = open_socket(zmq.XPUB, address, xpub_verbose=1, sndhwm=_MOST_QUEUED, **options)
        router = open_socket(zmq.ROUTER, address, sndhwm=64, **options)
        for socket, endpoint in ((publisher, address), (router, offset_port(address, 1))):
            try:
                attach(socket, endpoint, bind=True)
            except OSError as error:
                publisher.close()
                router.close()
                raise KvbusError(
                    f"cannot listen on {endpoint}: {error.strerror}. The bus needs an IP address of this "
                    "machine and two free ports in a row; choose others with --bus"
                ) from None
        self._publisher = Reader(publisher, self._on_subscription)
        self._router = (KeyedReader if self._authenticator else Reader)(router, self._on_request)

    def publish(self, model: str, payload: bytes) -> None:
        self._publisher.send([_topic(model), payload])

    async def watch(self) -> None:
        """Who may connect is known from the start."""

    def _on_subscription(self, frames: list[bytes]) -> None:
        # The greeting uses the stream's socket, so a consumer that receives it knows that it is subscribed.
        if frames[0].startswith(_SUBSCRIBE + _HELLO):
            self._responder.when_open(lambda: self._greet(frames[0][1:]))

    def _greet(self, topic: bytes) -> None:
        for payload in (*self._responder.greet(self.largest), b""):
            self._publisher.send([topic, payload])

    def _on_request(self, frames: list[bytes]) -> None:
        is_operator = bool(self._authenticator and self._authenticator.is_operator(frames.pop()))
        requester = Requester(
            lambda payload: self._router.send([frames[0], payload]),
            is_operator=is_operator,
            has_roles=self._has_roles,
            is_stranger=self._admits_strangers,
        )
        self._responder.answer(frames[-1], self.largest, requester)

    async def close(self) -> None:
        self._publisher.close()
        self._router.close()
        if self._authenticator:
            self._authenticator.close()


class ZmqConsumerTransport:
    """Follows the bridge at an IP address or, given a host name, a bridge at each of its addresses."""

    def __init__(self, address: str, listener: Listener, access: Access) -> None:
        self._address, self._listener = address, listener
        self._options = {"maxmsgsize": _LARGEST_PAYLOAD, **consumer_options(access)}
        self._peers: dict[str, _ZmqPeer] = {}
        self._tasks = [asyncio.create_task(self._watch_backlogs())]
        if dns.is_name(host := dns.host_of(address)):
            self._tasks.append(asyncio.create_task(self._follow_name(host)))
        else:
            self._follow([address])

    def waiting_for(self) -> str | None:
        bridges = self._peers.values()
        if not bridges:
            return f"the host of {self._address} has no address; check the name"
        # If a name has several addresses and one of them answers, do not wait long for the others.
        waits = [wait for bridge in bridges if (wait := bridge.waiting_for())]
        keep_waiting = len(waits) == len(bridges) or any(
            b.waiting_for() and b.age < _LONGEST_BACKLOG for b in bridges
        )
        return "; ".join(waits) if waits and keep_waiting else None

    def command(self, peer: Peer, request: bytes) -> None:
        peer.ask(request)  # the bridge knows an operator by its key

    async def _follow_name(self, host: str) -> None:
        while True:
            if (ips := await dns.resolve(host)) is not None:
                self._follow([dns.with_host(self._address, ip) for ip in ips])
            await asyncio.sleep(dns.INTERVAL)

    def _follow(self, addresses: list[str]) -> None:
        for address in self._peers.keys() - addresses:
            self._peers.pop(address).close()
        for address in [address for address in addresses if address not in self._peers]:
            self._peers[address] = _ZmqPeer(address, self._listener, self._options)

    async def _watch_backlogs(self) -> None:
        while True:
            await asyncio.sleep(_LONGEST_BACKLOG / 10)
            for bridge in self._peers.values():
                if bridge.subscriber.backlog > _LONGEST_BACKLOG:
                    bridge.subscriber.start_over()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._follow([])


class _ZmqPeer:
    """The connection to one bridge. The socket for requests is opened on first use."""

    relayed = False

    def __init__(self, address: str, listener: Listener, options: dict[str, Any]) -> None:
        self.name = address
        self._listener, self._options = listener, options
        self._connected = self._greeted = False
        self._opened_at = time.monotonic()
        self._dealer: Reader | None = None
        self.subscriber = Subscriber(
            address,
            [
                *(map(_topic, listener.models) if listener.models else [_STREAM]),
                b"%s%s/" % (_HELLO, uuid4().hex.encode()),
            ],
            on_message=self._on_message,
            on_connection=self._on_connection,
            rcvhwm=_MOST_RECEIVED,
            **options,
        )

    @property
    def age(self) -> float:
        return time.monotonic() - self._opened_at

    def waiting_for(self) -> str | None:
        if self._greeted:
            return None
        if self._connected:
            return f"{self.name} does not answer as a kvbus bridge; give the bridge's --bus address"
        if self.subscriber.shortage:
            return f"cannot open a socket for {self.name} ({self.subscriber.shortage}); raise `ulimit -n`"
        if not self.subscriber.refused:
            return f"nothing answers at {self.name}; start `kvbus bridge` there, or check the address"
        if "curve_secretkey" in self._options:
            return f"{self.name} refuses the CURVE keys; check `curve_bridge` and its `curve_consumers`"
        return f"{self.name} refuses the connection; it wants CURVE keys, or it is not a bridge's first port"

    def ask(self, request: bytes) -> None:
        if self._dealer is None:
            with suppress(
                OSError
            ):  # the request is then lost, and every request is repeated until it is answered
                self._dealer = Reader(
                    open_dealer(offset_port(self.name, 1), sndhwm=64, **self._options), self._on_message
                )
        if self._dealer:
            self._dealer.send([request])

    def _on_message(self, frames: list[bytes]) -> None:
        if frames[-1]:
            self._listener.receive(self, frames[-1])
        else:
            self._greeted = True  # an empty payload ends the greeting

    def _on_connection(self, connected: bool) -> None:
        self._connected = connected
        if not connected:
            if self._dealer:
                self._dealer.close()
            self._dealer, self._greeted = None, False
            self._listener.gone(self)

    def close(self) -> None:
        self.subscriber.close()
        self._on_connection(False)
