"""Notices when other weights are loaded under an adapter's old name.

From 0.31 vLLM hashes an adapter's path, so the old blocks can never be hit again. No event says so, but there
are three signs:

- A known first block is stored under another hash. That proves the change.
- /v1/models gives another path. That proves it too, but some seconds late.
- A store has a new `lora_id`. That id is not hashed, so it may be the same weights loaded again.

When the bridge cannot tell whether a block is old, it drops the block and says that answers may be too low.
"""

import msgspec

from kvbus.plugin import Ledger, Prompt, Scope, Tokens
from kvbus_vllm.events import Hash, Stored
from kvbus_vllm.native_hash import likely_schemes, on_the_wire
from kvbus_vllm.options import Options

_MOST_ADAPTERS = 4096
_REMEMBERED = 8  # earlier ids and paths of each adapter

_UNSURE = "an adapter was loaded again under its name, and some of its dropped blocks may still be in use"


class FirstBlock(msgspec.Struct, frozen=True):
    """A prompt's first block, whose hash shows under which path it was computed."""

    tokens: tuple[int, ...]  # with any lookahead
    block_size: int
    salt: str | None
    hash: Hash


class Adapter(msgspec.Struct):
    ids: tuple[int, ...] = ()  # the latest is last, as in `paths`
    paths: tuple[str, ...] = ()
    has_blocks: bool = False  # whether it has stored any since they were last dropped
    oldest: FirstBlock | None = None  # if the earliest of those stores began with one
    latest: FirstBlock | None = None
    keeps_old_names: bool = False  # whether blocks that were dropped can still be found
    hash_changed: bool = False  # since the path was last seen to change
    unsure: bool = False  # whether the last reload may have been of the same weights
    lost_blocks: bool = False  # whether blocks of the present weights may have been dropped


class Adapters:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._options = Options()
        self._adapters: dict[str, Adapter] = {}

    def configure(self, options: Options) -> None:
        self._options = options
        for name, path in options.adapter_paths.items() if not options.older_than(31) else ():
            adapter = self._adapter(name)
            if adapter.paths[-1:] != (path,):
                if adapter.paths:
                    self._path_changed(name, adapter, path)
                adapter.paths = (*adapter.paths, path)[-_REMEMBERED:]

    def admits(self, event: Stored, first: FirstBlock | None) -> bool:
        """Look for a reload in a GPU store of an adapter. Return False if it is of weights since replaced."""
        name = event.lora_name
        if not name or self._options.older_than(31):
            return True
        adapter, number = self._adapter(name), event.lora_id
        if number in adapter.ids[:-1]:  # from a request that was already running
            return False
        new_id = number is not None and adapter.ids[-1:] != (number,)
        reloaded = new_id and adapter.has_blocks
        if new_id and number is not None:
            adapter.ids = (*adapter.ids, number)[-_REMEMBERED:]

        if first and (others := self._other_hashes(name, first)):
            if reloaded or not adapter.keeps_old_names or any(map(self._is_held, others)):
                # Prompts that were stored since that old block may already be of the new weights.
                is_first_sign = reloaded or not adapter.latest or adapter.latest.tokens == first.tokens
                self._drop(name, adapter, keep_names=False)
                adapter.lost_blocks = not is_first_sign
            adapter.unsure, adapter.hash_changed = False, True
        elif reloaded:
            self._drop(name, adapter, keep_names=True)
            adapter.unsure = True
        if not adapter.has_blocks:
            adapter.oldest = first
        adapter.has_blocks, adapter.latest = True, first or adapter.latest
        if reloaded or first:
            self._label()
        return True

    def clear(self) -> None:
        """The engine's cache is empty."""
        self._adapters = {
            name: Adapter(each.ids[-1:], each.paths[-1:]) for name, each in self._adapters.items()
        }
        self._label()

    def save(self) -> dict[str, Adapter]:
        return {name: msgspec.structs.replace(adapter) for name, adapter in self._adapters.items()}

    def restore(self, saved: dict[str, Adapter]) -> None:
        self._adapters = saved
        self._label()

    def _adapter(self, name: str) -> Adapter:
        if name not in self._adapters and len(self._adapters) >= _MOST_ADAPTERS:
            unlisted = (each for each in self._adapters if each not in self._options.adapter_paths)
            if (oldest := next(unlisted, None)) is not None and self._adapters.pop(oldest).has_blocks:
                self._ledger.clear_adapter(oldest)
                self._ledger.skip(
                    f"the engine has had over {_MOST_ADAPTERS} adapters, so the oldest were dropped"
                )
        return self._adapters.setdefault(name, Adapter())

    def _path_changed(self, name: str, adapter: Adapter, path: str) -> None:
        if adapter.hash_changed or self._hashes_under(name, adapter.oldest, path):
            adapter.unsure = False  # the events showed it first, and the old blocks have gone already
        elif not adapter.has_blocks or self._hashes_under(name, adapter.latest, adapter.paths[-1]):
            self._drop(name, adapter, keep_names=False)
            adapter.unsure = adapter.lost_blocks = False
        else:
            self._drop(name, adapter, keep_names=True)
            adapter.lost_blocks = True
        adapter.lost_blocks |= path in adapter.paths  # the blocks from its earlier time are valid again
        adapter.hash_changed = False
        self._label()

    def _hashes_under(self, name: str, block: FirstBlock | None, path: str) -> bool:
        if not block:
            return False
        prompt, lookahead = Prompt(block.tokens, name, block.salt), len(block.tokens) - block.block_size
        chains = (
            scheme.chain(prompt, block.block_size, path, lookahead)
            for scheme in likely_schemes(self._options)
        )
        return any(on_the_wire(next(chain)) == on_the_wire(block.hash) for chain in chains)

    def _other_hashes(self, name: str, first: FirstBlock) -> list[int]:
        if self._ledger.block(first.hash):
            return []
        return self._ledger.find(Tokens(first.tokens), scope=Scope(name, first.salt))

    def _is_held(self, block: int) -> bool:
        found = self._ledger.block(block)
        return bool(found and found.held)

    def _drop(self, name: str, adapter: Adapter, *, keep_names: bool) -> None:
        self._ledger.clear_adapter(name, keep_names=keep_names)
        adapter.has_blocks, adapter.oldest, adapter.latest = False, None, None
        adapter.keeps_old_names = keep_names

    def _label(self) -> None:
        is_unsure = any(adapter.unsure or adapter.lost_blocks for adapter in self._adapters.values())
        self._ledger.caveat("low", _UNSURE, applies=is_unsure)
