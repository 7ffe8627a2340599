"""The bus with no server: a bridge publishes on its port, and answers requests on the next."""

from uuid import uuid4

import zmq

from kvbus.addresses import offset_port
from kvbus.bus.seam import Listener, Responder, model_tag
from kvbus.errors import KvbusError
from kvbus.zmq_io import Reader, Subscriber, attach, open_socket

_STREAM = b"stream/"
_HELLO = b"hello/"
_SUBSCRIBE = b"\x01"
_LARGEST_REQUEST = 64 << 10
_QUEUED = 10_000  # payloads for each consumer; past that they are dropped, and it takes a snapshot


class ZmqBridgeEnd:
    largest = 1 << 20

    def __init__(self, address: str, responder: Responder) -> None:
        self._responder = responder
        publisher = open_socket(
            zmq.XPUB, address, xpub_verbose=1, sndhwm=_QUEUED, maxmsgsize=_LARGEST_REQUEST
        )
        router = open_socket(zmq.ROUTER, address, sndhwm=64, maxmsgsize=_LARGEST_REQUEST)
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
        self._router = Reader(router, self._on_request)

    def publish(self, model: str, payload: bytes) -> None:
        self._publisher.send([b"%s%s/" % (_STREAM, model_tag(model).encode()), payload])

    def _on_subscription(self, frames: list[bytes]) -> None:
        # The greeting goes the way of the stream, so its arrival proves that the stream's will.
        if frames[0].startswith(_SUBSCRIBE + _HELLO):
            for payload in (*self._responder.greet(self.largest), b""):
                self._publisher.send([frames[0][1:], payload])

    def _on_request(self, frames: list[bytes]) -> None:
        for payload in self._responder.answer(frames[-1], self.largest):
            self._router.send([frames[0], payload])

    async def close(self) -> None:
        self._publisher.close()
        self._router.close()


class ZmqConsumerEnd:
    """It is its own peer, as one address is one bridge."""

    def __init__(self, address: str, listener: Listener) -> None:
        self.name = address
        self._listener = listener
        self._connected = self._greeted = False
        self._dealer: Reader | None = None
        self._subscriber = Subscriber(
            address,
            [_STREAM, b"%s%s/" % (_HELLO, uuid4().hex.encode())],
            on_message=self._on_message,
            on_connection=self._on_connection,
            rcvhwm=_QUEUED,
        )

    def waiting_for(self) -> str | None:
        if self._greeted:
            return None
        if self._connected:
            return f"{self.name} does not answer as a kvbus bridge; give the bridge's --bus address"
        return f"nothing answers at {self.name}; start `kvbus bridge` there, or check the address"

    def ask(self, request: bytes) -> None:
        if self._dealer is None:
            socket = open_socket(zmq.DEALER, self.name, sndhwm=64)
            attach(socket, offset_port(self.name, 1), bind=False)
            self._dealer = Reader(socket, self._on_message)
        self._dealer.send([request])

    def _on_message(self, frames: list[bytes]) -> None:
        if frames[-1]:
            self._listener.receive(self, frames[-1])
        else:
            self._greeted = True

    def _on_connection(self, connected: bool) -> None:
        self._connected = connected
        if not connected:
            self._greeted = False
            self._close_dealer()
            self._listener.gone(self)

    def _close_dealer(self) -> None:
        if self._dealer:
            self._dealer.close()
            self._dealer = None

    async def close(self) -> None:
        self._subscriber.close()
        self._close_dealer()
