"""A connection to NATS that reconnects by itself, and whose `send` never waits."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError

from kvbus.base.throttle import FirstTimes
from kvbus.bus.exposure import is_local
from kvbus.net.access import Access, nats_login, tls_context
from kvbus.net.addresses import is_loopback, is_loopback_host, without_login

log = logging.getLogger("kvbus")

_RETRY = 0.25  # seconds; reconnects wait 1 to 3 times this, so that clients do not all return at once
_CHECK_INTERVAL = 0.5  # seconds between checks of whether a refused login or subject has been mended
_DENIED_SECONDS = 10.0  # for which a refusal to publish counts, as only the next message can show more
_MOST_QUEUED_BYTES = 64 << 20
# The remedy for an error whose text contains each word. The empty word matches any other error.
_REMEDIES = {
    "authorization": "it refuses the login, so check `nats_credentials`",
    "permissions": "give this user the subjects that docs/guides/access.md lists for its role",
    "certificate": "check `ca_file`, `cert_file` and `key_file`",
    "": "check the address, and that the server runs",
}


class NatsConnection:
    """Connects in the background, and subscribes each handler to its subject.

    `on_connection` is called whenever `connected` changes. `problem` describes the latest failure, and
    `denied` is set while the server refuses a subject.
    """

    def __init__(
        self,
        address: str,
        access: Access,
        handlers: Mapping[str, Callable[[Msg], None]],
        on_connection: Callable[[bool], None],
    ) -> None:
        self._servers = address.split(",")
        self.name = ",".join(map(without_login, self._servers))
        self.problem = f"NATS at {self.name} has not answered yet"
        self.connected = False
        self._subscriptions: dict[str, Subscription] = {}
        self._denied_subjects: set[str] = set()  # of the subscriptions
        self._denied_until = 0.0  # for publishing
        self._refusals = 0  # of subscriptions
        self._is_local = is_local(address)
        self._access, self._queued_bytes = access, 0
        self._reported = FirstTimes()
        self._handlers, self._on_connection = handlers, on_connection
        self._client = Client()
        self._outbox: asyncio.Queue[tuple[str, bytes, str, dict[str, str] | None]] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._stay_connected()), asyncio.create_task(self._send_queued())]

    @property
    def denied(self) -> bool:
        return bool(self._denied_subjects) or time.monotonic() < self._denied_until

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def admits_strangers(self) -> bool:
        """Whether the server lets other machines in with no login. One that is reached on loopback may, too."""
        # The client has no public way to the server's greeting.
        info = self._client._server_info  # noqa: SLF001
        if info.get("auth_required") or info.get("tls_verify"):
            return False
        cluster = [f"nats://{server}" for server in info.get("connect_urls") or ()]
        return not (
            self._is_local and is_loopback_host(info.get("host", "")) and all(map(is_loopback, cluster))
        )

    def send(
        self, subject: str, payload: bytes, reply: str = "", *, headers: dict[str, str] | None = None
    ) -> None:
        """Queue a message. If the connection is down or the queue is full, drop it: it would arrive stale."""
        if self.connected and self._queued_bytes < _MOST_QUEUED_BYTES:
            self._queued_bytes += len(payload)
            self._outbox.put_nowait((subject, payload, reply, headers))

    async def _send_queued(self) -> None:
        while True:
            subject, payload, reply, headers = await self._outbox.get()
            self._queued_bytes -= len(payload)
            try:
                await self._client.publish(subject, payload, reply, headers)
            except (NatsError, OSError) as error:
                await self._on_error(error)
            self._outbox.task_done()

    async def _stay_connected(self) -> None:
        # The client reconnects by itself, but closes for good on most errors from the server.
        while True:
            self._client = Client()
            try:
                await self._serve_while_login_holds(self._client)
            except Exception as error:
                await self._on_error(error)
            await self._close_client()
            await self._set_connected(False)
            await asyncio.sleep(_RETRY)

    async def _serve_while_login_holds(self, client: Client) -> None:
        """The client would try its first password and certificate for ever, so new ones need a new client."""
        login = self._read_login()
        serving = asyncio.create_task(self._serve_until_closed(client))
        try:
            while not serving.done() and (self.connected or self._read_login() == login):
                if self.connected and self._denied_subjects:
                    await self._subscribe_again(client)
                await asyncio.wait([serving], timeout=_CHECK_INTERVAL)
            if serving.done():
                serving.result()
        finally:
            await _cancel([serving])

    def _read_login(self) -> list[bytes]:
        keys = self._access
        contents = []
        for path in filter(None, (keys.nats_credentials, keys.ca_file, keys.cert_file, keys.key_file)):
            with suppress(OSError):
                contents.append(Path(path).read_bytes())
        return contents

    async def _subscribe_again(self, client: Client) -> None:
        """A server that has reloaded its permissions does not bring back a subscription that it had refused."""
        refusals = self._refusals
        with suppress(NatsError):
            for subject in list(self._denied_subjects):
                await self._subscriptions[subject].unsubscribe()
                await self._subscribe(client, subject)
            await _round_trip(client)
            if self._refusals == refusals:
                self._denied_subjects.clear()
                self._on_connection(self.connected)

    async def _subscribe(self, client: Client, subject: str) -> None:
        self._subscriptions[subject] = await client.subscribe(
            subject, cb=_as_coroutine(self._handlers[subject])
        )

    async def _serve_until_closed(self, client: Client) -> None:
        closed = asyncio.Event()

        async def on_closed() -> None:
            closed.set()

        async def on_disconnected() -> None:
            self._forget_refusals()  # the next server may have other permissions
            await self._set_connected(False)

        async def on_reconnected() -> None:
            await self._set_connected(True)

        self._forget_refusals()
        await client.connect(
            self._servers,
            name="kvbus",
            error_cb=self._on_error,
            closed_cb=on_closed,
            disconnected_cb=on_disconnected,
            reconnected_cb=on_reconnected,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RETRY * random.uniform(1, 3),  # type: ignore[arg-type]
            ping_interval=1,
            tls=tls_context(self._access.ca_file, self._access.cert_file, self._access.key_file),
            **nats_login(self._access),  # type: ignore[arg-type]
        )
        for subject in self._handlers:
            await self._subscribe(client, subject)
        await _round_trip(client)
        await self._set_connected(True)
        await closed.wait()

    async def _set_connected(self, connected: bool) -> None:
        if connected != self.connected:
            self.connected = connected
            if not self.denied:
                self.problem = "" if connected else f"the connection to NATS at {self.name} broke"
            self._on_connection(connected)

    async def _on_error(self, error: Exception) -> None:
        cause = str(error) or type(error).__name__
        word = next((word for word in _REMEDIES if word in cause.lower()), "")
        if word == "permissions":
            self._note_refusal(cause.lower())
        problem = f"NATS at {self.name}: {cause}; {_REMEDIES[word]}"
        if problem != self.problem and self._reported.allows(problem, time.monotonic()):
            log.log(logging.WARNING if word else logging.INFO, "%s", problem)
        self.problem = problem

    def _note_refusal(self, cause: str) -> None:
        if subjects := {each for each in self._handlers if f'subscription to "{each.lower()}"' in cause}:
            self._denied_subjects |= subjects
            self._refusals += 1
        else:
            self._denied_until = time.monotonic() + _DENIED_SECONDS

    def _forget_refusals(self) -> None:
        self._denied_subjects.clear()
        self._denied_until = 0.0

    async def _close_client(self) -> None:
        with suppress(Exception):  # a client that never connected fails in many ways
            await asyncio.wait_for(self._client.close(), 1)

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._outbox.join(), 1)
        await _cancel(self._tasks)
        self.connected = False
        await self._close_client()


async def _round_trip(client: Client) -> None:
    """Wait until the server has answered all that was sent. A flush's ping overtakes what the client has queued."""
    await client.flush()
    await client.flush()


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    # The client's connect loop swallows a cancellation that meets one of its own timeouts.
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)


def _as_coroutine(handler: Callable[[Msg], None]) -> Callable[[Msg], Awaitable[None]]:
    async def handle(message: Msg) -> None:
        handler(message)

    return handle
