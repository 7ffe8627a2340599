"""A load's stores and evictions in the form in which each engine sends them."""

from abc import ABC, abstractmethod
from typing import TypeAlias

import msgspec

from kvbus_sglang import native_hash

Event: TypeAlias = dict[str, object]


def batch(events: list[Event]) -> bytes:
    return msgspec.msgpack.encode([0.0, events, 0])


class Layout(ABC):
    """An engine with one kind of cache. Hashes are given as unsigned numbers, in prompt order."""

    name: str
    engine: str
    block_size: int

    @abstractmethod
    def stores(self, hashes: list[int], parent: int | None, tokens: list[int]) -> list[Event]: ...

    @abstractmethod
    def removals(self, hashes: list[int]) -> list[Event]:
        """The events for a chunk that is evicted."""

    def first_hash(self, tokens: list[int]) -> int | None:
        """The hash that a prompt's first block must have, if a bridge checks it."""
        return None


class Vllm(Layout):
    """A store has an entry of `extra_keys` for each block, and each block is removed by an event of its own."""

    name, engine = "vLLM", "vllm"

    def __init__(self, block_size: int = 16) -> None:
        self.block_size = block_size

    def stores(self, hashes: list[int], parent: int | None, tokens: list[int]) -> list[Event]:
        return [self._store(hashes, parent, tokens, group_idx=0, kv_cache_spec_kind="full_attention")]

    def removals(self, hashes: list[int]) -> list[Event]:
        return [self._removal(block, 0) for block in reversed(hashes)]

    def _store(self, hashes: list[int], parent: int | None, tokens: list[int], **group: object) -> Event:
        return {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": parent,
            "token_ids": tokens,
            "block_size": self.block_size,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [None] * len(hashes),
            **group,
        }

    def _removal(self, block: int, group: int) -> Event:
        return {"type": "BlockRemoved", "block_hashes": [block], "medium": "GPU", "group_idx": group}


class VllmHybrid(Vllm):
    """A window group beside full attention, as in gpt-oss, with a prefix kept resumable every 512 tokens.

    The window group's store repeats all the tokens, but lists only the blocks that it keeps.
    """

    name = "vLLM, hybrid"
    _WINDOW, _RETENTION_INTERVAL = 128, 512

    def stores(self, hashes: list[int], parent: int | None, tokens: list[int]) -> list[Event]:
        window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": self._WINDOW}
        return [
            self._store(self._kept(hashes), parent, tokens, group_idx=0, **window),
            self._store(hashes, parent, tokens, group_idx=1, kv_cache_spec_kind="full_attention"),
        ]

    def removals(self, hashes: list[int]) -> list[Event]:
        groups = enumerate((self._kept(hashes), hashes))
        return [self._removal(block, group) for group, blocks in groups for block in reversed(blocks)]

    def _kept(self, hashes: list[int]) -> list[int]:
        interval, window = self._RETENTION_INTERVAL // self.block_size, self._WINDOW // self.block_size
        return [block for after, block in enumerate(reversed(hashes)) if after % interval < window][::-1]


class SglangTokenPages(Layout):
    """SGLang's default page of one token. It stores and removes whole tree nodes, and its hashes are signed."""

    name, engine, block_size = "SGLang, page size 1", "sglang", 1

    def stores(self, hashes: list[int], parent: int | None, tokens: list[int]) -> list[Event]:
        store = {
            "type": "BlockStored",
            "block_hashes": [*map(_signed, hashes)],
            "parent_block_hash": None if parent is None else _signed(parent),
            "token_ids": tokens,
        }
        return [store | {"block_size": 1, "lora_id": None, "medium": "GPU"}]

    def removals(self, hashes: list[int]) -> list[Event]:
        return [{"type": "BlockRemoved", "block_hashes": [*map(_signed, hashes)], "medium": "GPU"}]

    def first_hash(self, tokens: list[int]) -> int:
        return native_hash.on_the_wire(native_hash.digests(tokens[:1], 1))[0] % 2**64


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


VLLM, VLLM_HYBRID, SGLANG = Vllm(), VllmHybrid(), SglangTokenPages()
