"""One request's stay on a worker, and what its times teach."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from kvbus.selection.admission.gate import Gate
from kvbus.selection.bookings import Hashes, WorkerBookings
from kvbus.selection.conversations import Visit
from kvbus.selection.terms import Worker
from kvbus.selection.working_set import Segments


@dataclass(slots=True, kw_only=True)
class Reservation:
    """A request's booking. Times are in seconds."""

    id: str
    worker: Worker
    bookings: WorkerBookings
    gate: Gate  # of the worker's model
    tokens: int
    hashes: Hashes
    segments: Segments  # empty unless its model's caches are being watched
    tenant: Hashable
    priority: float
    may_be_queued: bool  # in the engine, for a time that says nothing of its speed
    session: Hashable
    is_streamed: bool
    predicted: int  # the tokens that the index found on the worker
    recalled: Visit | None  # the earlier visit whose prefix it was expected to find
    remembered: Sequence[Hashable]  # its own keys among the conversations
    booked_at: float
    until: float
    prefill_ahead: float  # the tokens that the worker had to prefill, with its own
    first_token_at: float | None = None
    decode_tokens: float = 0.0  # of the worker's running prompts at that time

    def begin_answer(self, now: float) -> None:
        self.bookings.end_prefill(self.id, now)
        if self.first_token_at is not None:
            return
        self.first_token_at = now
        # When it was booked, the engine's limit may not have been known yet.
        self.may_be_queued |= self.bookings.may_have_queue(now)
        self.bookings.not_begun -= 1
        self.decode_tokens = self.bookings.decode_tokens + self.bookings.others.as_of(now).decode_tokens
        if self.is_streamed and self.worker.role == "aggregated" and not self.may_be_queued:
            self.gate.speeds.note_first_token(self.prefill_ahead, now - self.booked_at)

    def learn_from_answer(self, now: float) -> None:
        """Call this before `end`, if the worker has served the request."""
        speeds, seconds = self.gate.speeds, now - self.booked_at
        if self.worker.role == "prefill":
            if not self.may_be_queued:
                speeds.note_first_token(self.prefill_ahead, seconds)
            return
        speeds.note_answer(seconds)
        if self.is_streamed and self.first_token_at is not None:
            decoding = now - self.first_token_at
            speeds.note_decode(self.decode_tokens, decoding)
        else:
            decoding = max(seconds - self.prefill_ahead / speeds.unstreamed_rate, 0.0)
            speeds.note_whole_answer(self.prefill_ahead, seconds)
        # The requests of a batch share the worker's time.
        batch = self.bookings.requests + self.bookings.others.as_of(now).requests
        self.gate.queue.shares.note_decode(self.tenant, self.priority, decoding / batch)

    def end(self, now: float) -> None:
        self.bookings.release(self.id, self.tokens, self.hashes, now)
        self.bookings.working_set.end(self.segments, now)
        if self.first_token_at is None:
            self.bookings.not_begun -= 1
