"""One connection to a tap. kvbus/tap/protocol.py has the messages, and kvbus/tap/server.py is the other end."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import zmq

from kvbus.base.errors import KvbusError
from kvbus.net.zmq_sockets import Subscriber
from kvbus.plugin import TapSource
from kvbus.tap import protocol
from kvbus.tap.keys import keys_of

_HELLO_TIMEOUT = 2.0  # seconds
_SAME_SECRET = "give the engine and the bridge the same secret, in KVBUS_SECRET or KVBUS_SECRET_FILE"


class TapConnection:
    """Sends `request` each time that it connects, and acknowledges each message once it has been handled.

    `on_message` is given a message's three frames. The other arguments are as for a `Subscriber`.
    """

    def __init__(
        self,
        source: TapSource,
        request: bytes,
        *,
        on_message: Callable[[list[bytes]], None],
        on_connection: Callable[[bool], None] = lambda _: None,
        paused: Callable[[], bool] | None = None,
    ) -> None:
        self._request = [request, source.identity.encode()]
        self._on_message = on_message
        self._on_connection = on_connection
        self._is_connected = False
        self._handled = 0
        self._acknowledged = 0
        self._unacknowledged_bytes = 0
        try:
            self.socket = Subscriber(
                source.events,
                [],
                kind=zmq.DEALER,
                on_message=self._receive,
                on_connection=self._connect,
                paused=paused,
                **_encryption(source),
            )
        except OSError as error:
            raise KvbusError(f"cannot connect to {source.events}: {error.strerror}; check the URL") from None

    def acknowledge(self) -> None:
        """Call this regularly too, as the tap drops a reader that is silent."""
        if self._is_connected:
            self.socket.send([protocol.ACKNOWLEDGE, self._handled.to_bytes(8)])
            self._acknowledged = self._handled
            self._unacknowledged_bytes = 0

    def close(self) -> None:
        self.socket.close()

    def _connect(self, connected: bool) -> None:
        self._is_connected = connected
        self._handled = self._acknowledged = self._unacknowledged_bytes = 0
        if connected:
            self.socket.send(self._request)
        self._on_connection(connected)

    def _receive(self, frames: list[bytes]) -> None:
        if len(frames) != 3 or frames[0] == protocol.DROPPED or frames[1] != self._handled.to_bytes(8):
            self.socket.start_over()
            return
        self._on_message(frames)
        if frames[0] in (protocol.SNAPSHOT, protocol.EVENTS):
            self._handled += 1
            self._unacknowledged_bytes += len(frames[2])
            if (
                self._handled - self._acknowledged >= protocol.WINDOW_MESSAGES // 4
                or self._unacknowledged_bytes >= protocol.WINDOW_BYTES // 4
            ):
                self.acknowledge()


async def why_unreadable(source: TapSource) -> str | None:
    """Greet a tap. If it does not answer, return the reason as "cause; remedy"."""
    if source.encrypted and not source.secret:
        return (
            f"its kvbus tap admits only holders of the fleet's secret, and there is none here; {_SAME_SECRET}"
        )
    answered = asyncio.Event()
    ended = asyncio.Event()

    def on_message(_frames: list[bytes]) -> None:
        answered.set()
        ended.set()

    def on_connection(connected: bool) -> None:
        if not connected:
            ended.set()

    connection = TapConnection(source, protocol.HELLO, on_message=on_message, on_connection=on_connection)
    with closing(connection):
        with suppress(TimeoutError):
            async with asyncio.timeout(_HELLO_TIMEOUT):
                await ended.wait()
        if answered.is_set():
            return None
        if not source.encrypted:
            return (
                "its kvbus tap listens only on its own machine's loopback, as the engine has no secret; "
                f"run the bridge there, or {_SAME_SECRET}"
            )
        if connection.socket.refused:
            return f"its kvbus tap refuses this secret; {_SAME_SECRET}"
        return (
            f"its kvbus tap does not answer at {source.events}; let the bridge reach that port, "
            "which KVBUS_TAP_PORT in the engine's environment can choose"
        )


def _encryption(source: TapSource) -> dict[str, Any]:
    if not source.encrypted:
        return {}
    keys = keys_of(source.secret)
    return {
        "curve_serverkey": keys.tap.public,
        "curve_publickey": keys.reader.public,
        "curve_secretkey": keys.reader.secret,
    }
