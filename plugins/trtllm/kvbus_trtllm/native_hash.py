"""The engine's own hashes of a whole prompt."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from kvbus.plugin import KvbusError, NativeHash, Prompt
from kvbus_trtllm import v1_hash, v2_hash
from kvbus_trtllm.options import Options
from kvbus_trtllm.salts import RULES, salt_id


def of_prompt(prompt: Prompt, block_size: int, options: Options) -> Sequence[int | str]:
    """Return the hash of each block. As in the engine, the last block may be short."""
    adapter = _adapter_id(prompt.adapter, options) if prompt.adapter else None
    is_v1 = options.hash_algo in (None, "v1_block_key")
    rule = options.salt_rule or ("stdhash" if is_v1 else "sha256")
    salt = salt_id(prompt.salt, rule) if prompt.salt else None
    if is_v1:
        return list(_v1_chain(prompt, block_size, adapter, salt))
    if prompt.media:
        raise KvbusError("V2 puts tokens of its own in a media item's place; leave out --media")
    keys = v2_hash.keys(v2_hash.root(adapter, salt), prompt.tokens, block_size, options.token_bytes or 4)
    return [key.hex() if options.hash_algo == "v2_sha256" else v2_hash.shorten(key) for key in keys]


def likely_chains(
    prompt: Prompt, size: int, adapter: int | None, as_bytes: bool, options: Options
) -> dict[Hashable, Iterable[NativeHash]]:
    """For `Translator.native_chains`. No event says which salt rule or token width a release has."""
    whole = replace(prompt, tokens=prompt.tokens[: len(prompt.tokens) // size * size])
    rules = [options.salt_rule] if options.salt_rule else list(RULES)
    chains: dict[Hashable, Iterable[NativeHash]] = {}
    for rule in rules if prompt.salt else [None]:
        salt = salt_id(prompt.salt, rule) if prompt.salt and rule else None
        if not as_bytes and options.hash_algo in (None, "v1_block_key"):
            chains["v1", rule, adapter] = _v1_chain(whole, size, adapter, salt)
        for width in [options.token_bytes] if options.token_bytes else [4, 8]:
            if as_bytes or options.hash_algo != "v1_block_key":
                keys = v2_hash.keys(v2_hash.root(adapter, salt), whole.tokens, size, width)
                chains[width, rule, adapter] = keys if as_bytes else map(v2_hash.shorten, keys)
    return chains


def _v1_chain(prompt: Prompt, block_size: int, adapter: int | None, salt: int | None) -> Iterator[int]:
    parent = 0
    for start in range(0, len(prompt.tokens), block_size):
        tokens = prompt.tokens[start : start + block_size]
        media = _media_keys(prompt, start, start + len(tokens))
        yield (parent := v1_hash.block_hash(parent, tokens, adapter, salt, media))


def _adapter_id(name: str, options: Options) -> int:
    number = options.listed().adapters.get(name)
    if number is None and not re.fullmatch(r"[0-9]{1,19}", name):
        raise KvbusError("TensorRT-LLM hashes an adapter's id; give that, or list it in a `scopes_file`")
    return int(name) if number is None else number


def _media_keys(prompt: Prompt, start: int, end: int) -> v1_hash.MediaKeys:
    keys = []
    items = sorted(zip(prompt.media, prompt.media_lengths, strict=True), key=lambda pair: pair[0].offset)
    for item, length in items:
        if length is None or not re.fullmatch(r"[0-9a-fA-F]{64}", item.id):
            raise KvbusError("write each media item as ID@OFFSET+LENGTH, with its 64 hex digits for ID")
        if item.offset < end and item.offset + length > start:
            keys.append((bytes.fromhex(item.id), max(start - item.offset, 0)))
    return keys
