"""Reads the server's events from its replay sockets, to record them and to know when the router has them all."""

import base64

import zmq

from .processes import REPLAY_PORT, administer, wait_for, workers

_END = b"\xff" * 8


class EventLog:
    """Every batch that the server has published, for all of its ranks."""

    def __init__(self, ranks):
        self._sockets, self._counts = [], [0] * ranks
        for rank in range(ranks):
            socket = zmq.Context.instance().socket(zmq.DEALER)
            socket.rcvtimeo, socket.linger = 60_000, 0
            socket.connect(f"tcp://127.0.0.1:{REPLAY_PORT + rank}")
            self._sockets.append(socket)

    def close(self):
        for socket in self._sockets:
            socket.close()

    def settle(self):
        """Wait until the idle server has no more to publish and the router has applied it all.

        Returns the new batches, as the lines of a recording.
        """
        lines, quiet_rounds = [], 0
        while quiet_rounds < 2:
            # This changes nothing, but wakes the scheduler, which then finishes HiCache's copies, and publishes.
            administer("/set_internal_state", {"server_args": {}})
            new = [line for rank in range(len(self._sockets)) for line in self._replay(rank)]
            lines += new
            quiet_rounds = 0 if new else quiet_rounds + 1

        def caught_up():
            return sum(each["counters"]["batches"] for each in workers().values()) >= sum(self._counts)

        wait_for(caught_up, "the router to apply the events")
        return lines

    def _replay(self, rank):
        socket = self._sockets[rank]
        socket.send_multipart([b"", self._counts[rank].to_bytes(8, "big")])
        while (frames := socket.recv_multipart()[1:])[1] != _END:
            self._counts[rank] = int.from_bytes(frames[1], "big") + 1
            yield {"type": "message", "frames": [base64.b64encode(frame).decode() for frame in frames]}
