"""Places the blocks of a model that has no full-attention layers, by computing vLLM's hashes again.

A window or Mamba group's store has all the tokens of its range, but lists only the blocks that it keeps, and does
not say which those are. Usually a full-attention store names them. Without one, this module hashes the tokens as
vLLM does. A result is used only once the events confirm it: either the store lists some of those hashes, or a
later store has the last of them as its parent.

The first store of a prompt needs the prompt's salt, which is sent only with block 0. If that block was skipped,
the salts that have been seen elsewhere are tried. A store that cannot be confirmed yet waits, and so do those that
continue it.
"""

from collections.abc import Iterator

import msgspec

from kvbus.plugin import Ledger, Prompt, Scope, Tokens
from kvbus_vllm.events import Hash, Stored
from kvbus_vllm.extra_keys import salt_of
from kvbus_vllm.native_hash import HashScheme, likely_schemes, on_the_wire
from kvbus_vllm.options import Options

_MOST_SALTS = 256
_LONGEST_SALT = 1024
_MOST_WAITING_TOKENS = 1 << 18
_MOST_GUESSED_BLOCKS = 1 << 15  # hashed under guessed salts for each batch, which takes about 50 ms
_SPARE_DIGESTS = 4096

CANNOT_PLACE = "the model has no full-attention layers, and some of its blocks cannot be placed"
_DENSE = "or, for sliding windows, start vLLM with --prefix-cache-retention-interval None"
_NO_SCHEME = (
    f"{CANNOT_PLACE}, as vLLM's hash algorithm or seed is not known; start vLLM with PYTHONHASHSEED set and give it as "
    f"`hash_seed`, list any cache salts in `salts`, {_DENSE}"
)
_NO_SALT = (
    f"{CANNOT_PLACE}, as their salt, media or earlier blocks were not sent; list salts in `salts`, {_DENSE}"
)
_NO_PATH = f"{CANNOT_PLACE}, as vLLM hashes an adapter's path; give it in `adapter_paths`, {_DENSE}"
_LOOKAHEAD = (
    f"{CANNOT_PLACE}, as with EAGLE the hashes cover tokens that are not sent; turn EAGLE off, {_DENSE}"
)


class WaitingStore(msgspec.Struct, frozen=True):
    """The parts of a store that hashing needs."""

    tokens: tuple[int, ...]
    hashes: tuple[Hash, ...]
    parent: Hash | None
    adapter: str | None
    salts: tuple[str | None, ...] | None  # the only ones that it can have, if the store shows that


class SavedRehashing(msgspec.Struct):
    scheme: HashScheme | None
    sends_bytes: bool
    digests: dict[int, bytes]
    salts: list[str]
    waiting: list[WaitingStore]


_Guess = tuple[HashScheme, str | None]  # with a salt


class Rehashing:
    def __init__(self, ledger: Ledger, options: Options) -> None:
        self._ledger, self._options = ledger, options
        self._scheme: HashScheme | None = None  # known once a hash has been confirmed
        self._sends_bytes = False
        # The whole digest of each block that a later store may have as its parent. Events carry only 8 bytes.
        self._digests: dict[int, bytes] = {}
        self._prune_at = _SPARE_DIGESTS
        self._salts: dict[str, None] = {}  # the latest is last
        self._waiting: dict[int, WaitingStore] = {}  # by a number of their own, oldest first
        self._waiting_tokens = self._numbered = 0
        self._children: dict[int, list[int]] = {}  # waiting stores, by the parent that they wait for
        # For each waiting first store: the guesses that were tried, and the hash in which each made it end.
        self._tried: dict[int, dict[_Guess, int]] = {}
        self._has_news = False  # whether anything has happened that could confirm a waiting first store
        self._lacked_path = False

    def configure(self, options: Options) -> None:
        if options.adapter_paths != self._options.adapter_paths:
            self._tried = {number: {} for number in self._tried}
        self._options, self._has_news, self._lacked_path = options, True, False

    def learn_salt(self, salt: str | None) -> None:
        if salt and len(salt) <= _LONGEST_SALT:
            self._has_news |= salt not in self._salts
            self._salts.pop(salt, None)
            self._salts[salt] = None
            if len(self._salts) > _MOST_SALTS:
                del self._salts[next(iter(self._salts))]

    def place(self, stores: list[Stored], unit: int) -> None:
        """Name the blocks of one batch's stores. vLLM computes a hash every `unit` tokens."""
        if any(store.lookahead_token_ids is not None for store in stores):
            self._ledger.unplaced_reason = _LOOKAHEAD
            return
        for store in map(self._read, stores):
            if store.tokens:
                self._add(store)
            if store.parent is not None and (parent := on_the_wire(store.parent)) in self._digests:
                self._continue_from([parent], unit)
            else:
                self._has_news = True
        if self._has_news:
            self._guess_first_stores(unit)
        self._ledger.unplaced_reason = self._why_unplaced()
        self._stay_within_bounds()

    def save(self) -> SavedRehashing:
        waiting = list(self._waiting.values())
        return SavedRehashing(
            self._scheme, self._sends_bytes, dict(self._digests), list(self._salts), waiting
        )

    def restore(self, saved: SavedRehashing) -> None:
        self._scheme, self._sends_bytes, self._digests = saved.scheme, saved.sends_bytes, saved.digests
        self._salts = dict.fromkeys(saved.salts)
        for store in saved.waiting:
            self._add(store)

    def _read(self, store: Stored) -> WaitingStore:
        tokens, hashes = tuple(Tokens.from_msgpack(store.token_ids).tolist()), tuple(store.block_hashes)
        salt = salt_of(store)
        self.learn_salt(salt)
        self._sends_bytes |= bytes in map(type, (*hashes[:1], store.parent_block_hash))
        lists_first_block = salt or len(tokens) == len(hashes) * store.block_size
        return WaitingStore(
            tokens, hashes, store.parent_block_hash, store.lora_name, (salt,) if lists_first_block else None
        )

    def _add(self, store: WaitingStore) -> None:
        number = self._numbered = self._numbered + 1
        self._waiting[number] = store
        self._waiting_tokens += len(store.tokens)
        if store.parent is None:
            self._tried[number] = {}
        else:
            self._children.setdefault(on_the_wire(store.parent), []).append(number)

    def _remove(self, number: int) -> WaitingStore:
        store = self._waiting.pop(number)
        self._waiting_tokens -= len(store.tokens)
        self._tried.pop(number, None)
        return store

    def _guess_first_stores(self, unit: int) -> None:
        """Try to confirm the waiting first stores, the newest first, and with no salt before any other."""
        budget, self._has_news = _MOST_GUESSED_BLOCKS, False
        for salted in (False, True):
            for number, tried in reversed(list(self._tried.items())):
                store = self._waiting[number]
                if not store.hashes and not self._children:
                    continue  # nothing could confirm it yet
                for guess in self._guesses(store, salted):
                    if guess in tried and (store.hashes or tried[guess] not in self._children):
                        continue
                    if salted and (budget := budget - len(store.tokens) // unit) < 0:
                        self._has_news = True
                        return
                    digests = self._hash(store, guess, unit, None)
                    tried[guess] = on_the_wire(digests[-1]) if digests else 0
                    if _lists_only(store, digests) and (store.hashes or tried[guess] in self._children):
                        self._scheme = guess[0]
                        self._continue_from(self._name(self._remove(number), digests, unit, guess[1]), unit)
                        break

    def _guesses(self, store: WaitingStore, salted: bool) -> Iterator[_Guess]:
        schemes = [self._scheme] if self._scheme else list(likely_schemes(self._options))
        salts = store.salts or (None,)
        if salted:
            salts = () if store.salts else (*reversed(self._salts), *self._options.salts)
        return ((scheme, salt) for scheme in schemes for salt in salts)

    def _continue_from(self, parents: list[int], unit: int) -> None:
        """Name the stores that have waited for these parents, and then those that have waited for them."""
        while parents and self._scheme:
            parent = parents.pop()
            for store in map(self._remove, self._children.pop(parent, ())):
                digests = self._hash(store, (self._scheme, None), unit, self._digests[parent])
                if _lists_only(store, digests):
                    parents += self._name(store, digests, unit, None)

    def _hash(self, store: WaitingStore, guess: _Guess, unit: int, parent: bytes | None) -> list[bytes]:
        scheme, salt = guess
        path = self._options.adapter_paths.get(store.adapter or "")
        self._lacked_path |= bool(store.adapter and scheme.tagged and path is None)
        return list(scheme.chain(Prompt(store.tokens, store.adapter, salt), unit, path, parent=parent))

    def _name(self, store: WaitingStore, digests: list[bytes], unit: int, salt: str | None) -> list[int]:
        """Tell the ledger of a confirmed store's blocks. Return those that may be parents of later stores."""
        self.learn_salt(salt)
        wire = [on_the_wire(digest) for digest in digests]
        self._ledger.name(
            digests if self._sends_bytes else wire,
            Tokens(store.tokens[: len(digests) * unit]),
            unit,
            parent=store.parent,
            scope=Scope(store.adapter, salt),
        )
        parents = {*map(on_the_wire, store.hashes), wire[-1]}
        self._digests |= {each: digest for each, digest in zip(wire, digests, strict=True) if each in parents}
        return list(parents)

    def _why_unplaced(self) -> str:
        if self._lacked_path:
            return _NO_PATH
        return _NO_SALT if self._scheme else _NO_SCHEME

    def _stay_within_bounds(self) -> None:
        while self._waiting_tokens > _MOST_WAITING_TOKENS:
            number = next(iter(self._waiting))
            if (parent := self._remove(number).parent) is not None:
                siblings = self._children[on_the_wire(parent)]
                siblings.remove(number)
                if not siblings:
                    del self._children[on_the_wire(parent)]
        if len(self._digests) > self._prune_at:
            self._digests = {
                wire: digest
                for wire, digest in self._digests.items()
                if self._ledger.block(digest if self._sends_bytes else wire)
            }
            self._prune_at = 2 * len(self._digests) + _SPARE_DIGESTS


def _lists_only(store: WaitingStore, digests: list[bytes]) -> bool:
    """Whether every hash that the store lists is among these."""
    return bool(digests) and {*map(on_the_wire, digests)}.issuperset(map(on_the_wire, store.hashes))
