"""What the reconciler needs from each kind of fleet discovery."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from kvbus.bridge.config import InstanceConfig


class FleetDiscovery(Protocol):
    """A source of the engines to follow, such as a config file, DNS or Kubernetes."""

    def wanted(self) -> Sequence[InstanceConfig]:
        """The instances that the bridge should follow, as far as is known now. It does no I/O."""

    @property
    def complete(self) -> bool:
        """False while a part of the fleet has yet to be listed, and a starting bridge should wait for it."""

    def problems(self) -> Mapping[str, str]:
        """Why an entry of the config stands for no engine, or is out of date, as "cause; remedy" by its name."""

    async def refresh(self) -> bool:
        """Look the fleet up once, for a caller that does not `watch`. Return whether `wanted` has changed."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Keep `wanted` up to date until cancelled, and call `on_change` whenever it may have changed."""
