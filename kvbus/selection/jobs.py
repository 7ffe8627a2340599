"""A request together with the ways in which the fleet could serve it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from kvbus.base.terms import Role, TierMatch
from kvbus.selection.terms import Matches, Request, Worker

Roles: TypeAlias = tuple[Role, ...]
Find: TypeAlias = Callable[[Collection[str] | None, Roles], tuple[Worker, ...]]
"""`among`, with its workers given."""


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

    def usable(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        """Those of the workers that could serve it, alone or with another of them."""
        return self.usable_of(partial(among, workers))

    def usable_of(self, find: Find) -> Sequence[Worker]:
        """As `usable`, of the workers that `find` searches."""
        usable = find(self.request.allowed, roles_for(self.request))
        for pair in self.pairs:
            prefill, decode = find(pair.prefill, ("prefill",)), find(pair.decode, ("decode",))
            if prefill and decode:
                usable += prefill + decode
        return usable


def among(workers: Sequence[Worker], names: Collection[str] | None, roles: Roles) -> tuple[Worker, ...]:
    """Those of the workers that have one of the roles and, unless that is None, one of the names."""
    return tuple([w for w in workers if w.role in roles and (names is None or w.name in names)])


def roles_for(request: Request) -> Roles:
    """The roles of the workers that could serve it by themselves."""
    return (request.role, "decode") if request.whole_on_decode else (request.role,)


def longest_match(matches: Matches) -> int:
    """The most tokens of the prompt that any worker has, in any tier."""
    return max(map(matched_tokens, set(matches.values())), default=0)


def matched_tokens(match: int | TierMatch) -> int:
    return match if isinstance(match, int) else match.remote
