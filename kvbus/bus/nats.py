"""The bus over core NATS. Every subject that a bridge sends to ends with that bridge's id."""

import asyncio
import logging
import re
from uuid import uuid4

from nats.aio.msg import Msg

from kvbus.base.throttle import Throttle
from kvbus.bus.exposure import open_server_error
from kvbus.bus.interfaces import Listener, Peer, Requester, Responder, model_tag
from kvbus.bus.nats_link import NatsConnection
from kvbus.bus.nats_signatures import HEADER, ReplayGuard, Signer, signed_count
from kvbus.net.access import Access, nats_user

log = logging.getLogger("kvbus")

_HELLO = "kvbus.hello"
_ASK = "kvbus.ask"
_OPERATE = "kvbus.operate"  # a subject of its own, so that the server can keep consumers from using it
_NO_RESPONDERS = "503"
_MOST_PEERS = 10_000
_UNSIGNED = (
    "NATS asks for no login, so messages that are not signed with this hash secret are ignored; "
    "give the bridges and this consumer the same secret, and upgrade any bridge that is older"
)
# A consumer cannot know how many bridges there are. It waits this many seconds for the first greeting,
# and then for each further one.
_FIRST_GREETING, _NEXT_GREETING = 2.0, 0.25
_HELLO_INTERVAL = 0.25  # seconds, at least, between hellos for the sake of an unknown bridge


class NatsBridgeTransport:
    """Publishes a bridge's stream to NATS, and answers consumers' requests."""

    def __init__(self, address: str, responder: Responder, access: Access, stream_key: bytes) -> None:
        self._id = uuid4().hex[:16]
        self._responder = responder
        self._signer = Signer(stream_key) if stream_key else None
        self._admits_strangers = True  # until a server has said otherwise
        self._unsafe = asyncio.Event()
        handlers = {
            _HELLO: self._on_hello,
            **{f"{kind}.{self._id}": self._on_request for kind in (_ASK, _OPERATE)},
        }
        self._connection = NatsConnection(address, access, handlers, self._on_connection)

    @property
    def largest(self) -> int:
        return min(self._connection.max_payload, 2 << 20) // 2  # the rest is room for a description

    @property
    def connected(self) -> bool:
        return self._connection.connected

    def publish(self, model: str, payload: bytes) -> None:
        self._send(f"kvbus.stream.{model_tag(model)}.{self._id}", payload)

    async def watch(self) -> None:
        await self._unsafe.wait()
        raise open_server_error(self._connection.name)

    def _send(self, subject: str, payload: bytes) -> None:
        if self._signer:
            self._connection.send(subject, payload, headers={HEADER: self._signer.sign(subject, payload)})
        elif not self._admits_strangers:
            self._connection.send(subject, payload)

    def _on_connection(self, connected: bool) -> None:
        log.info(
            "%s NATS at %s", "connected to" if connected else "lost the connection to", self._connection.name
        )
        self._admits_strangers = not connected or self._connection.admits_strangers
        if connected and self._admits_strangers and not self._signer:
            self._unsafe.set()
        elif connected:
            self._responder.send_heartbeats(self.largest)

    def _on_hello(self, message: Msg) -> None:
        self._responder.when_open(lambda: self._reply(message, [*self._responder.greet(self.largest), b""]))

    def _on_request(self, message: Msg) -> None:
        requester = Requester(
            lambda payload: self._reply(message, [payload]),
            is_operator=message.subject.startswith(_OPERATE),
            has_roles=True,
            is_stranger=self._admits_strangers,
        )
        self._responder.answer(message.data, self.largest, requester)

    def _reply(self, message: Msg, payloads: list[bytes]) -> None:
        # A requester must not be able to borrow the bridge's right to publish on the stream.
        for payload in payloads if message.reply and not message.reply.startswith("kvbus.") else ():
            self._send(f"{message.reply}.{self._id}", payload)

    async def close(self) -> None:
        await self._connection.close()


def _new_inbox(user: str) -> str:
    """It is under the user's name, so that the server can keep each user from reading the others' replies."""
    token = re.sub(rb"[^\w-]", lambda found: b"%%%02X" % ord(found[0]), user.encode()).decode()
    return ".".join(filter(None, ("_INBOX", token, uuid4().hex)))


class _NatsPeer:
    relayed = True

    def __init__(self, connection: NatsConnection, bridge: str, inbox: str) -> None:
        self.name = f"bridge {bridge} on {connection.name}"
        self._connection, self._bridge, self._inbox = connection, bridge, inbox

    def ask(self, request: bytes, kind: str = _ASK) -> None:
        self._connection.send(f"{kind}.{self._bridge}", request, self._inbox)


class NatsConsumerTransport:
    """Follows every bridge that publishes to one NATS cluster."""

    def __init__(self, address: str, listener: Listener, access: Access, stream_key: bytes) -> None:
        self._listener = listener
        self._stream_key = stream_key
        self._checks_signatures = False
        self._has_ignored = False
        self._replays = ReplayGuard()
        self._next_hello_at = 0.0
        self._warnings = Throttle()
        self._inbox = _new_inbox(nats_user(address, access))
        self._peers: dict[str, _NatsPeer] = {}
        self._time = asyncio.get_running_loop().time
        self._greetings_end_at = 0.0
        tags = map(model_tag, listener.models) if listener.models else ["*"]
        handlers = {
            **{f"kvbus.stream.{tag}.*": self._on_message for tag in tags},
            f"{self._inbox}.*": self._on_message,
            self._inbox: self._on_status,
        }
        self._connection = NatsConnection(address, access, handlers, self._on_connection)

    def waiting_for(self) -> str | None:
        if not self._connection.connected or self._connection.denied:
            return self._connection.problem
        if self._has_ignored and not self._peers:
            return _UNSIGNED
        return "waiting for the bridges on NATS to answer" if self._time() < self._greetings_end_at else None

    def command(self, peer: Peer, request: bytes) -> None:
        if isinstance(peer, _NatsPeer):
            peer.ask(request, _OPERATE)

    def _on_connection(self, connected: bool) -> None:
        if connected:
            self._checks_signatures = bool(self._stream_key) and self._connection.admits_strangers
            self._has_ignored = False
            self._greetings_end_at = self._time() + _FIRST_GREETING
            self._connection.send(_HELLO, b"", self._inbox)
        while not connected and self._peers:
            self._listener.gone(self._peers.popitem()[1])

    def _on_status(self, message: Msg) -> None:
        if (message.headers or {}).get("Status") == _NO_RESPONDERS and not self._peers:
            self._greetings_end_at = 0.0

    def _on_message(self, message: Msg) -> None:
        if not self._connection.connected or (self._checks_signatures and not self._is_genuine(message)):
            return
        if message.data:
            self._listener.receive(self._peer(message.subject.rpartition(".")[2]), message.data)
        elif (now := self._time()) < self._greetings_end_at:  # an empty payload ends a greeting
            self._greetings_end_at = now + _NEXT_GREETING

    def _is_genuine(self, message: Msg) -> bool:
        subject = message.subject
        count = signed_count(self._stream_key, subject, message.data, (message.headers or {}).get(HEADER, ""))
        if not count:
            self._has_ignored = True
            if self._warnings.allows(_UNSIGNED, self._time()):
                log.warning("%s", _UNSIGNED)
            return False
        bridge = subject.rpartition(".")[2]
        if self._replays.knows(bridge) or subject.startswith(self._inbox):
            return self._replays.is_new(bridge, subject, count)
        # It is a new bridge's, or a recording of a dead one's. Only the first will answer.
        if (now := self._time()) >= self._next_hello_at:
            self._next_hello_at = now + _HELLO_INTERVAL
            self._connection.send(_HELLO, b"", self._inbox)
        return False

    def _peer(self, name: str) -> _NatsPeer:
        if name not in self._peers:
            if len(self._peers) >= _MOST_PEERS:  # each restart of a bridge brings a new id
                self._listener.gone(self._peers.pop(next(iter(self._peers))))
            self._peers[name] = _NatsPeer(self._connection, name, self._inbox)
        return self._peers[name]

    async def close(self) -> None:
        await self._connection.close()
