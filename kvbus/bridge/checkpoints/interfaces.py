"""What a bridge needs from the place where it keeps state: a checkpoint folder, or else its commands alone."""

from collections.abc import Callable
from typing import Protocol

from kvbus.bridge.events.feed import Feed


class FeedStore(Protocol):
    def adopt(self, feed: Feed) -> None:
        """Restore a new feed from its file, if it has one. A KvbusError means that it should be tried again."""

    def release(self, feed: Feed, *, keep: bool) -> None:
        """Save a feed that is about to close. Without `keep`, its engine has left the fleet."""

    def save_now(self, feed: Feed, then: Callable[[str], None]) -> None:
        """Write the feed's present state. Then pass on what went wrong, or "" if nothing did."""

    async def run(self) -> None:
        """Save the feeds that change, until cancelled."""

    def close(self) -> None:
        """Wait until the last files are written."""
