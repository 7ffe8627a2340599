"""Writes a line of JSON for each request to one of the engines' routes. It holds no prompt, salt or key."""

import json
import logging
import queue
import sys
import threading
import time
from datetime import UTC, datetime
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.router.observers.line_file import LineFile
from kvbus.router.record import RequestRecord

log = logging.getLogger("kvbus")

_FIELDS = (
    "method",
    "route",
    "status",
    "seconds",
    "tenant",
    "model",
    "adapter",
    "worker",
    "prefill_worker",
    "tries",
    "outcome",
    "prompt_tokens",
    "predicted_tokens",
    "reported_tokens",
    "tokenize_seconds",
    "queue_seconds",
    "wait_reason",
    "first_token_seconds",
)
_LONGEST_ID = 128
_MOST_QUEUED = 20_000  # lines
_IDLE_CHECK = 1.0  # seconds between looks at whether the file has been deleted


class AccessLog:
    """A thread does the writing, so that a slow disk or a full pipe loses lines and does not stop requests."""

    def __init__(self, path: str) -> None:
        """`path` is a file, which is opened again when it has been rotated, or "-" for standard output."""
        try:
            self._file = None if path == "-" else LineFile(path)
        except OSError as error:
            raise KvbusError(
                f"cannot write the access log to {path} ({error.strerror}); give another file"
            ) from None
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._warnings = Throttle()
        self._writer = threading.Thread(target=self._write, name="kvbus access log", daemon=True)

    def start(self) -> None:
        self._writer.start()

    def observe(self, record: RequestRecord) -> None:
        if self._lines.qsize() >= _MOST_QUEUED:
            self._warn("is too slow")
            return
        line: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": record.id[:_LONGEST_ID],
        }
        for name in _FIELDS:
            value = getattr(record, name)
            line[name] = round(value, 6) if isinstance(value, float) else value
        account = record.account
        change = account and account.change
        line["misses"] = account.misses if account and account.basis != "none" else None
        line["change"] = change and {"part": change.part, "message": change.message, "offset": change.offset}
        self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(timeout=2)
        if self._file and not self._writer.is_alive():
            self._file.close()

    def _write(self) -> None:
        while line := self._next_line():
            text = json.dumps(line) + "\n"
            try:
                if self._file:
                    self._file.append(text.encode())
                else:
                    sys.stdout.write(text)
                    sys.stdout.flush()
            except OSError:
                self._warn("cannot be written")

    def _next_line(self) -> dict[str, Any] | None:
        while True:
            try:
                return self._lines.get(timeout=_IDLE_CHECK)
            except queue.Empty:
                if self._file:
                    self._file.let_go_if_moved()

    def _warn(self, cause: str) -> None:
        if self._warnings.allows(cause, time.monotonic()):
            log.warning("the access log %s, so lines are being lost; check its disk or its reader", cause)
