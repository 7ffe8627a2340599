"""How much of a worker's cache is taken by conversations that are running, or may be about to come back."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias

Segments: TypeAlias = Sequence[tuple[int, int]]
"""A prompt in pieces, each as the hash of its first block and its length in tokens."""

_SEGMENTS_IN_OCTAVE = 4


def segments_of(hashes: Sequence[int], hash_tokens: int) -> Segments:
    """All prompts are cut at the same places, so a shared prefix has the same pieces in each.

    Later pieces are longer, so that a long prompt has only a few dozen.
    """
    segments, start = [], 0
    while start < len(hashes):
        blocks = max((1 << start.bit_length()) // (2 * _SEGMENTS_IN_OCTAVE), 1)
        segments.append((hashes[start], min(blocks, len(hashes) - start) * hash_tokens))
        start += blocks
    return segments


class WorkingSet:
    """One worker's segments that are in use, or were lately. Each counts once, however many prompts share it."""

    def __init__(self) -> None:
        self._tokens = 0
        self._lengths: dict[int, int] = {}
        self._users: dict[int, int] = {}
        self._idle_since: OrderedDict[int, float] = OrderedDict()  # oldest first

    def begin(self, segments: Segments) -> None:
        for key, tokens in segments:
            self._grow(key, tokens)
            self._users[key] = self._users.get(key, 0) + 1
            self._idle_since.pop(key, None)

    def end(self, segments: Segments, now: float) -> None:
        for key, _ in segments:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._idle_since[key] = now

    def touch(self, segments: Segments, now: float) -> None:
        """Take in a request of another router's, whose messages may be lost."""
        self.begin(segments)
        self.end(segments, now)

    def tokens(self, used_since: float) -> int:
        """Segments that have been idle since before this time are forgotten."""
        while self._idle_since and next(iter(self._idle_since.values())) < used_since:
            self._tokens -= self._lengths.pop(self._idle_since.popitem(last=False)[0])
        return self._tokens

    def _grow(self, key: int, tokens: int) -> None:
        if (more := tokens - self._lengths.get(key, 0)) > 0:
            self._lengths[key] = tokens
            self._tokens += more
