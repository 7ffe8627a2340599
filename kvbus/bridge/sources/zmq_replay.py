"""The client for an engine's replay socket, which resends recent batches on request."""

import logging
from collections.abc import Callable

from kvbus.net.zmq_sockets import Reader, open_dealer

log = logging.getLogger("kvbus")


class ReplayClient:
    """Requests replays, and passes the frames of each message of the answer to `on_message`.

    A message ends with a sequence number and a payload, and some engines put a topic before those. A
    message with an empty payload ends the answer. A dead socket just stays silent, so the caller needs a
    timeout. `most_queued` bounds the messages in the socket's own queue, and 0 means no bound. `paused` is as
    for a `Reader`.
    """

    def __init__(
        self,
        endpoint: str,
        on_message: Callable[[list[bytes]], None],
        most_queued: int,
        paused: Callable[[], bool] | None = None,
    ) -> None:
        self._endpoint, self._on_message, self._most_queued = endpoint, on_message, most_queued
        self._dealer: Reader | None = None
        self._paused, self._answer_unfinished = paused, False
        self._unsent: int | None = None  # a request for which no socket could be opened

    def request(self, start: int) -> None:
        """Ask for every batch from the number `start`, in place of any earlier request."""
        log.debug("asking %s to replay its batches from number %d", self._endpoint, start)
        # Answers do not name their request, so an unfinished one must not share a socket with the next.
        if self._answer_unfinished:
            self.close()
        self._unsent = start
        self.retry()

    def retry(self) -> None:
        """Send the last request, if it could not be sent before."""
        if self._unsent is None:
            return
        if self._dealer is None:
            try:
                socket = open_dealer(self._endpoint, rcvhwm=self._most_queued)
            except OSError:
                return
            self._dealer = Reader(socket, self._receive, paused=self._paused)
        self._dealer.send([b"", self._unsent.to_bytes(8)])
        self._answer_unfinished, self._unsent = True, None

    def close(self) -> None:
        """Close the socket. A later request opens a new one."""
        if self._dealer:
            self._dealer.close()
        self._dealer, self._answer_unfinished, self._unsent = None, False, None

    def _receive(self, frames: list[bytes]) -> None:
        self._answer_unfinished = bool(frames[-1])
        self._on_message(frames)
