"""A request together with the ways in which the fleet could serve it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvbus.selection.terms import Request, Worker


class Pair(NamedTuple):
    """The names of some prefill workers, and of the decode workers that can read their blocks."""

    prefill: Collection[str]
    decode: Collection[str]


class Job(NamedTuple):
    """A request, with every way in which the fleet could serve it.

    Attributes:
        request: Its `role` and `allowed` say which workers could serve it whole.
        pairs: The workers between which it could be split.
        decode_alone: Decode workers that could serve it whole in place of a pair, if they have its prompt cached.
    """

    request: Request
    pairs: Sequence[Pair] = ()
    decode_alone: Collection[str] = ()

    def usable(self, workers: Sequence[Worker]) -> list[Worker]:
        """Those of the workers that could serve it, alone or with another of them."""
        usable = [worker for worker in workers if can_serve(worker, self.request)]
        for pair in self.pairs:
            prefill = [worker for worker in workers if worker.name in pair.prefill]
            decode = [worker for worker in workers if worker.name in pair.decode]
            if prefill and decode:
                usable += prefill + decode
        return usable


def can_serve(worker: Worker, request: Request) -> bool:
    is_allowed = request.allowed is None or worker.name in request.allowed
    return is_allowed and (
        worker.role == request.role or (request.whole_on_decode and worker.role == "decode")
    )


def longest_match(request: Request) -> int:
    """The most tokens of the prompt that any worker has, in any tier."""
    return max(
        (each if isinstance(each, int) else each.remote for each in request.matches.values()), default=0
    )
