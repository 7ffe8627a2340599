"""A request together with the ways in which the fleet could serve it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvbus.base.terms import Role, TierMatch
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
        allowed, roles = self.request.allowed, roles_for(self.request)
        usable = [w for w in workers if w.role in roles and (allowed is None or w.name in allowed)]
        for pair in self.pairs:
            prefill = [worker for worker in workers if worker.name in pair.prefill]
            decode = [worker for worker in workers if worker.name in pair.decode]
            if prefill and decode:
                usable += prefill + decode
        return usable


def roles_for(request: Request) -> tuple[Role, ...]:
    """The roles of the workers that could serve it by themselves."""
    return (request.role, "decode") if request.whole_on_decode else (request.role,)


def longest_match(request: Request) -> int:
    """The most tokens of the prompt that any worker has, in any tier."""
    return max(map(matched_tokens, set(request.matches.values())), default=0)


def matched_tokens(match: int | TierMatch) -> int:
    return match if isinstance(match, int) else match.remote
