"""Slow, obvious models of the native structures."""

import math
import struct
from collections import Counter

from blake3 import blake3

PRIME = 2**61 - 1
MASK = 2**64 - 1
LEADS, FIRST = 5, 8


def siphash13(key, word):
    k0, k1 = struct.unpack("<2Q", key)
    v = [k0 ^ 0x736F6D6570736575, k1 ^ 0x646F72616E646F6D, k0 ^ 0x6C7967656E657261, k1 ^ 0x7465646279746573]

    def rotate(i, bits):
        v[i] = (v[i] << bits | v[i] >> (64 - bits)) & MASK

    def round_():
        for a, b, bits, turns in ((0, 1, 13, True), (2, 3, 16, False), (0, 3, 21, False), (2, 1, 17, True)):
            v[a] = (v[a] + v[b]) & MASK
            rotate(b, bits)
            v[b] ^= v[a]
            if turns:
                rotate(a, 32)

    for message in (word, 8 << 56):
        v[3] ^= message
        round_()
        v[0] ^= message
    v[2] ^= 0xFF
    for _ in range(3):
        round_()
    return v[0] ^ v[1] ^ v[2] ^ v[3]


def prefix_hash(tokens, model, adapter=None, salt=None, media=(), secret=b""):
    """The canonical hash of all of `tokens`, straight from its definition."""
    material = blake3(secret, derive_key_context="kvbus canonical hash 1").digest(64)
    base = 2 + int.from_bytes(material[:8], "little") % (PRIME - 3)

    def digest(*texts):
        data = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)
        return int.from_bytes(blake3(data, key=material[24:56]).digest(8), "little") % PRIME

    marks = {offset: digest("media", name) for name, offset in media}
    state = digest("scope", model, adapter or "", salt or "")
    for position, token in enumerate(tokens):
        state = (state * base + token + marks.get(position, 0)) % PRIME
    return siphash13(material[8:24], state)


def apply_changes(entries, hashes, marks):
    """Apply packed changes to a dict of hash to mark."""
    for (value,), mark in zip(struct.iter_unpack("<Q", hashes), marks, strict=True):
        if mark:
            entries[value] = mark
        else:
            del entries[value]
    return entries


class Cache:
    """An engine's cache. A block is its whole prefix: a tuple of tokens, behind a scope and a variant.

    Blocks that differ in variant alone are different to the engine, and alike to a query.
    """

    def __init__(self, groups, rules):
        self.rules = rules
        self.groups = groups  # each a block size, a kind, and the kind's sizes
        self.copies = Counter()  # by block, group and tier

    @property
    def block_size(self):
        return math.lcm(*(size for size, *_ in self.groups))

    def needed(self, group, length):
        size, kind, *sizes = self.groups[group]
        ends = list(range(size, length + 1, size))
        if kind == "last":
            window, sink = sizes
            return ends[-window:] + ends[:sink]
        if kind == "chunk":
            return [end for end in ends if end > length // sizes[0] * sizes[0]]
        return ends

    def tier(self, block):
        """The fastest tier from which the engine resumes at this block, or None."""
        *origin, tokens = block
        rules, length = self.rules, len(tokens)
        if length <= rules.minimum_hit:
            return None
        if self.serves(block, [0]):
            return 0
        shorter = range(self.block_size, length, self.block_size)
        gpu_hit = max((end for end in shorter if self.serves((*origin, tokens[:end]), [0])), default=0)
        if length % rules.offload_step or length - gpu_hit < rules.offload_gain:
            return None
        first, past = (1, gpu_hit) if rules.offload_alone else (0, 0)
        return next((tier for tier in range(1, 4) if self.serves(block, range(first, tier + 1), past)), None)

    def serves(self, block, tiers, past=0):
        """Whether these tiers have all that every group needs after the first `past` tokens."""
        *origin, tokens = block
        return any(count for (held, _, _), count in self.copies.items() if held == block) and all(
            any(self.copies[(*origin, tokens[:end]), group, tier] for tier in tiers)
            for group in range(len(self.groups))
            for end in self.needed(group, len(tokens))
            if end > past
        )

    def entries(self, is_known):
        """(Scope, tokens) to mark, for the blocks that `is_known` accepts and those that lead to them."""
        marks, size = {}, self.block_size
        for block in {block for block, _, _ in self.copies}:
            scope, _, tokens = block
            if len(tokens) % size or not is_known(block) or (tier := self.tier(block)) is None:
                continue
            for end in range(size, len(tokens) + 1, size):
                mark = tier + 1 if end == len(tokens) else LEADS
                marks[scope, tokens[:end]] = min(mark, marks.get((scope, tokens[:end]), LEADS))
        return {key: mark + FIRST * (len(key[1]) == size) for key, mark in marks.items()}
