"""Finds the adapter id and the salt under which a block has the hash that the engine gave it."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple, TypeVar

from kvbus_trtllm import v1_hash, v2_hash
from kvbus_trtllm.options import Options, SaltRule
from kvbus_trtllm.salts import RULES, salt_id

# A wrong salt or parent solves to a random 64-bit adapter id, so only an id below this is believed.
_SOLVED_IDS = 2**32
_GUESSED_IDS = range(16)  # adapter ids that are tried, listed or not, where the hash cannot be inverted

_Choice = TypeVar("_Choice")
_root = lru_cache(1 << 14)(v2_hash.root)


class FirstBlock(NamedTuple):
    """What an event says about the first block of a prompt."""

    hash: int | bytes
    algo: str | None
    tokens: Sequence[int]
    salt: str | None = None  # None does not mean unsalted: most releases never send it
    media: v1_hash.MediaKeys = ()


class Solution(NamedTuple):
    adapter_id: int | None
    salt: str | None


class Salts:
    """Salts to try, with their ids under each salt rule that has been needed so far."""

    def __init__(self, salts: Sequence[str]) -> None:
        self.salts = salts
        self._prepared: dict[SaltRule, tuple[list[int], v1_hash.Salted]] = {}

    def under(self, rule: SaltRule) -> tuple[list[int], v1_hash.Salted]:
        if rule not in self._prepared:
            ids = [salt_id(salt, rule) for salt in self.salts]
            self._prepared[rule] = ids, v1_hash.Salted(ids)
        return self._prepared[rule]


class Solver:
    """Recomputes hashes under each candidate. The salt rule and token width that last fitted come first."""

    def __init__(self, options: Options, adapter_ids: Collection[int]) -> None:
        """`adapter_ids` are the ids of the known adapters. The caller may add to them later."""
        self._adapter_ids = adapter_ids
        self._rules = [options.salt_rule] if options.salt_rule else list(RULES)
        self._widths: list[int] = [options.token_bytes] if options.token_bytes else [4, 8]

    def first_block(self, block: FirstBlock, candidates: Salts) -> Solution | None:
        if isinstance(block.hash, bytes):
            return self._by_sha256(block, block.hash, candidates)
        reported = block.hash & v1_hash.MASK  # the ZMQ stream sends signed hashes
        found = None
        if block.algo in (None, "v1_block_key"):
            found = self._by_block_key(block, reported, candidates)
        if not found and block.algo != "v1_block_key":
            found = self._by_sha256(block, reported.to_bytes(8), candidates)
        return found

    def follows(self, parent: int, reported: int, tokens: Sequence[int], media: v1_hash.MediaKeys) -> bool:
        """Whether a `v1_block_key` is that of a child of `parent`."""
        state = v1_hash.after_tokens(parent, tokens)
        return self._with_adapter(state, reported, media, None) is not None

    def chain_breaks(self, hashes: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """Return the numbers of the blocks whose hash does not follow from the block listed before them."""
        states, solved = v1_hash.solve_chain(hashes, tokens)
        return [
            number
            for number, (state, adapter) in enumerate(zip(states, solved, strict=True), 1)
            if state != hashes[number] and adapter >= _SOLVED_IDS and adapter not in self._adapter_ids
        ]

    def _by_block_key(self, block: FirstBlock, reported: int, candidates: Salts) -> Solution | None:
        if block.salt:
            for rule in self._rules:
                state = v1_hash.block_hash(0, block.tokens, None, salt_id(block.salt, rule))
                if found := self._with_adapter(state, reported, block.media, block.salt):
                    _prefer(self._rules, rule)
                    return found
            return None
        if found := self._with_adapter(v1_hash.after_tokens(0, block.tokens), reported, block.media, None):
            return found
        for rule in self._rules if candidates.salts else ():
            states, solved = candidates.under(rule)[1].solve(block.tokens, reported)
            for salt, state, number in zip(candidates.salts, states, solved, strict=True):
                likely = state == reported or number < _SOLVED_IDS or number in self._adapter_ids
                if (likely or block.media) and (
                    found := self._with_adapter(state, reported, block.media, salt)
                ):
                    _prefer(self._rules, rule)
                    return found
        return None

    def _with_adapter(
        self, state: int, reported: int, media: v1_hash.MediaKeys, salt: str | None
    ) -> Solution | None:
        if media:  # these are hashed after the adapter, which then cannot be solved for
            for guess in self._guesses():
                if v1_hash.finish(state, guess, media) == reported:
                    return Solution(guess, salt)
            return None
        if state == reported:
            return Solution(None, salt)
        number = v1_hash.adapter_between(state, reported)
        if number < _SOLVED_IDS or number in self._adapter_ids:
            return Solution(number, salt)
        return Solution(None, salt) if v1_hash.finish_early(state) == reported else None

    def _by_sha256(self, block: FirstBlock, reported: bytes, candidates: Salts) -> Solution | None:
        if len(reported) not in (8, 32):
            return None
        if block.salt:
            candidates = Salts([block.salt])
        for width in self._widths:
            if width == 4 and max(block.tokens) >> 32:
                continue
            packed = v2_hash.pack(block.tokens, width)
            for rule, number, salt, root in self._roots(block, candidates):
                if sha256(root + packed).digest().startswith(reported):
                    _prefer(self._widths, width)
                    if rule:
                        _prefer(self._rules, rule)
                    return Solution(number, salt)
        return None

    def _roots(
        self, block: FirstBlock, candidates: Salts
    ) -> Iterator[tuple[SaltRule | None, int | None, str | None, bytes]]:
        """Yield the SHA-256 root of every scope that is worth trying, the likeliest first."""
        known = [None, *self._adapter_ids]
        for number in () if block.salt else known:
            yield None, number, None, _root(number, None)
        # A guessed id is tried only with the salt that the event names, or with none.
        for rule in self._rules if candidates.salts else ():
            ids = candidates.under(rule)[0]
            for number in self._guesses() if block.salt else known:
                for salt, hashed in zip(candidates.salts, ids, strict=True):
                    yield rule, number, salt, _root(number, hashed)
        for number in () if block.salt else _GUESSED_IDS:
            yield None, number, None, _root(number, None)

    def _guesses(self) -> list[int | None]:
        return [None, *dict.fromkeys([*self._adapter_ids, *_GUESSED_IDS])]


def _prefer(choices: list[_Choice], choice: _Choice) -> None:
    if choices[0] != choice:
        choices.remove(choice)
        choices.insert(0, choice)
