"""The client for an engine's replay socket, which resends recent batches on request."""

import logging
from collections.abc import Callable
from contextlib import suppress

import zmq

from kvbus.net.zmq_sockets import Reader, attach, open_socket

log = logging.getLogger("kvbus")


class ReplayClient:
    """Requests replays, and passes the frames of each message of the answer to `on_message`.

    A message ends with a sequence number and a payload, and some engines put a topic before those. A
    message with an empty payload ends the answer. A dead socket just stays silent, so the caller needs a
    timeout. `most_queued` bounds the unread messages, and 0 means no bound.
    """

    def __init__(self, endpoint: str, on_message: Callable[[list[bytes]], None], most_queued: int) -> None:
        self._endpoint, self._on_message, self._most_queued = endpoint, on_message, most_queued
        self._dealer: Reader | None = None
        self._answer_unfinished = False

    def request(self, start: int) -> None:
        """Ask for every batch from the number `start`, in place of any earlier request."""
        log.debug("asking %s to replay its batches from number %d", self._endpoint, start)
        # Answers do not name their request, so an unfinished one must not share a socket with the next.
        if self._answer_unfinished:
            self.close()
        if self._dealer is None:
            socket = open_socket(zmq.DEALER, self._endpoint, rcvhwm=self._most_queued)
            with suppress(OSError):  # the request then goes unanswered, like any to a dead socket
                attach(socket, self._endpoint, bind=False)
            self._dealer = Reader(socket, self._receive)
        self._answer_unfinished = True
        self._dealer.send([b"", start.to_bytes(8)])

    def close(self) -> None:
        """Close the socket. A later request opens a new one."""
        if self._dealer:
            self._dealer.close()
        self._dealer, self._answer_unfinished = None, False

    def _receive(self, frames: list[bytes]) -> None:
        self._answer_unfinished = bool(frames[-1])
        self._on_message(frames)
