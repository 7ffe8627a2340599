"""Puts one rank's batches in order, and notices gaps and restarts. No I/O and no clock.

An engine numbers its batches from 0 in each life, and says nothing else about lives. So:

- A number past the one that is due is a gap. Replay is asked once; what it cannot fill is a loss.
- A number below it is a repeat if its content is what was seen before, and otherwise a new life.
- A broken connection may hide a new life, even if the next number is the very one due. Only replay can
  prove otherwise, by giving back the last batch that was applied.
- In doubt, the holds go and no number is due. Batch 0 then starts afresh; any other goes on with less.
- When the engine is quiet, replay is asked for anything newer, as nothing else shows a lost last batch.
"""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec

from kvbus.base.terms import State

REPLAY_TIMEOUT = 2.0
QUIET = 1.0
_STRAGGLING = 5.0
_REMEMBERED = 1024  # batches by which a repeat can be told from a new life
_MOST_PENDING = 64 << 20  # bytes of live batches that wait for a replay
_LAST_NUMBER = 2**64 - 2
_UNSEEN = "the engine's events from before the bridge connected have not been seen"


class Sink(Protocol):
    def apply(self, events: Any) -> None: ...

    def lose(self, reason: str) -> None: ...

    def warn(self, problem: str) -> None: ...

    def restart(self) -> None:
        """The engine's life begins here, with an empty cache."""


class Numbered(msgspec.Struct, gc=False):
    sequence: int
    fingerprint: int  # of the content, in 32 bits; 0 where a batch is never repeated
    events: Any
    size: int = 0  # of its message, in bytes


class _Live(NamedTuple):
    batch: Numbered
    onward: bool  # its number is past that of the live batch before it
    asked: bool = False  # replay has had its chance to fill the gap before it


@dataclass
class _Request:
    start: int
    deadline: float
    urgent: bool  # something is known to be missing, so the worker is hidden meanwhile
    progressed: bool = False


class Sequencer:
    def __init__(self, sink: Sink, ask: Callable[[int], None] | None, gap_cause: str) -> None:
        self.ask = ask  # for a replay from a number, in place of any earlier request
        self.gaps = 0
        self._sink, self._gap_cause = sink, gap_cause
        self._due: int | None = None
        self._fingerprints = array("I", bytes(4 * _REMEMBERED))
        self._remembered_from = 0
        self._connected: bool | None = None
        self._unproven = self._frozen = self._replay_works = self._warned = self.behind = False
        self._request: _Request | None = None
        self._pending: deque[_Live] = deque()  # while a replay is awaited
        self._pending_bytes, self._last_live = 0, -1
        self._heard_at = self._stragglers_until = 0.0
        sink.lose(_UNSEEN)

    @property
    def state(self) -> State:
        if self._connected is None:
            return "connecting"
        if not self._connected or self._frozen:
            return "down"
        return (
            "syncing" if self._pending or self.behind or (self._request and self._request.urgent) else "live"
        )

    @property
    def last(self) -> tuple[int, int] | None:
        """The number and fingerprint of the last batch applied, if the ledger is true as of that one."""
        return (self._due - 1, self._fingerprints[(self._due - 1) % _REMEMBERED]) if self._due else None

    def resume(self, last: tuple[int, int] | None) -> None:
        """The sink has been restored to an earlier state. It counts only if replay proves the same life."""
        if last and self.ask:
            self._remembered_from, self._due, self._unproven = last[0], last[0] + 1, True
            self._fingerprints[last[0] % _REMEMBERED] = last[1]
        else:
            self._sink.lose(_UNSEEN)

    def frozen(self, frozen: bool) -> None:
        """The engine's process has stopped answering, or answers again, on a connection that still stands."""
        self._frozen = frozen

    def stalled(self, now: float) -> None:
        """The bridge itself did not run for a while, which is no fault of the engine's."""
        if self.ask and self._connected:
            self._replay(now, urgent=True)

    def connected(self, now: float) -> None:
        if not self._connected:
            self._connected, self._frozen = True, False
            if self.ask:
                self._replay(now, urgent=True)

    def disconnected(self) -> None:
        if self._connected:
            self._connected, self._request, self._last_live = False, None, -1
            self._pending, self._pending_bytes, self.behind = deque(), 0, False
            self._unproven = bool(self._due)
            if not self.ask:
                self._doubt("the connection to the engine broke, and without replay it may have restarted")

    def live(self, batch: Numbered, now: float) -> bool:
        """Says whether the state may have changed."""
        sequence, before = batch.sequence, self._last_live
        self._heard_at, self._last_live = now, sequence
        if sequence == self._due and self._connected and not (self._request or self._frozen):
            self._accept(batch)
            return False
        self._frozen = False
        self.connected(now)
        if sequence == self._due and not (self._pending or self._unproven):
            self._accept(batch)
        else:
            self._offer(_Live(batch, sequence > before), now)
        return True

    def replayed(self, batch: Numbered, now: float) -> None:
        request = self._answered(now)
        if not request:
            return
        if self._unproven and not self._is_repeat(batch):
            self._doubt("the connection to the engine broke, and replay does not show the same engine life")
            if batch.sequence <= request.start and batch.sequence:
                self._replay(now, urgent=True)
                return
        self._unproven, self._stragglers_until = False, now + _STRAGGLING
        while self._pending and (earlier := self._pending[0].batch).sequence < batch.sequence:
            if earlier.sequence == (self._due or 0):  # it has left the replay buffer, but came live
                self._accept(earlier)
            elif not self._is_repeat(earlier):
                break
            self._pending.popleft()
        if self._due is not None and batch.sequence < self._due:
            return
        if request.progressed and batch.sequence != self._due:  # the replay itself has a hole
            self._replay(now, urgent=True)
            return
        request.progressed = request.urgent = True
        self._accept(batch)

    def replay_ended(self, now: float) -> None:
        if not self._answered(now):
            return
        if self._unproven:
            self._doubt("the engine restarted")
            self._replay(now, urgent=True)
            return
        if self._due is None and not self._pending:  # it has published nothing yet
            self._sink.restart()
            self._due = self._remembered_from = 0
        self._finish(now, failed=False)

    def tick(self, now: float) -> None:
        request = self._request
        if not request:
            if self.ask and self._connected and now - self._heard_at >= QUIET:
                self._replay(now, urgent=False)
        elif now >= request.deadline:
            if request.progressed:  # the end of a long answer can be dropped
                self._replay(now, urgent=True)
                return
            if not (self._replay_works or self._warned):
                self._sink.warn("replay does not answer, so a lost batch cannot be repaired; check `replay`")
                self._warned = True
            self._frozen |= self._replay_works and now - self._heard_at >= REPLAY_TIMEOUT
            self._heard_at = now
            self._finish(now, failed=True)

    def _offer(self, live: _Live, now: float) -> None:
        batch = live.batch
        if self._request:
            if self._unproven or not self._is_repeat(batch):
                self._pending.append(live)
                self._pending_bytes += batch.size + 1024  # decoded, even a small one takes room
            if self._pending_bytes > _MOST_PENDING:
                self._finish(now, failed=True)
            return
        if self._due is not None and batch.sequence < self._due:
            # A replay can run ahead of the live socket by more batches than are remembered.
            straggler = live.onward and now < self._stragglers_until and not self._remembers(batch.sequence)
            if straggler or self._is_repeat(batch):
                return
            if live.onward and now < self._stragglers_until:  # one connection, and two stories
                self._sink.warn("replay contradicts the live events, so it is not used; check `replay`")
                self.ask = None
            self._doubt("the engine restarted, and the first events of its new life were missed")
        if batch.sequence != (self._due or 0) and not live.asked:
            self.gaps += self._due is not None
            if self.ask:
                self._pending.append(live._replace(asked=True))
                self._replay(now, urgent=True)
                return
        self._accept(batch)

    def _accept(self, batch: Numbered) -> None:
        sequence = batch.sequence
        if sequence != self._due:
            if sequence == 0:
                self._sink.restart()
            elif self._due is not None:
                self._sink.lose(f"events were lost: {self._gap_cause}")
            self._remembered_from = sequence
        self._due = sequence + 1
        self._fingerprints[sequence % _REMEMBERED] = batch.fingerprint
        self._sink.apply(batch.events)

    def _remembers(self, sequence: int) -> bool:
        due = self._due
        return due is not None and max(self._remembered_from, due - _REMEMBERED) <= sequence < due

    def _is_repeat(self, batch: Numbered) -> bool:
        known = self._fingerprints[batch.sequence % _REMEMBERED]
        return self._remembers(batch.sequence) and known == batch.fingerprint != 0

    def _doubt(self, reason: str) -> None:
        if self._due is not None:
            self._sink.lose(reason)
        self._due, self._unproven = None, False

    def _replay(self, now: float, *, urgent: bool) -> None:
        start = min((self._due or 0) - self._unproven, _LAST_NUMBER)
        self._request = _Request(start, now + REPLAY_TIMEOUT, urgent)
        if self.ask:
            self.ask(start)

    def _answered(self, now: float) -> _Request | None:
        if self._request:
            self._request.deadline = now + REPLAY_TIMEOUT
            self._heard_at, self._frozen, self._replay_works = now, False, True
        return self._request

    def _finish(self, now: float, *, failed: bool) -> None:
        if self._unproven:
            self._doubt("the connection to the engine broke, and its replay socket does not answer")
        pending, self._pending, self._request = self._pending, deque(), None
        self._pending_bytes = 0
        for live in pending:
            self._offer(live._replace(asked=True) if failed else live, now)
