"""What the reconciler needs from each kind of fleet discovery."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from kvbus.bridge.config import InstanceConfig
from kvbus.stream.messages import Pool

Changes: TypeAlias = Mapping[
    str, InstanceConfig | None
]  # by name, with None for one that is no longer wanted


class OnChange(Protocol):
    def __call__(self, changes: Changes | None = None, /) -> None:
        """With `changes`, nothing else has changed. So one Pod's event costs the same in any fleet."""


class FleetDiscovery(Protocol):
    """A source of the engines to follow, such as a config file, DNS or Kubernetes."""

    def wanted(self) -> Sequence[InstanceConfig]:
        """The instances that the bridge should follow, as far as is known now. It does no I/O."""

    def pools(self) -> Sequence[Pool]:
        """The entries that stand for engines which come and go, even if they have none now. It does no I/O."""

    @property
    def complete(self) -> bool:
        """False while a part of the fleet has yet to be listed, and a starting bridge should wait for it."""

    def problems(self) -> Mapping[str, str]:
        """Why an entry of the config stands for no engine, or is out of date, as "cause; remedy" by its name."""

    async def refresh(self) -> bool:
        """Look the fleet up once, for a caller that does not `watch`. Return whether `wanted` has changed."""

    async def watch(self, on_change: OnChange) -> None:
        """Keep `wanted` up to date until cancelled, and call `on_change` whenever it may have changed."""
