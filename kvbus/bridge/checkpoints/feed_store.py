"""Everything that a bridge keeps on disk: always its operators' commands, and checkpoints if it has a folder."""

import asyncio
from collections.abc import Callable

from kvbus.bridge.checkpoints.command_store import CommandStore
from kvbus.bridge.checkpoints.store import CheckpointStore
from kvbus.bridge.events.feed import Feed


class FeedStore:
    """A checkpoint holds the commands too, as it may be on a volume that outlasts the bridge's home.

    Both files say when the last command was given, so the later one decides where they differ.
    """

    def __init__(self, commands: CommandStore, checkpoints: CheckpointStore | None = None) -> None:
        self._commands = commands
        self._checkpoints = checkpoints

    def adopt(self, feed: Feed) -> None:
        """Restore a new feed from its files, if it has any. A KvbusError means that it should be tried again."""
        self._commands.adopt(feed)
        if self._checkpoints:
            self._checkpoints.adopt(feed)

    def release(self, feed: Feed, *, keep: bool) -> None:
        """Save a feed that is about to close. Without `keep`, its engine has left the fleet."""
        if self._checkpoints:
            self._checkpoints.release(feed, keep=keep)
        self._commands.release(feed)

    def save_now(self, feed: Feed, then: Callable[[str], None]) -> None:
        """Write the feed's present state. Then pass on what went wrong, or "" if a restart will find it."""
        if checkpoints := self._checkpoints:
            self._commands.save_now(feed, lambda _: checkpoints.save_now(feed, then))
        else:
            self._commands.save_now(feed, then)

    async def run(self) -> None:
        """Save the feeds that change, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._commands.run())
            if self._checkpoints:
                tasks.create_task(self._checkpoints.run())

    def close(self) -> None:
        """Wait until the last files are written."""
        self._commands.close()
        if self._checkpoints:
            self._checkpoints.close()
