"""A listening port: accepts clients, and lets their requests finish when it closes."""

import asyncio
import errno
import logging
import socket
import time
from contextlib import suppress

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.http.server.certificate import ServerCertificate
from kvbus.http.server.connection import Application, ClientConnection
from kvbus.net.descriptors import is_shortage

log = logging.getLogger("kvbus")

_BACKLOG = 4096
_ACCEPTS_IN_A_TURN = 512
_ACCEPT_PAUSE = 0.1  # seconds, while there is no descriptor to spare


class Listener:
    """Listens from the moment it is made, which may raise a KvbusError, until `close`.

    `patience` is the seconds for which a client may stop sending its request or reading its response.
    """

    def __init__(
        self,
        app: Application,
        host: str,
        port: int,
        *,
        tls: ServerCertificate | None,
        patience: float,
        flags: str,
    ) -> None:
        """`flags` names the options that choose the address, for errors."""
        self.url = f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"
        self._app, self._tls, self._patience = app, tls, patience
        self._loop, self._warnings = asyncio.get_running_loop(), Throttle()
        self._connections: set[ClientConnection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._sockets = bind(host, port, flags)
        self._accept_again()
        self._ticker = self._loop.create_task(self._tick())

    async def close(self, grace: float) -> None:
        """Stop listening, give the requests in flight `grace` seconds to finish, and cut off the rest."""
        for listening in self._sockets:
            self._accept(listening)  # those that have connected already would otherwise be reset
            self._loop.remove_reader(listening)
            listening.close()
        self._sockets, self._app.closing = [], True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._connections or self._opening:
                    await asyncio.sleep(0.05)  # first, so that a client that has just connected can speak
                    for connection in list(self._connections):
                        connection.close_when_idle()
        self._ticker.cancel()
        for connection in list(self._connections):
            connection.abort()

    def _accept_again(self) -> None:
        for listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        # uvloop's own server takes one connection in each turn of the loop, and a busy relay's turns are long.
        for _ in range(_ACCEPTS_IN_A_TURN):
            try:
                client, _ = listening.accept()
            except OSError as error:
                if is_shortage(error):
                    self._loop.remove_reader(listening)
                    self._loop.call_later(_ACCEPT_PAUSE, self._accept_again)
                    if self._warnings.allows("accept", time.monotonic()):
                        log.warning("cannot accept clients (%s); raise `ulimit -n`", error.strerror)
                return
            self._opening.add(task := self._loop.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            client.setblocking(False)
            await self._loop.connect_accepted_socket(
                lambda: ClientConnection(self._app, self._patience, self._on_change),
                client,
                ssl=self._tls.context if self._tls else None,
            )
        except OSError:  # the client left, or does not speak TLS
            client.close()

    def _on_change(self, connection: ClientConnection, is_open: bool) -> None:
        (self._connections.add if is_open else self._connections.discard)(connection)

    async def _tick(self) -> None:
        # Ticks are counted instead of the time, so that a pause of the router is not held against a client.
        seconds = min(1.0, self._patience / 4)
        while True:
            await asyncio.sleep(seconds)
            for connection in list(self._connections):
                connection.tick(seconds)


def bind(host: str, port: int, flags: str) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, address in dict.fromkeys((each[0], each[4]) for each in found):
            try:
                sockets.append(socket.create_server(address, family=family, backlog=_BACKLOG))
            except OSError as error:
                # A name may also have an IPv6 address on a machine that has no IPv6.
                if len(found) == 1 or error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
        if not sockets:
            raise OSError("it is not an address of this machine")
    except (OSError, UnicodeError) as error:
        for listening in sockets:
            listening.close()
        raise KvbusError(f"cannot listen on {host} port {port} ({error}); give another {flags}") from None
    for listening in sockets:
        listening.setblocking(False)
    return sockets
