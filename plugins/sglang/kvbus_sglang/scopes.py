"""Works out a prompt's adapter and salt from the fields and the native hash of its first page."""

from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from msgspec import UNSET

from kvbus.plugin import Orphan, Prompt, Scope, Tokens
from kvbus_sglang import native_hash
from kvbus_sglang.events import Stored

FIRST_PAD = 1_000_000  # the least of the values that SGLang puts in place of media
_MEDIA_SALTS = ("sglang-mm-v1:", "sglang-mm-page-v1:")
_ESCAPED = "sglang-mm-page-v1:user:"  # SGLang puts this before a request's own salt that starts like those


class Unmatchable(Enum):
    """Why no query can reach a prompt."""

    MEDIA = auto()  # the engine gave it a salt that was made from its media
    HIDDEN = auto()  # its hash has an input that the event does not give
    UNCHAINED = auto()  # it has the hash of a release up to 0.5.5


def request_salt(engine_salt: str | None) -> str | Unmatchable | None:
    """Return the salt that a request must give to be cached under this one."""
    if not engine_salt:
        return None
    if engine_salt.startswith(_ESCAPED):
        return engine_salt.removeprefix(_ESCAPED)
    return Unmatchable.MEDIA if engine_salt.startswith(_MEDIA_SALTS) else engine_salt


def scope_of(event: Stored, tokens: Tokens) -> Scope | Unmatchable:
    salt = request_salt(event.cache_salt)
    if isinstance(salt, Unmatchable):
        return salt
    if event.request_cache_salt is not UNSET and (event.request_cache_salt or None) != salt:
        return Unmatchable.MEDIA
    if event.lora_name:  # its hash has the adapter's internal id, which `adapter_loads` checks
        return Scope(event.lora_name, salt)

    page = tokens.slice(0, event.block_size + tokens.paired).tolist()
    seed, sent = native_hash.seed(event.cache_salt), event.block_hashes[0]
    digests = list(native_hash.digests(page, event.block_size, seed, paired=tokens.paired))
    # A salted block is namespaced in the dynamo format alone. The format need not be known.
    for space in {None, native_hash.namespace(None, event.cache_salt or None)}:
        if (native_hash.on_the_wire(digests, space)[0] - sent) % 2**64 == 0:
            return Scope(None, salt)
    return Unmatchable.UNCHAINED if sent == hash(tuple(page)) else Unmatchable.HIDDEN


def likely_chains(prompt: Prompt, orphan: Orphan, adapter_id: str | None) -> dict[Hashable, Iterable[int]]:
    """For `Translator.native_chains`. A salt is in the namespace in the dynamo format alone."""

    def chain(space: bytes | None) -> Iterator[int]:
        seed, paired = native_hash.seed(prompt.salt), bool(orphan.lookahead)
        digests = native_hash.digests(prompt.tokens, orphan.block_size, seed, paired=paired)
        while some := list(islice(digests, 256)):
            yield from native_hash.on_the_wire(some, space)

    spaces = {"default": None, "dynamo": prompt.salt} if prompt.salt else {"either": None}
    return {
        (name, adapter_id): chain(native_hash.namespace(adapter_id, salt)) for name, salt in spaces.items()
    }


class FirstPage(NamedTuple):
    """The first page of an adapter's prompt, with what is needed to check its hash against an adapter id."""

    sent: int  # its native hash
    digest: bytes  # before any namespace was applied
    engine_salt: str | None
    scope: Scope

    @classmethod
    def of(cls, event: Stored, tokens: Tokens, scope: Scope) -> "FirstPage":
        page = tokens.slice(0, event.block_size + tokens.paired).tolist()
        seed = native_hash.seed(event.cache_salt)
        (digest,) = native_hash.digests(page, event.block_size, seed, paired=tokens.paired)
        return cls(event.block_hashes[0], digest, event.cache_salt or None, scope)

    def is_of_load(self, adapter_id: str | None) -> bool:
        """Whether the engine hashed this page with this id and no `extra_key`, in either event format."""
        spaces = {native_hash.namespace(adapter_id, salt) for salt in (None, self.engine_salt)}
        return adapter_id is not None and any(
            (native_hash.on_the_wire([self.digest], space)[0] - self.sent) % 2**64 == 0 for space in spaces
        )
