"""vLLM's own block hash, for `kvbus hash`."""

import hashlib
import pickle
import sys
from typing import Any

import cbor2
import xxhash

from kvbus.plugin import KvbusError, Prompt
from kvbus_vllm.options import Options

_DEFAULT_SEED = "vllm-none-hash"


def on_the_wire(digest: bytes) -> int:
    return int.from_bytes(digest[-8:])


def digests(prompt: Prompt, block_size: int, options: Options) -> list[bytes]:
    tokens, lookahead = tuple(prompt.tokens), options.lookahead
    chain = [_digest(_seed(options), options)]
    for end in range(block_size, len(tokens) - lookahead + 1, block_size):
        start = end - block_size
        keys: Any = _extra_keys(prompt, start, end + lookahead, options)
        if lookahead:
            keys = (keys, *tokens[end : end + lookahead])
        chain.append(_digest((chain[-1], tokens[start:end], keys), options))
    return chain[1:]


def _seed(options: Options) -> str:
    if options.hash_seed is not None:
        return options.hash_seed
    if options.hash_algo.startswith("xxhash") or options.older_than(29):
        raise KvbusError(
            "this hash starts from a random seed unless PYTHONHASHSEED is set; give it as `hash_seed`"
        )
    return _DEFAULT_SEED


def _digest(value: object, options: Options) -> bytes:
    cbor = options.hash_algo.endswith("_cbor")
    data = cbor2.dumps(value, canonical=True) if cbor else pickle.dumps(value, protocol=5)
    return (
        hashlib.sha256(data).digest()
        if options.hash_algo.startswith("sha256")
        else xxhash.xxh3_128_digest(data)
    )


def _extra_keys(prompt: Prompt, start: int, end: int, options: Options) -> tuple[Any, ...] | None:
    # A pickle depends on which equal strings are one object, and in the engine they all are.
    keys: list[tuple[Any, ...]] = []
    tagged = not options.older_than(31)
    if prompt.adapter:
        if tagged and options.adapter_path is None:
            raise KvbusError("vLLM hashes an adapter's path too; give it as `adapter_path`")
        keys.append(("lora", sys.intern(prompt.adapter), sys.intern(options.adapter_path or "")))
    for item, length in sorted(
        zip(prompt.media, prompt.media_lengths, strict=True), key=lambda m: m[0].offset
    ):
        if length is None:
            raise KvbusError("vLLM's hash depends on each media item's length; write it as ID@OFFSET+LENGTH")
        if item.offset < end and item.offset + length > start:
            keys.append(("mm", sys.intern(item.id), item.offset - start))
    if prompt.salt and start == 0:
        keys.append(("cache_salt", sys.intern(prompt.salt)))
    return tuple(keys if tagged else [key[1:] if key[0] == "mm" else key[1] for key in keys]) or None
