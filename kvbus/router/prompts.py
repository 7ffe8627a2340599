"""A prompt as a client gives it, by tokens or by canonical hashes, put to the index."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbus.base.hashing import Media, block_hashes
from kvbus.base.terms import TierMatch
from kvbus.consumer.view import View
from kvbus.router.shapes import Query
from kvbus.router.wire import Refusal

FOREIGN_HASHES = (
    "Dynamo's block hashes cannot be matched, as kvbus hashes each whole prefix together with its model. "
    "Send `token_ids` to /query, or canonical `hashes` with their `block_size`"
)


class Tokens(NamedTuple):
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

    def hashes(self, every: int, scope: str, secret: bytes) -> Sequence[int]:
        return block_hashes(self.ids, every, scope, self.adapter, self.salt, self.media, secret)


class Hashes(NamedTuple):
    given: Sequence[int]
    model: str
    block_size: int
    length: int

    def match(self, view: View, reserve: bool = True) -> dict[str, TierMatch]:
        return view.match_hashes(self.given, self.block_size, self.length, reserve=reserve)

    def hashes(self, every: int, scope: str, secret: bytes) -> Sequence[int]:
        step, rest = divmod(every, self.block_size)
        return () if rest else self.given[step - 1 :: step]


def prompt_of(query: Query) -> Tokens | Hashes:
    model = query.model_name or query.model
    if query.block_hashes is not None:
        raise Refusal(400, FOREIGN_HASHES)
    if not model:
        raise Refusal(422, "`model` is missing; give it, or `model_name`")
    if query.hashes is None and query.token_ids is not None:
        if len({item.offset for item in query.media}) < len(query.media):
            raise Refusal(422, "two items of `media` have one `offset`; give each its own position")
        media = [Media(item.id, item.offset) for item in query.media]
        return Tokens(query.token_ids, model, query.lora_name, query.cache_salt, media)
    if query.hashes is None or query.token_ids is not None:
        raise Refusal(422, "give either `token_ids` or `hashes`")
    if query.cache_salt or query.media:
        raise Refusal(
            422, "`cache_salt` and `media` are part of `hashes`; hash with them, and leave them out"
        )
    if not query.block_size:
        raise Refusal(422, "`block_size` is missing; give the number of tokens between `hashes`")
    hashes = [int(each, 16) if isinstance(each, str) else each for each in query.hashes]
    length = len(hashes) * query.block_size if query.length is None else query.length
    if length // query.block_size != len(hashes) or length >= 2**32:
        raise Refusal(422, "`length` does not fit `hashes`; give one hash for each whole block")
    if max(hashes, default=0) >= 2**64:
        raise Refusal(422, "`hashes` has a number of over 64 bits; give canonical hashes")
    return Hashes(hashes, model, query.block_size, length)
