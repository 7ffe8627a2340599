"""The two forms in which a prompt can be looked up in an index: its token ids, or its canonical hashes."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbus.base.hashing import Media, block_hashes
from kvbus.base.terms import TierMatch
from kvbus.consumer.view import View

_MOST_HASHED = 1 << 21  # tokens; a longer prompt's hashes would take too long, and no engine would serve it


class TokenPrompt(NamedTuple):
    """Its fields are the arguments of `Index.match`, in order."""

    ids: Sequence[int]
    model: str
    adapter: str | None = None
    salt: str | None = None
    media: Sequence[Media] = ()

    @property
    def length(self) -> int:
        return len(self.ids)

    def match(self, view: View, reserve: bool = True) -> dict[str, TierMatch]:
        return view.match_by_tier(*self, reserve=reserve)

    def hashes(self, every: int, model: str, secret: bytes) -> Sequence[int]:
        """A hash for each multiple of `every` tokens. `model` is the published name, never an alias."""
        return block_hashes(
            self.ids[:_MOST_HASHED] if self.length > _MOST_HASHED else self.ids,
            every,
            model,
            self.adapter,
            self.salt,
            self.media,
            secret,
        )


class HashPrompt(NamedTuple):
    """A prompt whose client has hashed it, and so has not sent its tokens or its salt."""

    given: Sequence[int]  # one for each whole block
    model: str
    block_size: int
    length: int

    def match(self, view: View, reserve: bool = True) -> dict[str, TierMatch]:
        return view.match_hashes(self.given, self.block_size, self.length, reserve=reserve)

    def hashes(self, every: int, model: str, secret: bytes) -> Sequence[int]:
        """As `TokenPrompt.hashes`, or none if the client's blocks do not end at those positions."""
        step, rest = divmod(every, self.block_size)
        return () if rest else self.given[step - 1 :: step]
