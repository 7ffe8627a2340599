"""The state of one request in the simulation."""

from dataclasses import dataclass
from typing import TypeAlias

from kvbus.analytics.causes.explainer import Lookup
from kvbus.analytics.report import Cause
from kvbus.replay.trace import TraceRequest
from kvbus.selection import Choice
from kvbus.selection.terms import WaitReason
from kvbus.sim.scheduler import EngineRequest, ScheduledSequence, Scheduler


@dataclass(slots=True, eq=False)
class SimulatedRequest(EngineRequest):
    """A request on its way through the fleet, and afterwards its record."""

    id: str
    entry: TraceRequest
    sent_ms: float
    content: tuple[int, ...]  # this and `keys` are from `Trace.blocks`, and are emptied when it ends
    outcome: str = "unfinished"
    choice: Choice | None = None  # the router's first choice, whatever retries follow
    routed_ms: float | None = None
    wait_reason: WaitReason | None = None  # why its router held it, if it did
    worker: str | None = None
    decode_worker: str | None = None
    skipped_hand_off: bool = False  # whether its decode worker served it alone
    first_token_ms: float | None = None
    last_token_ms: float = 0.0
    retries: int = 0
    lookup: Lookup | None = None  # until it ends
    misses: dict[Cause, int] | None = None

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token_ms is None else self.first_token_ms - self.sent_ms

    @property
    def itl_ms(self) -> float | None:
        if self.first_token_ms is None or self.generated < 2:
            return None
        return (self.last_token_ms - self.first_token_ms) / (self.generated - 1)

    @property
    def e2e_ms(self) -> float | None:
        return self.last_token_ms - self.sent_ms if self.outcome == "completed" else None


SimulatedWorker: TypeAlias = Scheduler[SimulatedRequest]
SimulatedSequence: TypeAlias = ScheduledSequence[SimulatedRequest]
