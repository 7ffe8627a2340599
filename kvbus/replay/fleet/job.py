from dataclasses import dataclass

from kvbus.replay.trace import Entry
from kvbus.selection import Choice


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way through the fleet, and afterwards its record."""

    id: str
    entry: Entry
    sent_ms: float
    content: tuple[int, ...]  # its blocks, as `Trace.blocks` gives them; emptied when it ends
    keys: tuple[int, ...]
    outcome: str = "unfinished"
    choice: Choice | None = None  # the first
    routed_ms: float | None = None
    worker: str | None = None
    decode_worker: str | None = None
    cached_tokens: int | None = None  # when an engine first took it in
    made: int = 0  # output tokens
    first_token_ms: float | None = None
    last_token_ms: float = 0.0
    preemptions: int = 0
    retries: int = 0

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token_ms is None else self.first_token_ms - self.sent_ms

    @property
    def itl_ms(self) -> float | None:
        if self.first_token_ms is None or self.made < 2:
            return None
        return (self.last_token_ms - self.first_token_ms) / (self.made - 1)

    @property
    def e2e_ms(self) -> float | None:
        return self.last_token_ms - self.sent_ms if self.outcome == "completed" else None
