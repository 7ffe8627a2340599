"""What a worker's response says about the request: how it ended, and its usage. No I/O."""

from typing import Literal, TypeAlias, TypeGuard

Outcome: TypeAlias = Literal[
    "answered",  # the engine's whole response arrived
    "rejected",  # the engine answered that the request is wrong
    "unauthorized",  # the engine, or a proxy before it, refused the key
    "not_found",  # the engine answered that it has no such model or route
    "busy",  # the engine answered that it has no room
    "gateway_error",  # a proxy before the engine answered that it could not reach it
    "error",  # the engine answered that it had failed
    "unreachable",  # no connection could be made, so the engine certainly does not have the request
    "stalled",  # the engine was silent for too long
    "broke",  # the engine hung up
    "abandoned",  # the client left, or stopped reading
    "unseen",  # a gateway does not tell how it ended
    "late",  # a decode worker did not take its request while the prefill worker still kept the blocks
]

OUTCOME_FOR_WORKER: dict[Outcome, Outcome] = {
    "rejected": "answered",
    "unauthorized": "answered",
    "not_found": "answered",
    "gateway_error": "error",
}
"""The outcomes that metrics count as another one."""

_KEPT_AT_START = 2 << 10
_KEPT_OF_A_STREAM = 2 << 10
_LONGEST_KEPT = 8 << 20  # of one event, or of a response that is not a stream
_BY_STATUS: dict[int, Outcome] = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "busy",
    501: "rejected",  # it says only that this engine lacks the route
    502: "gateway_error",
    503: "busy",
}


def outcome_of(status: int) -> Outcome:
    """How a request ended, if the whole of a response with this status arrived."""
    return _BY_STATUS.get(status) or ("answered" if status < 400 else "rejected" if status < 500 else "error")


def is_count(value: object) -> TypeGuard[int]:
    """Whether a figure in a response is a usable number of tokens."""
    return type(value) is int and 0 <= value < 2**32


class ResponseEnds:
    """Keeps the first and last bytes of a response as it passes, because engines put its id and usage there.

    Much may follow the usage in its JSON, such as the request's tools. So `end` has a stream's last events whole,
    and all of any other response.
    """

    __slots__ = ("_is_streamed", "_trim_at", "end", "start")

    def __init__(self, streamed: bool) -> None:
        self.start, self.end = b"", bytearray()
        self._is_streamed = streamed
        self._trim_at = 2 * _KEPT_OF_A_STREAM

    def add(self, chunk: bytes) -> None:
        if len(self.end) > self._trim_at:
            self._trim()
        self.end += chunk

    def _trim(self) -> None:
        end = self.end
        if len(end) > _LONGEST_KEPT:
            # Only the text around the last counts of tokens can still be of use.
            counts = end.rfind(b'"total_tokens"', 0, -_KEPT_OF_A_STREAM)
            near = (
                end[max(counts - _KEPT_OF_A_STREAM, 0) : counts + _KEPT_OF_A_STREAM] if counts >= 0 else b""
            )
            end[:-_KEPT_OF_A_STREAM] = near
        elif self._is_streamed:
            del end[: end.rfind(b"\ndata:", 0, -_KEPT_OF_A_STREAM) + 1]
        self._trim_at = min(len(end) + max(len(end) // 2, _KEPT_OF_A_STREAM), _LONGEST_KEPT)

    def add_to_start(self, chunk: bytes) -> bool:
        """Return whether there is room for more."""
        self.start += chunk[: _KEPT_AT_START - len(self.start)]
        return len(self.start) < _KEPT_AT_START
