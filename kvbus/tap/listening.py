"""Opens a tap's socket. Its messages hold prompts, so it is either on loopback or encrypted."""

import os
import socket

import zmq
from zmq.utils import z85

from . import protocol
from .errors import TapError
from .keys import fleet_secret, keys_of

_LARGEST_REQUEST = 4096  # bytes, which leaves room for the handshake


class Listener:
    """A bound ROUTER socket, in a ZMQ context of its own, so that the engine's sockets are not affected.

    With the fleet's secret it listens on every interface, and admits only readers that have the same secret.

    Attributes:
        admissions: The socket on which libzmq asks whether to admit a reader. Call `admit` when it is readable.
    """

    def __init__(self, rank: int) -> None:
        secret = fleet_secret()
        port = _chosen_port(rank)
        self.is_encrypted = bool(secret)
        self._reader_key = z85.decode(keys_of(secret).reader.public) if secret else b""
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.admissions = self._context.socket(zmq.REP)
        self.admissions.bind("inproc://zeromq.zap.01")
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.router_mandatory = 1
        self.socket.maxmsgsize = _LARGEST_REQUEST
        self.socket.sndhwm = 4 * protocol.WINDOW_MESSAGES
        # The kernel then closes a connection that takes no more data, which frees what was queued for it.
        self.socket.tcp_maxrt = int(3000 * protocol.LONGEST_SILENCE)
        if secret:
            self.socket.curve_secretkey = keys_of(secret).tap.secret
            self.socket.curve_server = 1
            self.socket.ipv6 = int(socket.has_dualstack_ipv6())
        try:
            self.socket.bind(f"tcp://{'*' if secret else '127.0.0.1'}:{port}")
        except zmq.ZMQError as error:
            self.close()
            raise TapError(f"it cannot listen on port {port} ({zmq.strerror(error.errno or 0)})") from None
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def admit(self) -> None:
        version, request, *_, key = self.admissions.recv_multipart()
        status = b"200" if key == self._reader_key else b"400"
        self.admissions.send_multipart([version, request, status, b"", b"", b""])

    def close(self) -> None:
        self._context.destroy(linger=0)


def _chosen_port(rank: int) -> int:
    """The port that the operator wants for this rank, or 0 for any free one."""
    if not (first := os.environ.get("KVBUS_TAP_PORT", "").strip()):
        return 0
    if not first.isdecimal() or not 0 < int(first) < 2**16 - rank:
        raise TapError("KVBUS_TAP_PORT is not a port number")
    return int(first) + rank
