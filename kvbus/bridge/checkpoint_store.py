"""The checkpoint folder: one file for each source, written atomically and readable by its owner alone."""

import asyncio
import logging
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from kvbus.base.errors import KvbusError
from kvbus.bridge.logic import checkpoint
from kvbus.bridge.logic.feed import Feed

log = logging.getLogger("kvbus")

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1.0, 30.0  # seconds between saves of one source
_DELETE_AFTER = 600.0  # seconds for which the file of a removed engine is kept, in case it returns
_INTERVAL_FACTOR = 100  # the interval is this many times what the last save took, so saving costs about 1%


@dataclass
class _CheckpointFile:
    path: Path
    saved_progress: object = None
    save_at: float = 0.0


class CheckpointStore:
    """Saves each feed as it changes. If `folder` cannot be written, making the store is a KvbusError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Feed, _CheckpointFile] = {}
        self._delete_at: dict[Path, float] = {}
        self._writer = ThreadPoolExecutor(1)  # one, so that a file's writes and its removal keep their order
        self._problem = ""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write(probe := folder / f".{os.getpid()}", [])
            probe.unlink()
        except OSError as error:
            remedy = "give a folder that the bridge may write"
            raise KvbusError(f"`checkpoint`: cannot write in {folder}: {error.strerror}; {remedy}") from None

    def adopt(self, feed: Feed) -> None:
        """Resume a new feed from its file, if it has one, and keep that up to date."""
        name = feed.owner.worker
        stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64].lstrip(".")
        path = self._folder / f"{stem}-{blake3(name.encode()).hexdigest(4)}.checkpoint"
        self._files[feed] = _CheckpointFile(path)
        self._delete_at.pop(path, None)
        feed.on_reset = lambda: self._save_now(feed)  # or a restart of the bridge would undo the reset
        try:
            feed.resume(checkpoint.decode(path.read_bytes()))
            log.info("%s: resuming from %s", name, path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            aside = path.with_suffix(".unusable")
            with suppress(OSError):
                path.replace(aside)
            cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            log.warning(
                "%s: %s %s; it is set aside as %s, and the worker starts afresh",
                name,
                path,
                cause,
                aside.name,
            )

    def release(self, feed: Feed, *, keep: bool) -> None:
        """Save a feed that is about to close. Without `keep`, its file is deleted unless it returns soon."""
        self._save_now(feed)
        if (file := self._files.pop(feed, None)) and not keep:
            self._delete_at[file.path] = time.monotonic() + _DELETE_AFTER

    def _save_now(self, feed: Feed) -> None:
        file = self._files.get(feed)
        if file and file.saved_progress != feed.progress and (saved := _state_of(feed)):
            self._writer.submit(self._save, file.path, saved).result()

    async def run(self) -> None:
        """Save the feeds that change, and delete the files of removed engines, until cancelled."""
        while True:
            for feed, file in list(self._files.items()):
                # A feed may have been released while an earlier one was being written.
                if feed in self._files and time.monotonic() >= file.save_at:
                    await self._save_if_changed(feed, file)
            for path in [path for path, deadline in self._delete_at.items() if deadline < time.monotonic()]:
                del self._delete_at[path]
                self._writer.submit(path.unlink)
            await asyncio.sleep(_SHORTEST_INTERVAL / 4)

    async def _save_if_changed(self, feed: Feed, file: _CheckpointFile) -> None:
        started, progress = time.monotonic(), feed.progress
        if file.saved_progress == progress:
            return
        if saved := _state_of(feed):
            writing = self._writer.submit(self._save, file.path, saved)
            if await asyncio.wrap_future(writing):
                file.saved_progress = progress
        interval = (time.monotonic() - started) * _INTERVAL_FACTOR
        file.save_at = started + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)

    def _save(self, path: Path, saved: checkpoint.Checkpoint) -> bool:
        try:
            _write(path, checkpoint.encode(saved))
            log.debug("%s: wrote %s", saved.owner.worker, path)
            self._problem = ""
        except (OSError, TypeError, OverflowError) as error:
            if self._problem != (problem := getattr(error, "strerror", None) or type(error).__name__):
                log.warning("cannot write %s (%s); the previous checkpoint is kept", path, problem)
            self._problem = problem
        return not self._problem


def _state_of(feed: Feed) -> checkpoint.Checkpoint | None:
    try:
        return feed.save()
    except Exception as error:  # one engine's plugin must not stop the bridge
        feed.workers[0].log_plugin_error("save its state for a checkpoint", error)
        return None


def _write(path: Path, parts: list[bytes]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
