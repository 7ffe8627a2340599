"""CURVE encryption and authentication for the ZMQ bus.

CURVE alone admits anyone who knows the bridge's public key, so the bridge also checks each consumer's key
against the keys in the folder `curve_consumers`.
"""

import logging
from typing import Any

import zmq
from zmq.utils import z85

from kvbus.base.errors import KvbusError
from kvbus.net import access
from kvbus.net.access import Access
from kvbus.net.zmq_sockets import Context, Reader, open_socket

log = logging.getLogger("kvbus")

_MOST_REPORTED = 100


def consumer_options(keys: Access) -> dict[str, Any]:
    if not keys.curve_key:
        return {}
    public, secret = access.own_keys(keys)
    return {"curve_serverkey": access.bridge_key(keys), "curve_publickey": public, "curve_secretkey": secret}


class CurveAuthenticator:
    """Admits a consumer if its key is in the folder, which is read again for each connection.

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
        self._reported: set[str] = set()
        socket = open_socket(zmq.ROUTER, "", context=context)
        socket.bind("inproc://zeromq.zap.01")
        self._requests = Reader(socket, self._authenticate)

    def _authenticate(self, frames: list[bytes]) -> None:
        sender, _, version, request, _domain, address, _identity, _mechanism, key = frames
        try:
            admitted = z85.encode(key) in access.consumer_keys(self._keys)
            problem = (
                f"a consumer at {address.decode()} is refused: its key is not in `curve_consumers`; "
                "to admit it, copy its public key there"
            )
        except KvbusError as error:
            admitted, problem = False, str(error)
        if not admitted and problem not in self._reported and len(self._reported) < _MOST_REPORTED:
            self._reported.add(problem)
            log.warning("%s", problem)
        self._requests.send([sender, b"", version, request, b"200" if admitted else b"400", b"", b"", b""])

    def close(self) -> None:
        """Call this after closing the sockets that it guards, or it blocks."""
        self._requests.close()
        self._context.term()
