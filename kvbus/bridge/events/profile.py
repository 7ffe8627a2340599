"""Which engine a worker belongs to, and which of its caches it is."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvbus.base.terms import Role
from kvbus.plugin import Engine
from kvbus.plugin.dialect import hints_of
from kvbus.plugin.ledger import MOST_HELD
from kvbus.stream.messages import Description


@dataclass(frozen=True)
class Profile:
    """What the workers of one engine have in common: its config, joined with what it says about itself."""

    instance: str  # the name of the running engine
    engine: Engine[Any]  # its plugin
    options: msgspec.Struct
    model: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    url: str | None = None
    role: Role = "aggregated"
    context_length: int = 0
    instance_id: int | None = None
    max_blocks: int = MOST_HELD
    drained: bool = False  # by fleet discovery. Unlike an operator's drain, it is not saved in a checkpoint

    def describe(self, *, drained: bool = False, **of_worker: Any) -> Description:
        """A description for the stream. `of_worker` has the fields that differ between the engine's workers."""
        dialect = self.engine.dialect
        hand_off = dialect.hand_off if self.role == "prefill" else None
        return Description(
            engine=self.engine.name,
            model=self.model,
            aliases=self.aliases,
            adapters=self.adapters,
            instance=self.instance,
            instance_id=self.instance_id,
            url=self.url,
            role=self.role,
            drained=drained or self.drained,
            hand_off=dict(hand_off.settings(self.options)) if hand_off else {},
            release=dialect.release(self.options),
            context_length=self.context_length,
            hints=hints_of(dialect),
            **of_worker,
        )


@dataclass(frozen=True)
class RankIdentity:
    """Which of its engine's caches a worker is."""

    name: str
    rank: int = 0
    headers: dict[str, str] = field(default_factory=dict)  # HTTP headers that send a request to this rank
