"""kvbus's answers to a recording's probes, against the engine's."""

from dataclasses import dataclass, field

from kvbus.base.errors import KvbusError
from kvbus.base.terms import MAY_BE_HIGH, Accuracy
from kvbus.consumer.view import View
from kvbus.tools.recordings.format import Probe, Recording


@dataclass
class Score:
    """The answers so far. `against` names the probe field that gave `expected`."""

    recording: Recording
    probes: list[Probe] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)
    expected: list[int] = field(default_factory=list)
    against: str = "cached_tokens"
    accuracy: Accuracy = "exact"
    reasons: tuple[str, ...] = ()

    def ask(self, view: View, worker: str, probe: Probe) -> None:
        """Match the probe's prompt now, and keep the answer beside the expected one."""
        try:
            found = view.match(
                probe.tokens, self.recording.header.model, probe.adapter, probe.salt, probe.media
            )
        except ValueError as error:
            raise KvbusError(f"{self.recording.path}: probe {len(self.probes) + 1}: {error}") from None
        self.note_status(view, worker)
        expected = probe.cached_tokens
        # A worker whose answers may be too high is compared with the best answer that its events allow.
        if probe.full_attention_tokens is not None and self.accuracy in MAY_BE_HIGH:
            expected, self.against = probe.full_attention_tokens, "full_attention_tokens"
        self.probes.append(probe)
        self.answers.append(found.get(worker, 0))
        self.expected.append(expected)

    def note_status(self, view: View, worker: str) -> None:
        status = view.workers()[worker]
        self.accuracy, self.reasons = status.accuracy, status.reasons

    @property
    def over(self) -> int:
        return sum(ours > theirs for ours, theirs in zip(self.answers, self.expected, strict=True))

    @property
    def under(self) -> int:
        return sum(ours < theirs for ours, theirs in zip(self.answers, self.expected, strict=True))

    @property
    def exact(self) -> int:
        return len(self.answers) - self.over - self.under
