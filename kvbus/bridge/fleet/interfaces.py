"""What the reconciler needs from each kind of fleet discovery."""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvbus.bridge.config import InstanceConfig


class FleetDiscovery(Protocol):
    """A source of the engines to follow, such as a config file or DNS."""

    def wanted(self) -> Sequence[InstanceConfig]:
        """The instances that the bridge should follow, as far as is known now. It does no I/O."""

    async def refresh(self) -> bool:
        """Look the fleet up once, for a caller that does not `watch`. Return whether `wanted` has changed."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Keep `wanted` up to date until cancelled, and call `on_change` whenever it may have changed."""
