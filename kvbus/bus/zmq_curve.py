"""CURVE encryption and authentication for the ZMQ bus.

CURVE alone admits anyone who knows the bridge's public key, so the bridge also checks each consumer's key
against the keys in the folders `curve_consumers` and `curve_operators`.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils import z85

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import FirstTimes
from kvbus.net import access
from kvbus.net.access import Access
from kvbus.net.zmq_sockets import Context, Reader, open_socket

log = logging.getLogger("kvbus")


def consumer_options(keys: Access) -> dict[str, Any]:
    if not keys.curve_key:
        return {}
    public, secret = access.own_keys(keys)
    return {"curve_serverkey": access.bridge_key(keys), "curve_publickey": public, "curve_secretkey": secret}


class KeyedReader(Reader):
    """Ends each message with one more frame: the public key with which its sender was admitted."""

    def _received(self) -> Iterator[list[bytes]]:
        with suppress(zmq.Again):
            while not self.socket.closed:
                frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
                try:
                    key = str(frames[-1].get("User-Id")).encode()
                except zmq.ZMQError:
                    key = b""
                yield [*(frame.bytes for frame in frames), key]


class CurveAuthenticator:
    """Admits a consumer if its key is in either folder. They are read again for each connection.

    A ZMQ context can have only one authenticator, so this makes its own. Open sockets with its `options`.
    """

    def __init__(self, keys: Access) -> None:
        context: Context = zmq.Context()
        self.options: dict[str, Any] = {
            "context": context,
            "curve_secretkey": access.own_keys(keys)[1],
            "curve_server": 1,
        }
        self._keys, self._context = keys, context
        self._operators: set[bytes] = set()
        self._reported = FirstTimes()
        socket = open_socket(zmq.ROUTER, "", context=context)
        socket.bind("inproc://zeromq.zap.01")
        self._requests = Reader(socket, self._authenticate)

    def is_operator(self, key: bytes) -> bool:
        """Whether this key was in `curve_operators` when anyone last connected."""
        return key in self._operators

    def _authenticate(self, frames: list[bytes]) -> None:
        sender, _, version, request, _domain, address, _identity, _mechanism, key = frames
        try:
            self._operators = access.operator_keys(self._keys)
            admitted = z85.encode(key) in self._operators | access.consumer_keys(self._keys)
            problem = (
                f"a consumer at {address.decode()} is refused: its key is not in `curve_consumers`; "
                "to admit it, copy its public key there"
            )
        except KvbusError as error:
            admitted, problem = False, str(error)
        if not admitted and self._reported.allows(problem, time.monotonic()):
            log.warning("%s", problem)
        status, user = (b"200", z85.encode(key)) if admitted else (b"400", b"")
        self._requests.send([sender, b"", version, request, status, b"", user, b""])

    def close(self) -> None:
        """Call this after closing the sockets that it guards, or it blocks."""
        self._requests.close()
        self._context.term()
