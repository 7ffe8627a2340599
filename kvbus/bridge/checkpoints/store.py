"""The checkpoint folder: one file for each source, written atomically and readable by its owner alone."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec.structs import replace

from kvbus.base.errors import KvbusError
from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.checkpoints.files import file_stem, set_aside, write_atomically
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.worker import SAVED_BLOCK_BYTES
from kvbus.net.descriptors import is_shortage

log = logging.getLogger("kvbus")

_SHORTEST_INTERVAL = 1.0  # seconds between saves of one source
_LONGEST_INTERVAL = 30.0
_DELETE_AFTER = 600.0  # seconds for which the file of a removed engine is kept, in case it returns
_INTERVAL_FACTOR = 100  # the interval is this many times what the last save took, so saving costs about 1%
_CLOSED = "the worker is being opened or closed"


@dataclass
class _CheckpointFile:
    path: Path
    saved_progress: object = None
    save_at: float = 0.0


class _Released(NamedTuple):
    """The last state of a feed that has closed."""

    state: Future[file_format.Checkpoint | None]
    size: int  # about, in bytes
    finish: Callable[[], None]  # blocks until `state` is known


class CheckpointStore:
    """Saves all that a feed knows. If `folder` cannot be written, making the store is a KvbusError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Feed, _CheckpointFile] = {}
        self._delete_at: dict[Path, float] = {}
        self._writer = ThreadPoolExecutor(1)  # one, so that a file's writes and its removal keep their order
        self._problems: dict[Path, str] = {}  # only the writer's thread uses this
        self._released: dict[Path, _Released] = {}  # until they are on disk
        self._saving: set[asyncio.Task[None]] = set()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(probe := folder / f".{os.getpid()}", [])
            probe.unlink()
        except OSError as error:
            remedy = "give a folder that the bridge may write"
            raise KvbusError(f"`checkpoint`: cannot write in {folder}: {error.strerror}; {remedy}") from None

    def adopt(self, feed: Feed) -> None:
        """Resume a new feed from its file, if it has one, and keep that up to date.

        Raises:
            KvbusError: The bridge is too short of descriptors or memory to read the file just now.
        """
        name = feed.name
        path = self._folder / f"{file_stem(name)}.checkpoint"
        self._delete_at.pop(path, None)

        def adopted(error: Exception | None) -> None:
            if error:
                _set_aside(name, path, error)
            else:
                log.info("%s: resuming from %s", name, path)
            self._files[feed] = _CheckpointFile(path)

        if handed_over := self._released.get(path):  # its settings have changed, and the file may be behind
            feed_state.resume_from(
                feed, lambda: _as_if_read(handed_over.state.result(), path), handed_over.size, adopted
            )
            return
        try:
            file = path.open("rb")
        except FileNotFoundError:
            self._files[feed] = _CheckpointFile(path)
        except OSError as error:
            if is_shortage(error):  # there is nothing wrong with the file
                raise KvbusError(
                    f"cannot read {path} ({error.strerror}); the bridge will try again"
                ) from None
            adopted(error)
        else:
            feed_state.resume_from(feed, lambda: _read(file), os.fstat(file.fileno()).st_size, adopted)

    def release(self, feed: Feed, *, keep: bool) -> None:
        """Save a feed that is about to close. Without `keep`, its file is deleted unless it returns soon."""
        feed.finish()
        if not (file := self._files.pop(feed, None)):
            return
        path = file.path
        if not keep:
            self._delete_at[path] = time.monotonic() + _DELETE_AFTER
        if file.saved_progress == feed_state.progress_of(feed):
            return
        size = SAVED_BLOCK_BYTES * sum(worker.ledger.native.names for worker in feed.workers)
        released = self._released[path] = _Released(Future(), size, feed.finish)

        def write(saved: file_format.Checkpoint) -> None:
            if not self._write_file(path, saved) and self._released.get(path) is released:
                self._released.pop(path, None)

        def taken(saved: file_format.Checkpoint | None) -> None:
            released.state.set_result(saved)
            if saved:
                self._writer.submit(write, saved)
            else:
                self._released.pop(path, None)

        feed_state.save(feed, taken)

    def close(self) -> None:
        """Wait until the last checkpoints are written."""
        for released in list(self._released.values()):
            released.finish()
        self._writer.shutdown()

    async def run(self) -> None:
        """Save the feeds that change, and delete the files of removed engines, until cancelled."""
        while True:
            for feed, file in list(self._files.items()):
                started = time.monotonic()
                if started >= file.save_at and file.saved_progress != feed_state.progress_of(feed):
                    await self._save(feed)
                    interval = (time.monotonic() - started) * _INTERVAL_FACTOR
                    file.save_at = started + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
            for path in [path for path, deadline in self._delete_at.items() if deadline < time.monotonic()]:
                del self._delete_at[path]
                self._released.pop(path, None)
                self._writer.submit(path.unlink)
            await asyncio.sleep(_SHORTEST_INTERVAL / 4)

    def save_now(self, feed: Feed, then: Callable[[str], None]) -> None:
        """Write the feed's present state without waiting for its turn, and pass on what `_save` returns."""

        async def save() -> None:
            then(await self._save(feed))

        task = asyncio.create_task(save())
        self._saving.add(task)
        task.add_done_callback(self._saving.discard)

    async def _save(self, feed: Feed) -> str:
        """Write the feed's present state. Return what went wrong, or "" if nothing did."""
        if not (file := self._files.get(feed)):
            return _CLOSED
        progress = feed_state.progress_of(feed)
        taken = asyncio.Queue[file_format.Checkpoint | None]()
        feed_state.save(feed, taken.put_nowait)
        if not (saved := await taken.get()):
            return "the worker's state could not be taken; see the bridge's log"
        if feed not in self._files:  # so a later state has been written
            return _CLOSED
        if not (
            problem := await asyncio.wrap_future(self._writer.submit(self._write_file, file.path, saved))
        ):
            file.saved_progress = progress
        return problem

    def _write_file(self, path: Path, saved: file_format.Checkpoint) -> str:
        try:
            write_atomically(path, file_format.encode(saved))
        except Exception as error:  # even the ledger's part has values that a plugin chose
            problem = getattr(error, "strerror", None) or type(error).__name__
            if self._problems.get(path) != problem:
                log.warning("cannot write %s (%s); the previous checkpoint is kept", path, problem)
            self._problems[path] = problem
            return problem
        log.debug("%s: wrote %s", saved.owner.worker, path)
        self._problems.pop(path, None)
        return ""


def _read(file: BinaryIO) -> file_format.Checkpoint:
    with file:
        return file_format.decode(file.read())


def _as_if_read(saved: file_format.Checkpoint | None, path: Path) -> file_format.Checkpoint:
    """A checkpoint that has just been taken differs only in that its translators' states are still encoded."""
    if not saved:
        return _read(path.open("rb"))
    ranks = [replace(rank, translator=msgspec.msgpack.decode(rank.translator)) for rank in saved.ranks]
    return replace(saved, ranks=ranks)


def _set_aside(name: str, path: Path, error: Exception) -> None:
    cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
    log.warning(
        "%s: %s %s; it is set aside as %s, and the worker starts afresh", name, path, cause, set_aside(path)
    )
