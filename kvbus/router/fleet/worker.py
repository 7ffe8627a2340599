"""One worker of the fleet, as the router knows it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, Self

from kvbus.base.terms import EngineLoad
from kvbus.consumer.follower import KnownWorker
from kvbus.router.fleet.health import Health
from kvbus.stream.messages import Description
from kvbus.upstream.worker import EngineWorker

UNHEARD: Final = "unheard"  # the state of a worker that no bridge reports


@dataclass(eq=False, kw_only=True)
class FleetWorker(EngineWorker):
    """What the router knows about one worker, apart from its cache and its bookings.

    Its `adapters` and `headers` start as the description has them, and follow what the router learns from the engine.
    """

    description: Description
    bridge: str
    alive_at: float  # when its bridge last reported it, or its engine last answered
    left_out_since: float | None = None  # since when its bridge has reported only other workers
    life: int = 0  # rises whenever its engine may have become another process
    reachable: bool = True
    health: Health = field(default_factory=Health)
    busy_until: float = 0.0
    reports_hits: bool = False  # whether a response of its engine has counted cached tokens
    is_drained_here: bool = False  # at this router alone
    counters: Mapping[str, int] = field(default_factory=dict)
    load: tuple[EngineLoad, float] | None = None  # the engine's report, and when it was true

    @classmethod
    def first_heard(cls, name: str, known: KnownWorker, now: float) -> Self:
        described = known.description
        worker = cls(
            name=name,
            url=described.url or "",
            engine=described.engine,
            model=described.model,
            adapters=described.adapters,
            headers=described.headers,
            state=known.state,
            description=described,
            bridge=known.bridge,
            alive_at=now,
        )
        worker.describe(described)
        return worker

    def describe(self, described: Description) -> None:
        """Take a new description from its bridge."""
        if described.adapters != self.description.adapters:
            self.adapters = described.adapters
        if described.headers != self.description.headers:
            self.headers = described.headers
        self.description = described
        self.url = described.url or ""
        self.engine = described.engine
        self.model = described.model
        self.aliases = described.aliases
        self.role = described.role
        self.rank = described.rank
        self.hand_off = described.hand_off
        self.release = described.release
        self.hints = described.hints
        self.context_length = described.context_length or math.inf

    def start_new_life(self) -> None:
        """Forget all that was learned from its engine's earlier process."""
        self.life += 1
        self.reachable = True
        self.health = Health()
        self.reports_hits = False
        self.fingerprint = None
        self.renders = set()
        self.no_render_until = {}

    @property
    def instance(self) -> str:
        return self.description.instance or self.name

    @property
    def asleep(self) -> bool:
        # With no bridge, nothing would tell of its waking.
        return self.description.asleep and self.state != UNHEARD

    @property
    def is_drained(self) -> bool:
        """Whether it is drained at this router, or for all routers at its bridge."""
        return self.is_drained_here or self.description.drained

    @property
    def healthy(self) -> bool:
        # Without a URL the router cannot ask the engine, so it has only the state from the bridge.
        return self.reachable and not self.health.is_resting if self.url else self.state != "down"

    @property
    def takes_requests(self) -> bool:
        return not (self.asleep or self.is_drained)

    @property
    def is_usable(self) -> bool:
        return self.healthy and self.takes_requests

    def is_troubled(self, now: float) -> bool:
        """Whether this router has a reason of its own to prefer other workers."""
        is_avoided = now < max(self.busy_until, self.health.yields_until)
        return is_avoided or self.is_drained_here or self.health.is_resting or not self.reachable
