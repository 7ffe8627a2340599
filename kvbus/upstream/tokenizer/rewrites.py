"""Learns which changes an engine makes to a chat that its tokenize route does not. No I/O.

They depend on the server's flags or its tokenizer, which no route shows. A response's `prompt_tokens` does.
"""

from collections.abc import Collection, Iterator
from itertools import combinations, islice
from typing import NamedTuple

_MOST_ALTERNATIVES = 7  # all that three rewrites have


def alternatives(applied: frozenset[str], possible: Collection[str]) -> Iterator[frozenset[str]]:
    """The rewrites to try if the engine refuses a chat with those `applied`, from the smallest change on."""
    changes = (names for count in range(len(possible)) for names in combinations(possible, count + 1))
    return (applied.symmetric_difference(names) for names in islice(changes, _MOST_ALTERNATIVES))


class Rewrites:
    """What is known of this for one model and API on one kind of engine. The names are from `Dialect.rewrites`."""

    def __init__(self) -> None:
        self.applied: frozenset[str] = frozenset()
        self._confirmed: set[str] = set()

    def note(self, possible: Collection[str], applied: frozenset[str], agreed: bool) -> None:
        """Take the result of tokenizing with `applied`, for a request that the `possible` rewrites would change."""
        if any((name in applied) != (name in self.applied) for name in possible):
            return  # another response has changed the guess since
        if agreed:
            self._confirmed.update(possible)
        elif doubtful := sorted(set(possible) - self._confirmed):
            for name in doubtful:  # count in binary, so that every combination has its turn
                self.applied ^= {name}
                if name in self.applied:
                    break
        else:  # one difference may have another cause, so it takes two in a row to undo what was learned
            self._confirmed.difference_update(possible)


class RewritesGuess(NamedTuple):
    """The rewrites with which one request was tokenized, to a prompt of this `length`."""

    known: Rewrites
    possible: Collection[str]
    applied: frozenset[str]
    length: int

    def learn_from(self, prompt_tokens: int, *, hit_agrees: bool | None) -> None:
        self.known.note(self.possible, self.applied, agreed=prompt_tokens == self.length)
