"""Gives the ledger the blocks that an engine announced before the bridge was listening.

An engine announces a block once. So a bridge that starts late sees stores whose parent it has never heard of, and
can place nothing under a hot system prompt until the engine restarts. But it may know that prompt's tokens: from a
router in the same process, or from the operator's list.

When a store with such a parent arrives, the plugin hashes the known prompts as the engine does. If one of them has
that parent's hash, its blocks up to there get their names. Nothing is taken on trust: the hash proves the chain, and
the store that follows proves that the engine holds it. A worker with no such stores costs no hashing.

Hashing shares one budget of time. A parent that runs out of it waits, and is named later. Its prefix then matches
after the next store under it.
"""

import itertools
import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvbus.bridge.events.worker import BridgeWorker
from kvbus.plugin import NativeHash, Orphan, Prompt, Scope, Tokens

_SHARE_OF_TIME = 0.1
_LONGEST_BURST = 0.025  # seconds
_SLICE = 4096  # tokens that are hashed between looks at the clock
# How much is kept of the prompts that were routed to one worker.
_ROUTED_PROMPTS, _ROUTED_TOKENS, _ROUTED_SECONDS = 64, 1 << 20, 120.0
_ALL_ROUTED_TOKENS = 4 << 20  # for all workers together
_MOST_WAITING = 64


class HashBudget:
    """The time that a bridge may spend on hashing prompts, for all of its workers."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._left, self._at = _LONGEST_BURST, clock()

    def deadline(self) -> float:
        """Start some work, and return the time by which it must stop. Call `stop` afterwards."""
        now = self.clock()
        self._left, self._at = min(self._left + (now - self._at) * _SHARE_OF_TIME, _LONGEST_BURST), now
        return now + self._left

    def stop(self) -> None:
        now = self.clock()
        self._left, self._at = self._left - (now - self._at), now


class _Chain:
    """A prompt's native hashes under one scheme, as far as they have been computed. They are kept packed."""

    def __init__(self, hashes: Iterable[NativeHash]) -> None:
        self._rest: Iterator[NativeHash] | None = iter(hashes)
        self._packed = bytearray()

    def extend(self, blocks: int) -> bool:
        """Compute some more hashes. Return False if there were none left."""
        more = b"".join(map(_packed, itertools.islice(self._rest or (), blocks)))
        self._packed += more
        self._rest = self._rest if more else None
        return bool(more)

    def up_to(self, last: NativeHash) -> Sequence[NativeHash]:
        """The hashes up to and including `last`, or none if it is not among those computed."""
        wanted = _packed(last)
        at, width = self._packed.find(wanted), len(wanted)
        if at < 0 or at % width:
            return ()
        found = bytes(self._packed[: at + width])
        return (
            array("Q", found)
            if isinstance(last, int)
            else [found[n : n + width] for n in range(0, at + 1, width)]
        )


class KnownPrompt:
    """A prompt with the chains that have been computed for it, which all the workers that know it share."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = replace(prompt, tokens=array("I", prompt.tokens))
        self.chains: dict[tuple[object, ...], _Chain] = {}


class _Routed(NamedTuple):
    known: KnownPrompt
    expires: float


class RoutedPrompts:
    """The prompts that were lately routed to each worker, within one bound for the whole process."""

    def __init__(self) -> None:
        self._by_worker: dict[BridgeWorker, deque[_Routed]] = {}
        self._tokens: Counter[BridgeWorker] = Counter()

    def of(self, worker: BridgeWorker) -> Sequence[_Routed]:
        """The oldest is first."""
        return self._by_worker.get(worker, ())

    def add(self, worker: BridgeWorker, prompt: Prompt, now: float) -> None:
        if len(prompt.tokens) > _ROUTED_TOKENS:
            return
        self._by_worker.setdefault(worker, deque()).append(
            _Routed(KnownPrompt(prompt), now + _ROUTED_SECONDS)
        )
        self._tokens[worker] += len(prompt.tokens)
        while self._tokens[worker] > _ROUTED_TOKENS or len(self.of(worker)) > _ROUTED_PROMPTS:
            self._forget_oldest(worker)
        while self._tokens.total() > _ALL_ROUTED_TOKENS:
            self._forget_oldest(min(self._by_worker, key=lambda each: self.of(each)[0].expires))

    def expire(self, now: float) -> None:
        for worker in list(self._by_worker):
            while (routed := self.of(worker)) and routed[0].expires < now:
                self._forget_oldest(worker)

    def _forget_oldest(self, worker: BridgeWorker) -> None:
        self._tokens[worker] -= len(self._by_worker[worker].popleft().known.prompt.tokens)
        if not self._by_worker[worker]:
            del self._by_worker[worker], self._tokens[worker]


class PromptRecognizer:
    """The prompts that one worker may hold without the bridge having seen them stored."""

    def __init__(self, worker: BridgeWorker, budget: HashBudget, routed: RoutedPrompts) -> None:
        self._worker, self._budget = worker, budget
        self._hot: Sequence[KnownPrompt] = []
        self._routed = routed
        self._waiting: deque[Orphan] = deque(maxlen=_MOST_WAITING)
        self._confirmed: set[Hashable] = set()  # the schemes that this engine has been seen to use

    def supply(self, hot: Sequence[KnownPrompt]) -> bool:
        """Take the operator's prompts for this worker. Return whether they have changed."""
        changed, self._hot = hot != self._hot, hot
        self._watch_for_orphans()
        return changed

    def routed(self, prompt: Prompt) -> None:
        """Take note of a prompt that is about to be sent to the worker."""
        self._routed.add(self._worker, prompt, self._budget.clock())
        self._watch_for_orphans()

    def tick(self) -> bool:
        """Go on with the parents that ran out of time. Return whether there were any."""
        ledger = self._worker.idle_ledger  # it is a new one after each restart of the engine
        if not ledger:
            return False
        is_needed = (self._hot or self._routed.of(self._worker)) and not ledger.complete
        ledger.before_orphans(self._before_orphan if is_needed else None)
        if not is_needed:
            self._waiting.clear()
        had_work = bool(self._waiting)
        while self._waiting and self._recognize(self._waiting[-1]):
            self._waiting.pop()
        return had_work

    def _watch_for_orphans(self) -> None:
        self._worker.queue.run(lambda: self._worker.ledger.before_orphans(self._before_orphan))

    def _before_orphan(self, orphan: Orphan) -> None:
        if not self._recognize(orphan):
            self._waiting.append(orphan)

    def _recognize(self, orphan: Orphan) -> bool:
        """Name the orphan's ancestors if some prompt has them. Return False if the time ran out first."""
        deadline = self._budget.deadline()
        try:
            return self._search(orphan, deadline)
        except Exception as error:  # the store itself must still be applied
            self._worker.log_plugin_error("hash a known prompt", error)
            return True
        finally:
            self._budget.stop()

    def _search(self, orphan: Orphan, deadline: float) -> bool:
        ledger = self._worker.ledger
        parent = ledger.block(orphan.parent)
        if parent and parent.placed:
            return True
        # Most orphans are the next block of an old request, and searching the operator's prompts for each would
        # use up the budget. A prefix that requests share ends in a block that is unknown, or that has a child.
        hot = self._hot if not parent or parent.has_children else ()
        prompts = [*(each.known for each in reversed(self._routed.of(self._worker))), *hot]
        for known, scheme, chain in self._chains(prompts, orphan):
            while not (hashes := chain.up_to(orphan.parent)):
                if self._budget.clock() > deadline:
                    return False
                if not chain.extend(math.ceil(_SLICE / orphan.block_size)):
                    break
            else:
                self._confirmed.add(scheme)
                prompt, size, lookahead = known.prompt, orphan.block_size, orphan.lookahead
                tokens = Tokens(prompt.tokens[: len(hashes) * size + lookahead])
                scope = Scope(prompt.adapter, prompt.salt)
                ledger.name(hashes, tokens, size, parent=None, scope=scope, lookahead=lookahead)
                return True
        return True

    def _chains(
        self, prompts: list[KnownPrompt], orphan: Orphan
    ) -> Iterator[tuple[KnownPrompt, Hashable, _Chain]]:
        """Each prompt's likeliest chain, and then the others of those for which no scheme is confirmed."""
        others = []
        for known in prompts:
            offered = self._worker.translator.native_chains(known.prompt, orphan)
            schemes = [scheme for scheme in offered if scheme in self._confirmed] or list(offered)
            for number, scheme in enumerate(schemes):
                key = (
                    self._worker.profile.engine.name,
                    orphan.block_size,
                    orphan.lookahead,
                    type(orphan.parent),
                    scheme,
                )
                if key not in known.chains:
                    known.chains[key] = _Chain(offered[scheme])
                if number:
                    others.append((known, scheme, known.chains[key]))
                else:
                    yield known, scheme, known.chains[key]
        yield from others


def _packed(native: NativeHash) -> bytes:
    return array("Q", [native % 2**64]).tobytes() if isinstance(native, int) else native
