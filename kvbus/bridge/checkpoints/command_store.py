"""Keeps operators' drains and resets across restarts of a bridge, with or without checkpoints.

Unlike a checkpoint, they hold nothing of any prompt, so they are kept without being asked for. Each bus has a folder
under XDG_STATE_HOME, with a file for each source that has something to keep. So bridges that share a NATS bus never
write the same file, and a bridge that gets no command writes nothing.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.state import state_home
from kvbus.bridge.checkpoints.file_format import Timestamp
from kvbus.bridge.checkpoints.files import file_stem, set_aside, write_atomically
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.resets import SavedResets
from kvbus.net.addresses import host_and_port
from kvbus.net.descriptors import is_shortage

log = logging.getLogger("kvbus")

_INTERVAL = 1.0  # seconds
_REMEDY = "set XDG_STATE_HOME or `checkpoint` to a folder that the bridge may write"

_RankNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class SavedCommands(msgspec.Struct, frozen=True):
    """One file, as JSON. Its field names are part of the file format."""

    drained_ranks: Annotated[tuple[_RankNumber | None, ...], msgspec.Meta(max_length=1024)]
    resets: SavedResets
    commanded_at: Timestamp = 0  # it keeps the file after an undo, to overrule an older checkpoint


_NOTHING = SavedCommands(drained_ranks=(), resets=SavedResets())
# A reset may have been lost with the file. This keeps a replay from bringing its blocks back.
_UNKNOWN = SavedCommands(drained_ranks=(), resets=SavedResets(unsettled=True))


def state_folder(bus: str) -> Path | None:
    """The folder for this bus, or None if the user has no home."""
    if not (home := state_home()):
        return None
    servers = ",".join(sorted(host_and_port(server).lower() for server in bus.split(",")))
    if bus.startswith(
        "tcp://"
    ):  # the bridge binds this port itself, and its interface may be given in many ways
        servers = f"port-{servers.rpartition(':')[2]}"
    machine = b""
    with suppress(OSError):  # machines that share a home may each have a bus of the same address
        machine = Path("/etc/machine-id").read_bytes()
    return Path(home, file_stem(servers, distinct_by=machine))


class CommandStore:
    """Its methods are those of `FeedStore`. A `folder` that cannot be written fails only drains and resets."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._feeds: set[Feed] = set()
        self._on_disk: dict[str, SavedCommands] = {}  # by the name of the feed, once it has been adopted
        self._commanded_at: dict[str, int] = {}  # of the feeds that have been released
        self._failing: set[str] = set()
        self._writer = ThreadPoolExecutor(1)  # one, so that a file's writes keep their order

    def adopt(self, feed: Feed) -> None:
        # A feed that this process had before has been handed its commands already, and its file may be behind.
        if feed.name not in self._on_disk:
            saved = self._read(feed.name)
            self._on_disk[feed.name] = _NOTHING if saved is _UNKNOWN else saved
            _restore(feed, saved)
        else:
            feed.commanded_at = self._commanded_at.get(feed.name, 0)
        self._feeds.add(feed)

    def release(self, feed: Feed) -> None:
        """The file stays, as an engine may be removed for the very work that it was drained for."""
        if feed in self._feeds:
            self._feeds.remove(feed)
            self._commanded_at[feed.name] = feed.commanded_at
            self._save(feed)

    def save_now(self, feed: Feed, then: Callable[[str], None]) -> None:
        asyncio.wrap_future(self._save(feed)).add_done_callback(lambda done: then(done.result()))

    async def run(self) -> None:
        """A reset changes as it settles, and ends with the engine's life. A write that failed is tried again."""
        while True:
            await asyncio.sleep(_INTERVAL)
            for feed in list(self._feeds):
                if feed in self._feeds and _commands_of(feed) != self._on_disk[feed.name]:
                    await asyncio.wrap_future(self._save(feed))

    def close(self) -> None:
        self._writer.shutdown()

    def _read(self, name: str) -> SavedCommands:
        if not self._folder or not os.path.exists(path := self._folder / f"{file_stem(name)}.json"):
            return _NOTHING
        try:
            return msgspec.json.decode(path.read_bytes(), type=SavedCommands)
        except (OSError, ValueError, RecursionError) as error:
            if isinstance(error, OSError) and is_shortage(error):  # there is nothing wrong with the file
                raise KvbusError(
                    f"cannot read {path} ({error.strerror}); the bridge will try again"
                ) from None
            log.warning(
                "%s: %s cannot be read, and is set aside as %s; if the worker was drained, drain it again",
                name,
                path,
                set_aside(path),
            )
            return _UNKNOWN

    def _save(self, feed: Feed) -> Future[str]:
        return self._writer.submit(self._write, feed.name, _commands_of(feed))

    def _write(self, name: str, commands: SavedCommands) -> str:
        if commands == self._on_disk[name]:
            return ""
        if not self._folder:
            return f"the bridge's user has no home; {_REMEDY}"
        path = self._folder / f"{file_stem(name)}.json"
        try:
            if commands == _NOTHING:
                path.unlink(missing_ok=True)
            else:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_atomically(path, [msgspec.json.encode(commands)])
        except OSError as error:
            problem = f"{self._folder}: {error.strerror}; {_REMEDY}"
            if name not in self._failing:
                log.warning("%s: cannot save its drain or reset in %s", name, problem)
            self._failing.add(name)
            return problem
        self._failing.discard(name)
        self._on_disk[name] = commands
        return ""


def _commands_of(feed: Feed) -> SavedCommands:
    ranks = feed.ranks.by_number or {None: feed.ranks.first}
    sequencer = feed.ranks.first.sequencer
    return SavedCommands(
        drained_ranks=tuple(number for number, rank in ranks.items() if rank.worker.drained),
        # With no replay, nothing can bring the blocks back.
        resets=sequencer.resets.save() if sequencer.request_replay else SavedResets(),
        commanded_at=feed.commanded_at,
    )


def _restore(feed: Feed, saved: SavedCommands) -> None:
    feed.commanded_at = saved.commanded_at
    if feed.ranks.first.sequencer.request_replay:
        feed.ranks.first.sequencer.resets.restore(saved.resets)
    for number in saved.drained_ranks:
        worker = feed.ranks.numbered(number).worker
        worker.drained = True
        log.info("%s: still drained; `kvbus drain --undo` returns it to service", worker.identity.name)
