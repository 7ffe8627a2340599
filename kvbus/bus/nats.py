"""The bus over core NATS. Every subject that a bridge sends to ends with that bridge's id."""

import asyncio
import logging
from uuid import uuid4

from nats.aio.msg import Msg

from kvbus.bus.interfaces import Listener, Responder, model_tag
from kvbus.bus.nats_link import NatsLink
from kvbus.net.access import Access

log = logging.getLogger("kvbus")

_HELLO = "kvbus.hello"
_NO_RESPONDERS = "503"
_MOST_PEERS = 10_000
# Nothing says how many bridges there are, so a consumer waits this long for a first greeting, and for a next.
_FIRST_GREETING, _NEXT_GREETING = 2.0, 0.25


class NatsBridgeEnd:
    def __init__(self, address: str, responder: Responder, access: Access) -> None:
        self._id = uuid4().hex[:16]
        self._responder = responder
        handlers = {_HELLO: self._on_hello, f"kvbus.ask.{self._id}": self._on_request}
        self._link = NatsLink(address, access, handlers, self._on_connection)

    @property
    def largest(self) -> int:
        return min(self._link.max_payload, 2 << 20) // 2  # the rest is room for a description

    @property
    def connected(self) -> bool:
        return self._link.connected

    def publish(self, model: str, payload: bytes) -> None:
        self._link.send(f"kvbus.stream.{model_tag(model)}.{self._id}", payload)

    def _on_connection(self, connected: bool) -> None:
        log.info("%s NATS at %s", "connected to" if connected else "lost", self._link.name)
        if connected:
            self._responder.beat(self.largest)

    def _on_hello(self, message: Msg) -> None:
        self._responder.when_open(lambda: self._reply(message, [*self._responder.greet(self.largest), b""]))

    def _on_request(self, message: Msg) -> None:
        self._reply(message, self._responder.answer(message.data, self.largest))

    def _reply(self, message: Msg, payloads: list[bytes]) -> None:
        for payload in payloads if message.reply else ():
            self._link.send(f"{message.reply}.{self._id}", payload)

    async def close(self) -> None:
        await self._link.close()


class _Bridge:
    def __init__(self, link: NatsLink, bridge: str, inbox: str) -> None:
        self.name = f"bridge {bridge} on {link.name}"
        self._link, self._subject, self._inbox = link, f"kvbus.ask.{bridge}", inbox

    def ask(self, request: bytes) -> None:
        self._link.send(self._subject, request, self._inbox)


class NatsConsumerEnd:
    def __init__(self, address: str, listener: Listener, access: Access) -> None:
        self._listener = listener
        self._inbox = f"_INBOX.{uuid4().hex}"
        self._bridges: dict[str, _Bridge] = {}
        self._time = asyncio.get_running_loop().time
        self._settled_at = 0.0
        tags = map(model_tag, listener.models) if listener.models else ["*"]
        handlers = {
            **{f"kvbus.stream.{tag}.*": self._on_message for tag in tags},
            f"{self._inbox}.*": self._on_message,
            self._inbox: self._on_status,
        }
        self._link = NatsLink(address, access, handlers, self._on_connection)

    def waiting_for(self) -> str | None:
        if not self._link.connected or self._link.denied:
            return self._link.problem
        return "waiting for the bridges on NATS to answer" if self._time() < self._settled_at else None

    def _on_connection(self, connected: bool) -> None:
        if connected:
            self._settled_at = self._time() + _FIRST_GREETING
            self._link.send(_HELLO, b"", self._inbox)
        while not connected and self._bridges:
            self._listener.gone(self._bridges.popitem()[1])

    def _on_status(self, message: Msg) -> None:
        if (message.headers or {}).get("Status") == _NO_RESPONDERS and not self._bridges:
            self._settled_at = 0.0

    def _on_message(self, message: Msg) -> None:
        if not self._link.connected:
            return
        if message.data:
            self._listener.receive(self._bridge(message.subject.rpartition(".")[2]), message.data)
        elif (now := self._time()) < self._settled_at:
            self._settled_at = now + _NEXT_GREETING

    def _bridge(self, name: str) -> _Bridge:
        if name not in self._bridges:
            if len(self._bridges) >= _MOST_PEERS:  # each restart of a bridge brings a new id
                self._listener.gone(self._bridges.pop(next(iter(self._bridges))))
            self._bridges[name] = _Bridge(self._link, name, self._inbox)
        return self._bridges[name]

    async def close(self) -> None:
        await self._link.close()
