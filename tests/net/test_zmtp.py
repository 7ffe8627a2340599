"""The subscriber's side of ZMQ's wire protocol, on bytes that libzmq has sent."""

import socket
from contextlib import suppress
from random import Random

import pytest
import zmq

from harness.waiting import PATIENCE
from kvbus.net.zmtp import LARGEST_MESSAGE, ProtocolError, Subscription

MESSAGES = [[b"t", size.to_bytes(8), Random(size).randbytes(size)] for size in (0, 1, 255, 256, 70_000, 3)]
MESSAGES += [[b"t"], [b"t", b"", b"", b""]]


def connected_to(peer, subscription):
    """A plain socket that has shaken hands with this ZMQ socket, and the bytes that it has received."""
    link = socket.create_connection(("127.0.0.1", peer.bind_to_random_port("tcp://127.0.0.1")), PATIENCE)
    received = b""
    try:
        while not subscription.is_ready:
            link.sendall(subscription.to_send)
            subscription.to_send = b""
            if not (data := link.recv(4096)):
                raise ConnectionResetError
            received += data
            subscription.receive(data)
    except (ProtocolError, ConnectionError):
        link.close()
        raise
    link.sendall(subscription.to_send)
    subscription.to_send = b""
    return link, received


@pytest.fixture(scope="module")
def wire():
    """The bytes of libzmq's handshake, and those of `MESSAGES`."""
    subscription = Subscription(b"t")
    with zmq.Context.instance().socket(zmq.XPUB) as publisher:
        publisher.rcvtimeo = int(1000 * PATIENCE)
        link, handshake = connected_to(publisher, subscription)
        with link:
            assert publisher.recv() == b"\x01t"
            for frames in ([b"another topic"], *MESSAGES):
                publisher.send_multipart(frames)
            stream, messages = b"", []
            while len(messages) < len(MESSAGES):
                stream += (data := link.recv(1 << 16))
                messages += subscription.receive(data)
    return handshake, stream


@pytest.mark.parametrize("longest", [1, 7, 300, 1 << 20])
def test_messages_are_the_same_however_the_bytes_are_split(wire, longest):
    data, rng, subscription = b"".join(wire), Random(longest), Subscription(b"t")
    messages, at = [], 0
    while at < len(data):
        messages += subscription.receive(data[at : (at := at + rng.randint(1, longest))])
    assert messages == MESSAGES


@pytest.mark.parametrize(
    "start", [b"\x02" + (LARGEST_MESSAGE + 1).to_bytes(8), b"\x06" + b"\xff" * 8, b"\x01\x00" * 2000]
)
def test_a_message_that_is_too_large_is_refused_before_it_has_arrived(wire, start):
    with pytest.raises(ProtocolError, match="too large"):
        Subscription(b"t").receive(wire[0] + start)


def test_damaged_bytes_raise_nothing_but_a_protocol_error(wire):
    rng = Random(0)
    for _ in range(500):
        data, subscription = bytearray(b"".join(wire)[:400]), Subscription(b"t")
        data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(ProtocolError):
            for at in range(0, len(data), 13):
                subscription.receive(bytes(data[at : at + 13]))


@pytest.mark.parametrize(("kind", "has_password"), [(zmq.ROUTER, False), (zmq.SUB, False), (zmq.PUB, True)])
def test_only_a_publisher_without_security_is_accepted(kind, has_password):
    with zmq.Context.instance().socket(kind) as peer:
        peer.plain_server = has_password
        with pytest.raises((ProtocolError, ConnectionError)):
            connected_to(peer, Subscription(b""))


def test_a_publishers_ping_is_answered():
    subscription = Subscription(b"")
    with zmq.Context.instance().socket(zmq.PUB) as publisher:
        publisher.heartbeat_ivl, publisher.heartbeat_timeout = 10, int(1000 * PATIENCE)
        with connected_to(publisher, subscription)[0] as link:
            assert subscription.receive(link.recv(4096)) == []
    assert subscription.to_send == b"\x04\x05\x04PONG"
