"""Reads a radix tree's stores and removals before SGLang makes events of them, as those leave out the `extra_key`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvbus_sglang import native_hash
from kvbus_sglang.tap.common.errors import TapError
from kvbus_sglang.tap.serving.messages import Change, Cleared, Evicted, Held, Named, Tier
from kvbus_sglang.tap.serving.page_hashes import key_of, packed

_TIERS: dict[str | None, Tier] = {None: "gpu", "GPU": "gpu", "CPU_PINNED": "cpu"}
_LARGEST_TOKEN = 2**32 - 1  # the values that stand for media can be larger, and no query has those


class TreeEvents(ABC):
    """Collects one tree's changes.

    Args:
        cache: A UnifiedRadixCache, which is empty and has its events on.
        is_shared: Whether SGLang publishes the events too. If not, it is spared making them.
        guard: Calls a function with the arguments that follow, unless the tap is off, and never raises.
    """

    def __init__(self, cache: Any, *, is_shared: bool, guard: Callable[..., None]) -> None:
        self.page: int = cache.tree_core.page_size
        self.lookahead = int(cache.tree_core.is_eagle)
        self._recorder = cache.tree_core.kv_events
        self._is_shared = is_shared
        self._guard = guard
        self._changes: list[Change] = []
        self._attach()

    @abstractmethod
    def _attach(self) -> None:
        """Start collecting."""

    def take(self) -> list[Change]:
        """Return the changes since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def last_stored_page(self) -> int:
        """Return the hash of the page that was last stored on the device, since the last `take`."""
        self._changes = self.take()
        last = next(each for each in reversed(self._changes) if type(each) is Held and each.tier == "gpu")
        return int.from_bytes(last.hashes[-8:], "little", signed=True)

    def _stored(
        self,
        hashes: Sequence[int],
        parent: int | None,
        tokens: Sequence[int],
        medium: str | None,
        scope: tuple[str | None, str | None],
    ) -> None:
        if len(tokens) != len(hashes) * self.page + self.lookahead:
            raise TapError("the tree has stored part of a page")
        extra_key, salt = scope
        key = key_of(extra_key)
        named = Named(
            hashes=packed(hashes, key),
            tokens=np.minimum(np.array(tokens, np.int64), _LARGEST_TOKEN).astype("<u4").tobytes(),
            parent=None if parent is None else (parent ^ key) % 2**64,
            key=key,
            salt=salt,
        )
        self._changes += named, Held(named.hashes, "full", _tier_of(medium))

    def _removed(self, hashes: Sequence[int], medium: str | None, extra_key: str | None) -> None:
        self._changes.append(Evicted(packed(hashes, key_of(extra_key)), "full", _tier_of(medium)))


class RustTreeEvents(TreeEvents):
    """Stands between the Rust tree's queue of tuples and SGLang's recorder, which makes events of them."""

    def _attach(self) -> None:
        self._for_engine: list[Any] = []
        self._binding = self._recorder._binding
        self._recorder._binding = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_binding"], name)

    def take_events(self) -> list[Any]:
        """SGLang's recorder calls this."""
        self._drain()
        events, self._for_engine = self._for_engine, []
        return events

    def take(self) -> list[Change]:
        self._drain()
        return super().take()

    def _drain(self) -> None:
        if events := self._binding.take_events():
            if self._is_shared:
                self._for_engine += events
            self._guard(self._read, events)

    def _read(self, events: list[Any]) -> None:
        for event in events:
            match event:
                case ("block_stored", hashes, parent, tokens, _, medium, salt, _, extra_key, *_):
                    if self.lookahead:  # each token is paired with the next
                        tokens = [first for first, _ in tokens] + [tokens[-1][1]]
                    self._stored(hashes, parent, tokens, medium, (extra_key, salt))
                case ("block_removed", hashes, medium, extra_key):
                    self._removed(hashes, medium, extra_key)
                case ("all_blocks_cleared",):
                    self._changes.append(Cleared())
                case _:
                    raise TapError("the tree has made an event of an unknown form")


class PythonTreeEvents(TreeEvents):
    """Watches the calls with which the Python tree gives its nodes to SGLang's recorder."""

    def _attach(self) -> None:
        self._recorder.enabled = self._is_shared
        self._watch("record_store", self._node_stored)
        self._watch("record_remove", self._node_removed)
        self._watch("record_all_cleared", lambda: self._changes.append(Cleared()))

    def _watch(self, method: str, hook: Callable[..., None]) -> None:
        record = getattr(self._recorder, method)

        def watched(*args: Any, **kwargs: Any) -> None:
            record(*args, **kwargs)
            self._guard(hook, *args, **kwargs)

        setattr(self._recorder, method, watched)

    def _node_stored(self, node: Any, medium: str | None = None, **_: Any) -> None:
        key = node.key
        hashes = self._hashes_of(node)
        tokens = key.token_ids[: len(key) + self.lookahead]
        parent = self._recorder._parent_block_hash(node)
        self._stored(hashes, parent, tokens, medium, (key.extra_key, key.cache_salt))

    def _node_removed(self, node: Any, medium: str | None = None) -> None:
        self._removed(self._hashes_of(node), medium, node.key.extra_key)

    def _hashes_of(self, node: Any) -> list[int]:
        return native_hash.from_hex(self._recorder._node_event_hash_values(node))


def _tier_of(medium: str | None) -> Tier:
    if medium not in _TIERS:
        raise TapError("the tree has a tier of an unknown name")
    return _TIERS[medium]
