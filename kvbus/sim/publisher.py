"""One rank's ZMQ sockets: one publishes its numbered event batches, and the other sends recent ones again."""

import threading
from collections import deque
from contextlib import suppress

import zmq

from kvbus.base.errors import KvbusError
from kvbus.net.zmq_sockets import Context, Socket

_END_OF_REPLAY = (b"\xff" * 8, b"")


class EventPublisher:
    """Publishes payloads, and replays the last `keep` of them.

    Attributes:
        events: The endpoint of its events. If its port is `*`, `open` chooses one and puts it here.
        replay: Likewise, the endpoint of its replay socket.
        sequence: The number of the next payload.
    """

    def __init__(self, events: str, replay: str, *, keep: int = 10_000, topic: bytes = b"") -> None:
        self.events = events
        self.replay = replay
        self.sequence = 0
        self._topic = topic
        self._kept: deque[tuple[bytes, bytes]] = deque(maxlen=keep)
        self._context: Context = zmq.Context()
        self._context.linger = 0

    def open(self) -> None:
        try:
            self._publisher = self._open_publisher()
            router = self._context.socket(zmq.ROUTER)
            router.sndhwm = 0  # a replay is sent all at once
            router.bind(self.replay)
        except zmq.ZMQError as error:
            self._context.destroy()
            raise KvbusError(f"cannot bind {self.events} and {self.replay} ({error}); give others") from None
        self.replay = router.getsockopt_string(zmq.LAST_ENDPOINT)
        threading.Thread(target=self._serve_replay, args=(router,), daemon=True).start()

    def publish(self, payload: bytes) -> None:
        self.send([self._topic, self._keep(payload), payload])

    def send(self, frames: list[bytes]) -> None:
        if not self._publisher.closed:  # the step that was under way still ends
            self._publisher.send_multipart(frames)

    def close(self) -> None:
        self._publisher.close()
        self._context.term()

    def _open_publisher(self) -> Socket:
        socket = self._context.socket(zmq.PUB)
        socket.bind(self.events)
        self.events = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        return socket

    def _keep(self, payload: bytes) -> bytes:
        number = self.sequence.to_bytes(8)
        self.sequence += 1
        self._kept.append((number, payload))
        return number

    def _serve_replay(self, router: Socket) -> None:
        with router, suppress(zmq.ContextTerminated):
            while True:
                client, *_, start = router.recv_multipart()
                for frames in self._replayed(start):
                    router.send_multipart([client, b"", *frames])

    def _replayed(self, start: bytes) -> list[list[bytes]]:
        kept = [(number, payload) for number, payload in self._kept.copy() if number >= start]
        return [[self._topic, number, payload] for number, payload in (*kept, _END_OF_REPLAY)]
