"""Puts one rank's batches of events in order, and notices gaps and engine restarts.

An engine numbers its batches from 0 each time that it starts. We call the time from one start to the next
an engine life. A batch does not say which life it belongs to, so the sequencer has to infer restarts from
the numbers. Batches arrive on two paths. Live batches are published as they happen, and can be dropped.
Replayed batches come from the engine's replay socket, if it has one, which resends its recent batches
from a given number.

The sequencer is in one of four states. It is `connecting` until the first connection. It is `down` while
the connection is broken or the engine's process does not answer. It is `syncing` while batches are known
to be missing, or while the bridge is too far behind the engine. Otherwise it is `live`, which is the only
state in which consumers match prompts against the worker.

The invariant is that the sink never keeps a block that the engine may have removed unseen. Batches are
applied in order and at most once. Wherever one may have been missed, the sequencer first calls
`Sink.lose`, which drops every block that the worker was believed to hold. These rules follow:

- A number above the expected one is a gap. The sequencer requests a replay once, and queues live batches
  until it ends. Whatever the replay does not fill is a loss.
- A number below the expected one is a repeat if its fingerprint matches the batch seen before. Otherwise
  the engine has restarted.
- A broken connection may hide a restart, even if the next number is the expected one. The only proof of
  the same life is a replay that returns the last batch that was applied. A checkpoint needs the same proof.
- When the sequencer cannot tell where it is in the engine's numbering, it reports a loss and expects no
  particular number. Batch 0 then starts an empty, exact cache. Any other batch is applied too, but the
  worker's answers may be too low from then on.
- When the engine is quiet, the sequencer requests a replay of anything newer, because nothing else would
  reveal that the last batch was dropped.
- A tap numbers its messages from 0 for each snapshot, so a snapshot is treated as a new life. The state is
  `syncing` from the connection until the tap says that the snapshot is whole.
- No batch from before an operator's reset may undo it. resets.py explains how.

This module does no I/O and reads no clock. Its callers pass the time in.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec

from kvbus.base.terms import LONGEST_LAG, State, is_behind
from kvbus.bridge.events.resets import BatchId, ResetLog, ResetSink, SavedResets

REPLAY_TIMEOUT = 2.0  # seconds to wait for the next part of a replay
_WHOLE_REPLAY_TIMEOUT = 10.0  # the same, for a replay from batch 0 that no live batch is waiting for
QUIET = 1.0  # seconds without a batch, after which the replay socket is asked for newer ones
_LIVE_LAG = 5.0  # seconds for which live batches may still arrive after their replayed copies
_REMEMBERED = 1024  # how many fingerprints are kept, to tell a repeat from a restart
_MOST_PENDING_BYTES = 64 << 20  # bytes of live batches that wait for a replay
_LAST_NUMBER = 2**64 - 2
_UNSEEN = "the engine's events from before the bridge connected have not been seen"


class Sink(ResetSink, Protocol):
    """What the sequencer drives. In the bridge it is a `BridgeWorker`."""

    def apply(self, events: Any) -> None:
        """Apply the events of the next batch."""

    def warn(self, problem: str) -> None:
        """Tell the operator about a fault in the set-up."""

    def restart(self, *, is_clear: bool = True) -> None:
        """The engine's life begins here, with an empty cache. Without `is_clear`, it is a snapshot that begins."""


class NumberedBatch(msgspec.Struct, gc=False):
    sequence: int
    fingerprint: int  # a 32-bit checksum of the message, or 0 if the source never repeats a batch
    events: Any
    size: int = 0  # of its message, in bytes
    timestamp: object = None  # whatever the engine sent, which may not be a time


class _LiveBatch(NamedTuple):
    batch: NumberedBatch
    ascending: bool  # whether its number is above that of the previous live batch
    replay_tried: bool = False  # whether a replay was already requested for the gap before it


@dataclass
class _ReplayRequest:
    start: int
    asked_at: float
    deadline: float
    hides_worker: bool  # batches are known to be missing, so the state is `syncing` until the replay ends
    progressed: bool = False  # whether the replay has brought a new batch


class Sequencer:
    """The state machine that this module describes.

    `request_replay` asks the engine to resend its batches from a number, and replaces any earlier request.
    It is None if the engine has no replay socket. `gap_cause` is the plugin's explanation of lost batches.
    """

    def __init__(self, sink: Sink, request_replay: Callable[[int], None] | None, gap_cause: str) -> None:
        self.request_replay = request_replay
        self.gaps = 0
        self._sink, self._gap_cause = sink, gap_cause
        self._expected: int | None = None  # the number of the next batch, if it is known
        self._fingerprints = array("I", bytes(4 * _REMEMBERED))
        self._remembered_from = 0
        self._connected: bool | None = None  # None until the first connection
        self._restart_possible = False  # until a replay proves that the engine life is the same
        self._unresponsive = False
        self._awaits_snapshot = False
        self._replay_works = self._warned_of_no_replay = False
        self._lag, self._behind = 0.0, False
        self.resets = ResetLog(sink)
        self._request: _ReplayRequest | None = None
        self._pending: deque[_LiveBatch] = deque()  # live batches that wait for a replay to end
        self._pending_bytes, self._last_live = 0, -1
        self._last_out_of_turn: BatchId | None = None  # the last live batch that could not be applied at once
        self._heard_at = self._live_may_lag_until = 0.0
        sink.lose(_UNSEEN)

    @property
    def state(self) -> State:
        if self._connected is None:
            return "connecting"
        if not self._connected or self._unresponsive:
            return "down"
        if self._pending or self._behind or (self._request and self._request.hides_worker):
            return "syncing"
        return "syncing" if self.resets.hides_worker or self._awaits_snapshot else "live"

    @property
    def last(self) -> BatchId | None:
        """The number and fingerprint of the last batch applied, if the ledger is true as of that one."""
        if not self._expected:
            return None
        number = self._expected - 1
        return number, self._fingerprints[number % _REMEMBERED]

    @property
    def next_in_steady_flow(self) -> int | None:
        """The number of the next batch, if it and those that follow it would need only to be applied."""
        is_steady = self._connected and not (self._request or self._unresponsive or self.resets.active)
        return self._expected if is_steady else None

    def resume(self, last: BatchId | None, now: float) -> None:
        """Continue from a checkpoint, whose last batch was `last`. Only a replay can confirm its blocks."""
        if last and self.request_replay:
            self._remembered_from, self._expected, self._restart_possible = last[0], last[0] + 1, True
            self._fingerprints[last[0] % _REMEMBERED] = last[1]
        else:
            self._expected, self._restart_possible = None, False
            self._sink.lose(_UNSEEN)
        if self.request_replay and self._connected:  # a large checkpoint takes a while to read
            self._start_replay(now, hides_worker=True)

    def await_snapshot(self) -> None:
        """A snapshot has been asked for. It shows the effect of every earlier reset, so those are forgotten."""
        self._awaits_snapshot = True
        self._expected = self._last_out_of_turn = None
        self.resets.restore(SavedResets())

    def snapshot_ended(self) -> None:
        self._awaits_snapshot = False

    def set_unresponsive(self, unresponsive: bool) -> None:
        """The engine's process has stopped answering, or answers again, on a connection that still stands."""
        self._unresponsive = unresponsive

    def set_lag(self, seconds: float) -> None:
        """The batches that are being applied left the engine this long ago."""
        self._lag, self._behind = seconds, is_behind(seconds, was_behind=self._behind)

    def reset(self, adapter: str | None, now: float) -> None:
        """An operator says that the cache is empty, or has nothing of this adapter."""
        self.resets.add(adapter, self.last, now + self._lag if self._lag or self._pending else None)
        if self._expected is None:  # so if the next batch is dropped, nothing will show it
            self._sink.lose(_UNSEEN)
        if self.request_replay and self._connected:  # the last batch before the reset may have been dropped
            self._start_replay(now, hides_worker=bool(self._request and self._request.hides_worker))
        self._settle_resets(now)

    def paused(self, now: float) -> None:
        """Call this instead of `tick` while the bridge is not reading this engine, whose silence means nothing."""
        self._heard_at = now
        if self._request:
            self._request.deadline = now + REPLAY_TIMEOUT

    def stalled(self, now: float) -> None:
        """The bridge itself was paused for a while, so fetch any batches that it missed."""
        if self.request_replay and self._connected:
            self._start_replay(now, hides_worker=True)

    def connected(self, now: float) -> None:
        if not self._connected:
            self._connected, self._unresponsive = True, False
            if self.request_replay:
                self._start_replay(now, hides_worker=True)

    def disconnected(self) -> None:
        if self._connected:
            self._connected, self._request, self._last_live = False, None, -1
            self._pending, self._pending_bytes = deque(), 0
            self._lag, self._behind = 0.0, False
            self._restart_possible = bool(self._expected)
            if not self.request_replay:
                self._lose_position(
                    "the connection to the engine broke, and without replay it may have restarted"
                )

    def live(self, batch: NumberedBatch, now: float) -> bool:
        """Take a live batch, and return whether `state` may have changed."""
        sequence, before = batch.sequence, self._last_live
        self._heard_at, self._last_live = now, sequence
        if sequence == self._expected and self._connected and not (self._request or self._unresponsive):
            self._apply(batch)
            return self.resets.active and self._settle_resets(now)
        self._unresponsive = False
        self.connected(now)
        if sequence == self._expected and not (self._pending or self._restart_possible):
            self._apply(batch)
        elif not (batch.fingerprint and (sequence, batch.fingerprint) == self._last_out_of_turn):
            # A second copy is left out, as its number does not ascend, and so could pass for a restart.
            self._last_out_of_turn = sequence, batch.fingerprint
            self._handle_live(_LiveBatch(batch, sequence > before), now)
        self._settle_resets(now)
        return True

    def live_run(self, fingerprints: Iterable[int], events: Iterable[Any], now: float) -> None:
        """As `live`, for consecutive batches from `next_in_steady_flow` on. They cannot change `state`.

        There is a fingerprint for each batch, but the `events` of several may have been joined.
        """
        assert self._expected is not None
        for fingerprint in fingerprints:
            self._fingerprints[self._expected % _REMEMBERED] = fingerprint
            self._expected += 1
        for of_batch in events:
            self._sink.apply(of_batch)
        self._heard_at, self._last_live = now, self._expected - 1

    def replayed(self, batch: NumberedBatch, now: float) -> None:
        """Take a batch from the replay socket. It is ignored unless a replay was requested."""
        request = self._note_replay_answer(now)
        if not request:
            return
        if self._restart_possible and not self._is_repeat(batch):
            self._lose_position(
                "the connection to the engine broke, and replay does not show the same engine life"
            )
            if batch.sequence <= request.start and batch.sequence:  # the new life may have earlier batches
                self._start_replay(now, hides_worker=True)
                return
        self._restart_possible, self._live_may_lag_until = False, now + _LIVE_LAG
        while self._pending and (earlier := self._pending[0].batch).sequence < batch.sequence:
            if earlier.sequence == (self._expected or 0):  # the replay lacks it, but it came live
                self._apply(earlier)
            elif not self._is_repeat(earlier):
                break
            self._pending.popleft()
        if self._expected is not None and batch.sequence < self._expected:
            return
        if request.progressed and batch.sequence != self._expected:  # the replay itself has a hole
            self._start_replay(now, hides_worker=True)
            return
        request.progressed = request.hides_worker = True
        self._apply(batch, replayed=True)

    def replay_ended(self, now: float) -> None:
        if not (request := self._note_replay_answer(now)):
            return
        if self._restart_possible:  # the engine has no batch as high as the last one applied
            self._lose_position("the engine restarted")
            self._start_replay(now, hides_worker=True)
            return
        # Ask for more if the answer is too old by now to be the latest, or if it may have lost its last part.
        # That part could hold a batch from before a reset. A waiting live batch would show the gap.
        may_lack_some = now - request.asked_at > LONGEST_LAG or self.resets.unsettled
        if request.progressed and ((may_lack_some and not self._pending) or self.resets.redo_due):
            self._start_replay(now, hides_worker=True)
            return
        if self._expected is None and not self._pending:  # the engine has published nothing yet
            self._sink.restart()
            self._expected = self._remembered_from = 0
        self._finish_replay(now, failed=False)
        self._settle_resets(now)

    def tick(self, now: float) -> None:
        """Check on a quiet engine, and give up on a replay that is overdue."""
        if self.resets.hides_worker:
            self._settle_resets(now)
        request = self._request
        if not request:
            if self.request_replay and self._connected and now - self._heard_at >= QUIET:
                # A busy engine works through every request, even one that was given up. If it were asked for its
                # whole buffer faster than it can send that, it would never get to the latest request.
                timeout = _WHOLE_REPLAY_TIMEOUT if self._expected is None else REPLAY_TIMEOUT
                self._start_replay(now, hides_worker=False, timeout=timeout)
        elif now >= request.deadline:
            if request.progressed:  # ZMQ can drop the end of a long replay, so ask for the rest
                self._start_replay(now, hides_worker=True)
                return
            if not (self._replay_works or self._warned_of_no_replay):
                self._sink.warn(
                    "the engine's replay socket does not answer, so lost batches cannot be recovered; "
                    "check `replay`"
                )
                self._warned_of_no_replay = True
            self._unresponsive |= self._replay_works and now - self._heard_at >= REPLAY_TIMEOUT
            self._heard_at = now
            self._finish_replay(now, failed=True)

    def _handle_live(self, live: _LiveBatch, now: float) -> None:
        batch = live.batch
        if self._request:
            if self._restart_possible or not self._is_repeat(batch):
                self._pending.append(live)
                self._request.deadline = min(self._request.deadline, now + REPLAY_TIMEOUT)
                self._pending_bytes += batch.size + 1024  # even a small batch takes room once decoded
            if self._pending_bytes > _MOST_PENDING_BYTES:
                self._finish_replay(now, failed=True)
            return
        if self._expected is not None and batch.sequence < self._expected:
            # A replay can run ahead of the live socket by more batches than are remembered.
            already_replayed = (
                live.ascending and now < self._live_may_lag_until and not self._remembers(batch.sequence)
            )
            if already_replayed or self._is_repeat(batch):
                return
            if live.ascending and now < self._live_may_lag_until:
                # Replayed and live events disagree on this batch, so stop using the replay socket.
                self._sink.warn(
                    "the replay socket contradicts the live events, so it is no longer used; "
                    "check that `replay` and `events` belong to the same engine and rank"
                )
                self.request_replay = None
            self._lose_position("the engine restarted, and the first events of its new life were missed")
        if batch.sequence != (self._expected or 0) and not live.replay_tried:
            self.gaps += self._expected is not None
            if self.request_replay:
                self._pending.append(live._replace(replay_tried=True))
                self._start_replay(now, hides_worker=True)
                return
        self._apply(batch)

    def _apply(self, batch: NumberedBatch, *, replayed: bool = False) -> None:
        sequence = batch.sequence
        if sequence != self._expected:
            if sequence == 0 and self._awaits_snapshot:
                self._sink.restart(is_clear=False)
            elif sequence == 0:
                self._sink.restart()
            elif self._expected is not None:
                self._sink.lose(f"events were lost: {self._gap_cause}")
            self._remembered_from = sequence
        self._expected = sequence + 1
        self._fingerprints[sequence % _REMEMBERED] = batch.fingerprint
        self._sink.apply(batch.events)
        if self.resets.active:
            self.resets.applied((sequence, batch.fingerprint), replayed=replayed)

    def _settle_resets(self, now: float) -> bool:
        """Tell the resets if nothing more is on its way. Return whether that may have changed `state`."""
        was_hidden = self.resets.hides_worker
        if self._connected and not (self._request or self._pending or self._behind):
            self.resets.caught_up(self.last, now)
        return was_hidden

    def _remembers(self, sequence: int) -> bool:
        expected = self._expected
        return (
            expected is not None and max(self._remembered_from, expected - _REMEMBERED) <= sequence < expected
        )

    def _is_repeat(self, batch: NumberedBatch) -> bool:
        known = self._fingerprints[batch.sequence % _REMEMBERED]
        return self._remembers(batch.sequence) and known == batch.fingerprint != 0

    def _lose_position(self, reason: str) -> None:
        """Report a loss, and expect no particular number next."""
        if self._expected is not None:
            self._sink.lose(reason)
        self._expected, self._restart_possible = None, False

    def _start_replay(self, now: float, *, hides_worker: bool, timeout: float = REPLAY_TIMEOUT) -> None:
        # To rule out a restart, begin one batch earlier, with the last one that was applied.
        start = min((self._expected or 0) - self._restart_possible, _LAST_NUMBER)
        self._request = _ReplayRequest(start, now, now + timeout, hides_worker)
        if self.request_replay:
            self.request_replay(start)

    def _note_replay_answer(self, now: float) -> _ReplayRequest | None:
        """Extend the deadline of the open request, and return that request if there is one."""
        if self._request:
            self._request.deadline = now + REPLAY_TIMEOUT
            self._heard_at, self._unresponsive, self._replay_works = now, False, True
        return self._request

    def _finish_replay(self, now: float, *, failed: bool) -> None:
        """Close the request, and handle the live batches that waited for it."""
        if self._restart_possible:
            self._lose_position("the connection to the engine broke, and its replay socket does not answer")
        if failed and self.resets.redo_due:
            self._lose_position("replay stopped before the point at which the worker was reset")
        self.resets.redo_due = False
        pending, self._pending, self._request = self._pending, deque(), None
        self._pending_bytes = 0
        for live in pending:
            self._handle_live(live._replace(replay_tried=True) if failed else live, now)
