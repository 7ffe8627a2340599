"""Works out the scope, which is the adapter and the salt, of each prompt's first block.

The events never name an adapter and seldom a salt. A first block whose scope cannot be found yet is kept, and
is tried again whenever the options or a router's request supply another adapter or salt.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvbus.plugin import Ledger, Scope
from kvbus_trtllm.options import Options
from kvbus_trtllm.solver import FirstBlock, Salts, Solution, Solver

MOST_LEARNED = 1024  # how many salts, and how many adapters, are remembered from requests
MOST_WAITING = 16_384
_LONGEST_LEARNED = 1024  # characters

_RENAMED = "an adapter's id was changed, so the blocks stored earlier were forgotten"


class _Waiting(msgspec.Struct, array_like=True):
    """A first block whose scope is not known yet."""

    evidence: FirstBlock
    solution: Solution | None  # if it has one, only the adapter's name is missing


class _Saved(msgspec.Struct):
    names: dict[int, str]
    salts: list[str]
    waiting: list[_Waiting]
    numbered: bool


class Scopes:
    """The known adapters and salts, and the first blocks that fit none of them."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self._ledger = ledger
        self._names: dict[int, str] = {}
        self._learned: dict[str, None] = {}  # salts from requests, least recently used first
        self._listed: dict[str, None] = {}
        self._waiting: dict[int | bytes, _Waiting] = {}
        self._prune_at = 0
        # Whether some blocks match by their adapter's id. They still do once the adapter has a name.
        self._numbered = False
        self.configure(options)

    def of_first_block(self, block: FirstBlock) -> Sequence[Scope | None]:
        """Return the scopes to name the block under. None is a scope that may be found later."""
        solution = self.solver.first_block(block, self._salts)
        if solution and (scope := self._named(solution)):
            if self._waiting.pop(block.hash, None) or self._ledger.block(block.hash):
                self._ledger.rescope(block.hash, scope)
            return (scope,)
        self._wait(_Waiting(block, solution))
        # The ledger can change only an unknown scope later, so the block is named twice: once with no scope,
        # and once under its adapter's id, by which it matches meanwhile.
        if solution and (number := str(solution.adapter_id)) not in self._names.values():
            self._numbered = True
            return None, Scope(number, solution.salt)
        return (None,)

    def configure(self, options: Options) -> None:
        """Take new options. An adapter that is no longer listed is kept, as the file may be half written."""
        listed, before = options.listed(), dict(self._names)
        self.solver = Solver(options, self._names)
        for name, number in listed.adapters.items():
            self._rename(number, name)
        new = [salt for salt in listed.salts if salt not in self._listed]
        self._listed = dict.fromkeys(listed.salts)
        self._salts = Salts([*self._listed | self._learned])
        self._retry(self._salts if self._names != before else Salts(new))

    def learn(self, scope: Scope, adapter_id: int | None) -> None:
        """Remember a request's salt and adapter. A request cannot rename an adapter that is known."""
        name, salt = scope
        if salt and len(salt) <= _LONGEST_LEARNED and salt not in self._listed:
            self._learn_salt(salt)
        if name and adapter_id is not None and self._may_learn(adapter_id, name):
            self._names[adapter_id] = name
            self._retry(self._salts)

    def id_of(self, adapter: str) -> int | None:
        return next((number for number, name in self._names.items() if name == adapter), None)

    def save(self) -> Any:
        saved = _Saved(self._names, list(self._learned), list(self._waiting.values()), self._numbered)
        return msgspec.msgpack.encode(saved)

    def restore(self, saved: Any, options: Options) -> None:
        state = msgspec.msgpack.decode(saved, type=_Saved)
        self._names, self._learned = state.names, dict.fromkeys(state.salts)
        self._waiting = {waiting.evidence.hash: waiting for waiting in state.waiting}
        self._listed, self._numbered = {}, state.numbered
        self.configure(options)

    def _learn_salt(self, salt: str) -> None:
        is_new = salt not in self._learned
        self._learned.pop(salt, None)
        self._learned[salt] = None
        if len(self._learned) > MOST_LEARNED:
            del self._learned[next(iter(self._learned))]
        if is_new:
            self._salts = Salts([*self._listed | self._learned])
            self._retry(Salts([salt]))

    def _may_learn(self, number: int, name: str) -> bool:
        names = self._names
        fits = 0 <= number < 2**64 and len(name) <= _LONGEST_LEARNED and len(names) < MOST_LEARNED
        return (
            fits and number not in names and name not in names.values() and not self._is_taken(name, number)
        )

    def _is_taken(self, name: str, number: int) -> bool:
        """Whether this name could be the id by which another adapter's blocks already match."""
        return self._numbered and name.isdigit() and name != str(number)

    def _rename(self, number: int, name: str) -> None:
        if self._names.get(number) == name:
            return
        stale = [old for old, called in self._names.items() if old == number or called == name]
        if stale or self._is_taken(name, number):
            self._ledger.clear()
            self._ledger.lost(_RENAMED)
            self._waiting.clear()
            self._numbered = False
        for old in stale:
            del self._names[old]
        self._names[number] = name

    def _named(self, solution: Solution) -> Scope | None:
        if solution.adapter_id is None:
            return Scope(None, solution.salt)
        name = self._names.get(solution.adapter_id)
        return Scope(name, solution.salt) if name else None

    def _wait(self, waiting: _Waiting) -> None:
        if len(self._waiting) >= self._prune_at:
            self._prune()
        if len(self._waiting) >= MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]
        self._waiting[waiting.evidence.hash] = waiting

    def _prune(self) -> None:
        self._waiting = {root: waiting for root, waiting in self._waiting.items() if self._ledger.block(root)}
        self._prune_at = 2 * len(self._waiting) + 64

    def _retry(self, candidates: Salts) -> None:
        self._prune()
        for root, waiting in list(self._waiting.items()):
            waiting.solution = waiting.solution or self.solver.first_block(waiting.evidence, candidates)
            if waiting.solution and (scope := self._named(waiting.solution)):
                self._ledger.rescope(root, scope)
                del self._waiting[root]
