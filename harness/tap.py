"""A plain reader of a tap on loopback, written from the protocol's description.

It needs only pyzmq, as the recorders use it.
"""

from collections.abc import Mapping
from typing import Any

import zmq

Frames = list[bytes]
_TIMEOUT_MS = 60_000
_EVENTS_PER_ACKNOWLEDGEMENT = 32


class DroppedError(Exception):
    """The tap has dropped this reader, which must connect again."""


class TapClient:
    """One subscription. `listed` is the rank's entry in the listing of taps."""

    def __init__(self, listed: Mapping[str, Any]) -> None:
        assert "off" not in listed, f"the tap is off, as {listed['off']}"
        self._identity = listed["identity"].encode()
        self._received = 0
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.rcvtimeo = _TIMEOUT_MS
        self._socket.linger = 0
        self._socket.connect(f"tcp://127.0.0.1:{listed['port']}")
        self._socket.send_multipart([b"subscribe", self._identity])

    def snapshot(self) -> list[Frames]:
        """Call this first. It returns the snapshot, and the events up to its end."""
        return self._read_until(b"current")

    def new_messages(self) -> list[Frames]:
        """All that the engine had published when this was called."""
        messages = []
        while True:  # more than a window of them takes several rounds
            self._socket.send_multipart([b"hello", self._identity])
            if not (more := self._read_until(b"hello")):
                return messages
            messages += more

    def acknowledge(self) -> None:
        """A tap drops a reader that has not done this for ten seconds."""
        self._socket.send_multipart([b"acknowledge", self._received.to_bytes(8, "big")])

    def close(self) -> None:
        self._socket.close()

    def _read_until(self, kind: bytes) -> list[Frames]:
        messages = []
        while (frames := self._socket.recv_multipart())[0] != kind:
            if frames[0] == b"dropped":
                raise DroppedError
            if frames[0] in (b"snapshot", b"events"):
                assert int.from_bytes(frames[1], "big") == self._received, "a message was lost"
                self._received += 1
                messages.append(frames)
            if frames[0] != b"events" or not self._received % _EVENTS_PER_ACKNOWLEDGEMENT:
                self.acknowledge()
        self.acknowledge()
        return messages
