"""vLLM's own block hash. Each block's digest covers its parent's digest, its tokens and its extra keys."""

import hashlib
import pickle
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import cbor2
import xxhash

from kvbus.plugin import KvbusError, Orphan, Prompt
from kvbus_vllm.events import Hash
from kvbus_vllm.options import HashAlgorithm, Options

_DEFAULT_SEED = "vllm-none-hash"
_COMMON_SEED = "0"  # the guides to LMCache and to disaggregation set PYTHONHASHSEED to this


class HashScheme(NamedTuple):
    """The settings that decide an engine's hashes."""

    algorithm: HashAlgorithm
    seed: str
    tagged: bool  # from 0.31, each extra key starts with its kind, and an adapter's path is hashed too

    def digest(self, value: object) -> bytes:
        cbor = self.algorithm.endswith("_cbor")
        data = cbor2.dumps(value, canonical=True) if cbor else pickle.dumps(value, protocol=5)
        if self.algorithm.startswith("sha256"):
            return hashlib.sha256(data).digest()
        return xxhash.xxh3_128_digest(data)

    def chain(
        self,
        prompt: Prompt,
        block_size: int,
        path: str | None,
        lookahead: int = 0,
        parent: bytes | None = None,
    ) -> Iterator[bytes]:
        """The digest of each whole block. `path` is the adapter's, and `parent` the digest before the tokens."""
        tokens, digest = tuple(prompt.tokens), parent or self.digest(self.seed)
        has_keys = prompt.adapter or prompt.salt or prompt.media
        for end in range(block_size, len(tokens) - lookahead + 1, block_size):
            start = end - block_size
            keys: Any = self._extra_keys(prompt, start, end + lookahead, path) if has_keys else None
            if lookahead:
                keys = (keys, *tokens[end : end + lookahead])
            yield (digest := self.digest((digest, tokens[start:end], keys)))

    def _extra_keys(self, prompt: Prompt, start: int, end: int, path: str | None) -> tuple[Any, ...] | None:
        # A pickle depends on which equal strings are one object, and in the engine they all are.
        keys: list[tuple[Any, ...]] = []
        if prompt.adapter:
            keys.append(("lora", sys.intern(prompt.adapter), sys.intern(path or "")))
        for item, length in sorted(
            zip(prompt.media, prompt.media_lengths, strict=True), key=lambda m: m[0].offset
        ):
            if length is None:
                raise KvbusError(
                    "vLLM's hash depends on each media item's length; write it as ID@OFFSET+LENGTH"
                )
            if item.offset < end and item.offset + length > start:
                keys.append(("mm", sys.intern(item.id), item.offset - start))
        if prompt.salt and start == 0:
            keys.append(("cache_salt", sys.intern(prompt.salt)))
        return tuple(keys if self.tagged else [key[1:] if key[0] == "mm" else key[1] for key in keys]) or None


def likely_schemes(options: Options) -> Iterator[HashScheme]:
    """The schemes that an engine with these options may use, the likeliest first."""
    untagged = options.older_than(31)
    seeds = (_DEFAULT_SEED, _COMMON_SEED) if options.hash_seed is None else (options.hash_seed,)
    algorithms: Sequence[HashAlgorithm] = (
        options.hash_algo,
        "sha256",
        "sha256_cbor",
        "xxhash",
        "xxhash_cbor",
    )
    for seed in seeds:
        for algorithm in dict.fromkeys(algorithms):
            if seed != _DEFAULT_SEED or algorithm.startswith("sha256"):  # xxhash has no default seed
                yield HashScheme(algorithm, seed, not untagged)


def likely_chains(
    prompt: Prompt, orphan: Orphan, hash_size: int, options: Options
) -> dict[Hashable, Iterable[Hash]]:
    """For `Translator.native_chains`. vLLM hashes every `hash_size` tokens, and a block has its last hash."""
    path, step = options.adapter_paths.get(prompt.adapter or ""), orphan.block_size // hash_size

    def chain(scheme: HashScheme) -> Iterable[Hash]:
        digests = islice(scheme.chain(prompt, hash_size, path, orphan.lookahead), step - 1, None, step)
        return digests if isinstance(orphan.parent, bytes) else map(on_the_wire, digests)

    return {(scheme, hash_size, path): chain(scheme) for scheme in likely_schemes(options)}


def on_the_wire(digest: Hash) -> int:
    """The integer that events carry for a digest, unless the engine is set to send the bytes."""
    return int.from_bytes(digest[-8:]) if isinstance(digest, bytes) else digest


def digests(prompt: Prompt, block_size: int, options: Options) -> list[bytes]:
    """A prompt's digests under the scheme that the options name, for `kvbus hash`."""
    if options.hash_seed is None and (options.hash_algo.startswith("xxhash") or options.older_than(29)):
        raise KvbusError(
            "this hash starts from a random seed unless PYTHONHASHSEED is set; give it as `hash_seed`"
        )
    scheme = next(likely_schemes(options))
    if prompt.adapter and scheme.tagged and options.adapter_path is None:
        raise KvbusError("vLLM hashes an adapter's path too; give it as `adapter_path`")
    return list(scheme.chain(prompt, block_size, options.adapter_path, options.lookahead))
