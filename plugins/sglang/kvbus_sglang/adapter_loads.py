"""Keeps the blocks of an adapter's earlier load from matching once its name has been loaded again.

SGLang caches an adapter's blocks under an id that is new with each load. Events give only the adapter's name,
and none is sent when it is unloaded, so the old blocks stay in the cache although no request can use them.

If the server reports its ids, each prompt's first page is checked against the id of the current load. Without
them, the only sign of a new load is a known first page that returns under another hash.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from kvbus.plugin import Ledger, Scope, Tokens
from kvbus_sglang.scopes import FirstPage

_MOST_WAITING = 4096


class _Saved(msgspec.Struct):
    ids: dict[str, str] | None = None
    doubted: set[str] = set()
    guessed: set[str] = set()


class AdapterLoads:
    """Decides whether a prompt belongs to its adapter's current load, and drops the blocks of earlier loads.

    Attributes:
        doubted: The adapters whose latest prompt was not of the load that the server last reported. Either they
            have been loaded again since, or that request had an `extra_key`.
        guessed: The adapters whose blocks were dropped on the evidence of events alone, since the last flush.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._ids: dict[str, str] | None = None
        self.clear()

    def clear(self) -> None:
        """Forget what was learned of the cache's contents, because it has been emptied."""
        self.doubted: set[str] = set()
        self.guessed: set[str] = set()
        # The first pages of no known load, oldest first. They have salts, so checkpoints leave them out.
        self._waiting: dict[int, FirstPage] = {}

    def admit(self, page: FirstPage, tokens: Tokens) -> Scope | None:
        """Return the scope in which to name a first page with these `tokens`, or None if that is not known."""
        adapter = page.scope.adapter or ""
        if self._ids is None:
            self._look_for_earlier_load(adapter, page, tokens)
        elif not self._check(adapter, page):
            self._waiting.pop(page.sent, None)
            self._waiting[page.sent] = page
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
            return None
        return page.scope

    def set_ids(self, ids: Mapping[str, str] | None) -> None:
        """Take the ids that the server now reports, or None if it reports none."""
        former, self._ids = self._ids, None if ids is None else dict(ids)
        if ids is None:
            self.doubted.clear()
            return
        changed = {name for name in (*(former or ()), *ids) if (former or {}).get(name) != ids.get(name)}
        for adapter in changed & (former or {}).keys():
            self._ledger.clear_adapter(adapter)
            self.doubted.discard(adapter)
        for page in list(self._waiting.values()):
            if page.scope.adapter in changed and self._check(page.scope.adapter or "", page):
                self._ledger.rescope(page.sent, page.scope)
                del self._waiting[page.sent]

    def save(self) -> Any:
        return msgspec.to_builtins(_Saved(self._ids, self.doubted, self.guessed))

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _Saved)
        self._ids, self.doubted, self.guessed = state.ids, state.doubted, state.guessed

    def _check(self, adapter: str, page: FirstPage) -> bool:
        """Return whether the page is of the current load. An id is never used twice, so that ends any doubt."""
        adapter_id = (self._ids or {}).get(adapter)
        if page.is_of_load(adapter_id):
            self.doubted.discard(adapter)
            return True
        if adapter_id is not None:
            self.doubted.add(adapter)
        return False

    def _look_for_earlier_load(self, adapter: str, page: FirstPage, tokens: Tokens) -> None:
        # A page that is held already is being stored again, in another tier, and says nothing new.
        if (known := self._ledger.block(page.sent)) and known.held:
            return
        others = [each for each in self._ledger.find(tokens, scope=page.scope) if each != page.sent % 2**64]
        # The names of dropped blocks stay. Once they have been dropped, only a held one is news.
        if adapter in self.guessed:
            others = [each for each in others if (block := self._ledger.block(each)) and block.held]
        if others:
            self._ledger.clear_adapter(adapter, keep_names=True)
            self.guessed.add(adapter)
