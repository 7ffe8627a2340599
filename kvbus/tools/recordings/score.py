"""kvbus's answers to a recording's probes, against the engine's."""

from dataclasses import dataclass, field

from kvbus.base.errors import KvbusError
from kvbus.base.terms import MAY_BE_HIGH, MAY_BE_LOW, Accuracy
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
    block_size: int = 0
    equal_to_engine: int = 0  # unlike `exact`, this never counts a match with `full_attention_tokens`
    # A sentence for each answer that broke the accuracy which the worker claimed at that moment.
    mislabelled: list[str] = field(default_factory=list)

    def ask(self, view: View, worker: str, probe: Probe) -> None:
        """Match the probe's prompt now, and keep the answer beside the expected one."""
        try:
            found = view.match(
                probe.tokens, self.recording.header.model, probe.adapter, probe.salt, probe.media
            )
        except ValueError as error:
            raise KvbusError(f"{self.recording.path}: probe {len(self.probes) + 1}: {error}") from None
        self.note_status(view, worker)
        ours, expected = found.get(worker, 0), self._in_whole_blocks(probe)
        self.equal_to_engine += ours == expected
        if ours != expected and self.accuracy not in (MAY_BE_HIGH if ours > expected else MAY_BE_LOW):
            number = len(self.probes) + 1
            self.mislabelled.append(
                f"probe {number}: kvbus gives {ours}, as {self.accuracy}; the engine, {expected}"
            )
        # A worker whose answers may be too high is compared with the best answer that its events allow.
        if probe.full_attention_tokens is not None and self.accuracy in MAY_BE_HIGH:
            expected, self.against = probe.full_attention_tokens, "full_attention_tokens"
        self.probes.append(probe)
        self.answers.append(ours)
        self.expected.append(expected)

    def note_status(self, view: View, worker: str) -> None:
        status = view.workers()[worker]
        self.accuracy, self.reasons = status.accuracy, status.reasons
        self.block_size = status.block_size

    def _in_whole_blocks(self, probe: Probe) -> int:
        """An engine that loads a whole prompt from a slower tier reports all of it, or all but one token."""
        length = len(probe.tokens)
        if self.block_size and length and not length % self.block_size and probe.cached_tokens >= length - 1:
            return length - self.block_size
        return probe.cached_tokens

    @property
    def over(self) -> int:
        return sum(ours > theirs for ours, theirs in zip(self.answers, self.expected, strict=True))

    @property
    def under(self) -> int:
        return sum(ours < theirs for ours, theirs in zip(self.answers, self.expected, strict=True))

    @property
    def exact(self) -> int:
        return len(self.answers) - self.over - self.under
