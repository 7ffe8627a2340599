"""Reads what the engine publishes, through its own events or through the tap, in step with the scheduler."""

from typing import Any

import zmq

from harness.tap import DroppedError, Frames, TapClient

_TIMEOUT_MS = 60_000


class StockReader:
    """Reads vLLM's own events from its start."""

    is_reading = True

    def __init__(self, scheduler: Any, endpoint: str) -> None:
        self._publisher = scheduler.kv_event_publisher
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.rcvtimeo = _TIMEOUT_MS
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._received = 0

    def new_messages(self) -> list[Frames]:
        self._publisher._event_queue.join()
        messages = []
        while self._received < len(self._publisher._buffer):
            messages.append(self._socket.recv_multipart())
            assert int.from_bytes(messages[-1][1]) == self._received, "a message was lost"
            self._received += 1
        return messages

    def close(self) -> None:
        self._socket.close()


class TapReader:
    """Reads the tap from the moment at which `subscribe` is called."""

    def __init__(self, scheduler: Any) -> None:
        self._tap = scheduler.kvbus_tap
        self._client: TapClient | None = None

    @property
    def is_reading(self) -> bool:
        return self._client is not None

    def subscribe(self) -> list[Frames]:
        """Start again on a new connection, and return the snapshot."""
        self.close()
        self._client = TapClient(self._tap.describe())
        return self._client.snapshot()

    def new_messages(self) -> list[Frames]:
        assert "off" not in (listed := self._tap.describe()), listed
        try:
            return self._client.new_messages() if self._client else []
        except DroppedError:
            return self.subscribe()

    def close(self) -> None:
        if self._client:
            self._client.close()
