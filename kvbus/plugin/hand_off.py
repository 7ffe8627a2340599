"""How one kind of engine splits a request between a prefill worker and a decode worker."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple


class PrefillWorker(NamedTuple):
    """The prefill worker that was chosen for a request.

    Attributes:
        url: Its engine's root URL.
        rank: Its data-parallel rank, or None if the request will not name one.
        settings: What `HandOff.settings` returned for it.
    """

    url: str
    rank: int | None
    settings: Mapping[str, str | int | float]


class HandOff:
    """Builds the two requests, or legs, of a hand-off. Give an instance as `Dialect.hand_off`.

    Its methods do no I/O. Each `body` is the client's, as in `Dialect`. Those that return *changes* give the
    top-level fields to set in it, with None for a field to remove.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """The fields that carry a hand-off. They tell a worker where to connect, so a client's own are dropped."""

    headers: ClassVar[tuple[str, ...]] = ()
    """The headers that are dropped for the same reason."""

    at_once: ClassVar[bool] = False
    """Whether both legs are sent together. If not, the decode leg waits for the prefill worker's answer."""

    def settings(self, options: Any) -> Mapping[str, str | int | float]:
        """Return what routers need to know of a prefill worker with these `options`. It is public, on the bus."""
        return {}

    def cleared(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the changes that take a client's own hand-off out of `body`, or refuse it with a KvbusError."""
        return {field: None for field in self.fields if field in body}

    def splits(self, path: str, body: Mapping[str, Any]) -> bool:
        """Return whether a hand-off gives the right answer to this request."""
        raise NotImplementedError

    def works_between(self, release: str, other: str) -> bool:
        """Return whether workers of this `release` and of the `other` can be paired. An unknown one is empty."""
        return True

    def decodes_alone(self, path: str, body: Mapping[str, Any]) -> bool:
        """Return whether a decode worker can serve this request with no prefill worker."""
        return True

    def prefill(self, body: Mapping[str, Any], worker: PrefillWorker) -> Mapping[str, Any]:
        """Return the changes for the prefill leg on this `worker`. It must not be streamed."""
        raise NotImplementedError

    def decode(
        self, body: Mapping[str, Any], prefill: Mapping[str, Any], answer: Any
    ) -> Mapping[str, Any] | None:
        """Return the changes for the decode leg, or None if the prefill worker has offered no hand-off.

        `prefill` has the prefill leg's changes, and `answer` is the JSON of its response, or None if `at_once`.
        """
        raise NotImplementedError

    def decode_headers(self, decode: Mapping[str, Any]) -> Mapping[str, str]:
        """Return the headers to add to a decode leg with the changes in `decode`."""
        return {}

    def finished(self, body: Mapping[str, Any], answer: Any) -> str | None:
        """If the prefill worker's `answer` leaves nothing to decode, return the response for the client.

        That is server-sent events if `body` asks for a stream, and otherwise JSON.
        """
        return None

    def lease_seconds(self, worker: PrefillWorker) -> float | None:
        """Return for how long `worker` keeps a prompt's blocks, if a later decode would read another's."""
        return None

    def reads_late(self, release: str) -> bool:
        """Return whether this `release` would read blocks whose lease has ended, and so give wrong text.

        If so, only the streamed requests of `kvbus router` are split. Of any other, kvbus could not tell whether
        the decode worker took the prompt in time.
        """
        return False
