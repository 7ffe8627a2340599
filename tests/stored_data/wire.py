"""The two ends of the ZMQ bus as plain sockets, written from schemas/README.md."""

from uuid import uuid4

import zmq
from msgspec import msgpack

from harness.ports import free_endpoint
from harness.waiting import PATIENCE


def messages_in(payload):
    return msgpack.decode(payload)["messages"]


def _next_port(address):
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + 1}"


class _End:
    def __init__(self):
        self._context = zmq.Context()
        self._context.linger, self._context.rcvtimeo = 0, PATIENCE * 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy()


class BridgeEnd(_End):
    """Says what it is told to say."""

    def __init__(self):
        super().__init__()
        self.address = free_endpoint()
        self._stream, self._requests = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self._stream.xpub_verbose = 1
        self._stream.bind(self.address)
        self._requests.bind(_next_port(self.address))

    def greet(self, *payloads):
        """Waits for a consumer to subscribe to both the stream and a greeting."""
        topics = {}
        while not {b"\x01stream", b"\x01hello"} <= topics.keys():
            subscription = self._stream.recv()
            topics[subscription.partition(b"/")[0]] = subscription[1:]
        self.publish(topics[b"\x01hello"], *payloads, b"")

    def publish(self, topic, *payloads):
        for payload in payloads:
            self._stream.send_multipart([topic, payload])

    def answer(self, payload):
        """Waits for a request, answers it with this payload, and gives the request."""
        consumer, request = self._requests.recv_multipart()
        self._requests.send_multipart([consumer, payload])
        return request


class ConsumerEnd(_End):
    """Keeps the stream's topics and payloads in `heard`."""

    def __init__(self, address):
        super().__init__()
        self.heard = []
        self._stream, self._requests = self._context.socket(zmq.SUB), self._context.socket(zmq.DEALER)
        self._stream.subscribe(b"stream/")
        self._stream.connect(address)
        self._requests.connect(_next_port(address))

    def listen(self):
        self.heard.append(self._stream.recv_multipart())
        return self.heard[-1][1]

    def greeting(self):
        """The payload of a bridge that has one worker. All that it published earlier is then in `heard`."""
        hello = f"hello/{uuid4().hex}/".encode()
        self._stream.subscribe(hello)
        while self.listen():
            pass
        [payload, _] = [payload for topic, payload in self.heard if topic == hello]
        self.heard = [frames for frames in self.heard if frames[0] != hello]
        return payload

    def ask(self, request):
        self._requests.send(request)
        return self.next_answer()

    def next_answer(self):
        return self._requests.recv()
