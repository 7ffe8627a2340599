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

_SOONEST, _LATEST = 1.0, 30.0
_GRACE = 600.0
_SHARE = 100  # a source is saved again after this many times what saving it took


@dataclass
class _Kept:
    path: Path
    saved: object = None  # the feed's progress at the last save
    save_at: float = 0.0


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[Feed, _Kept] = {}
        self._leaving: dict[Path, float] = {}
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
        self._kept[feed] = _Kept(path)
        self._leaving.pop(path, None)
        feed.on_reset = lambda: self._save_now(feed)  # or a restart would undo it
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
        """Save a feed that is about to close. Without `keep`, its file goes unless it comes back soon."""
        self._save_now(feed)
        if (kept := self._kept.pop(feed, None)) and not keep:
            self._leaving[kept.path] = time.monotonic() + _GRACE

    def _save_now(self, feed: Feed) -> None:
        if (kept := self._kept.get(feed)) and kept.saved != feed.progress:
            self._writer.submit(self._save, kept.path, feed.save()).result()

    async def run(self) -> None:
        while True:
            for feed, kept in list(self._kept.items()):
                started = time.monotonic()
                if feed in self._kept and started >= kept.save_at and kept.saved != feed.progress:
                    progress, saved = feed.progress, feed.save()
                    if await asyncio.wrap_future(self._writer.submit(self._save, kept.path, saved)):
                        kept.saved = progress
                    kept.save_at = started + min(
                        max((time.monotonic() - started) * _SHARE, _SOONEST), _LATEST
                    )
            for path in [path for path, deadline in self._leaving.items() if deadline < time.monotonic()]:
                del self._leaving[path]
                self._writer.submit(path.unlink)
            await asyncio.sleep(_SOONEST / 4)

    def _save(self, path: Path, saved: checkpoint.Checkpoint) -> bool:
        try:
            _write(path, checkpoint.encode(saved))
            self._problem = ""
        except (OSError, TypeError, OverflowError) as error:
            if self._problem != (problem := getattr(error, "strerror", None) or type(error).__name__):
                log.warning("cannot write %s (%s); the last checkpoint stays", path, problem)
            self._problem = problem
        return not self._problem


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
