"""Learns whether an engine starts its prompts with tokens that its tokenize route leaves out. No I/O.

Some servers render a chat to text and encode that text again, which adds a second start token. Every block
then has other tokens than the router's, so nothing would match. No setting shows this, but a response's
`prompt_tokens` does.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple


class StartTokens:
    """What is known of this for one model and one API on one kind of engine.

    Attributes:
        candidates: The tokens that the engine may add, or None if it has not been asked for them yet.
    """

    def __init__(self) -> None:
        self.candidates: list[int] | None = None
        self._surplus = 0

    @property
    def needs_candidates(self) -> bool:
        return self._surplus > 0 and self.candidates is None

    def note(self, tokenized: int, prompt_tokens: int) -> None:
        """Compare a prompt's length as it was `tokenized` with the length that the engine reported."""
        surplus = prompt_tokens - tokenized
        # Any other difference has another cause, and must not undo what has been learned.
        if self.candidates is None or surplus in (0, len(self.candidates)):
            self._surplus = surplus

    def complete(self, ids: Sequence[int]) -> Sequence[int]:
        """Return the tokenized prompt `ids` as the engine will have it."""
        if self.candidates and len(self.candidates) == self._surplus:
            return array("I", self.candidates) + array("I", ids)
        return ids


class StartTokensGuess(NamedTuple):
    """The `length` of one request's prompt before any start tokens."""

    known: StartTokens
    length: int

    def learn_from(self, prompt_tokens: int, *, hit_agrees: bool | None) -> None:
        self.known.note(self.length, prompt_tokens)
