"""Writes a line of JSON for each request to one of the proxy's routes. It holds no prompt, salt or key."""

import json
import logging
import queue
import sys
import threading
import time
from dataclasses import asdict
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from typing import Any
from uuid import uuid4

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.router.server.messages import Request

log = logging.getLogger("kvbus")

_ID_HEADER = "X-Request-Id"
_LONGEST_ID = 128
_MOST_QUEUED = 20_000  # lines


class AccessLog:
    """A thread does the writing, so that a slow disk or a full pipe loses lines and does not stop requests."""

    def __init__(self, path: str) -> None:
        """`path` is a file, which is opened again when it has been rotated, or "-" for standard output."""
        try:
            self._handler = logging.StreamHandler(sys.stdout) if path == "-" else WatchedFileHandler(path)
        except OSError as error:
            raise KvbusError(
                f"--access-log: cannot write {path} ({error.strerror}); give another file"
            ) from None
        self._handler.handleError = lambda _: self._warn("cannot be written")  # type: ignore[method-assign,assignment]
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._warnings = Throttle()
        self._writer = threading.Thread(target=self._write, name="kvbus access log", daemon=True)
        self._writer.start()

    def begin(self, request: Request) -> None:
        """Give the request an id unless its client has. The engine and the client both get it too."""
        request_id = request.headers.get(_ID_HEADER) or uuid4().hex
        request.added_headers[_ID_HEADER] = request.headers[_ID_HEADER] = request_id

    def add(self, request: Request, route: str, status: int, seconds: float) -> None:
        if self._lines.qsize() >= _MOST_QUEUED:
            self._warn("is too slow")
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": request.added_headers[_ID_HEADER][:_LONGEST_ID],
            "method": request.method,
            "route": route,
            "status": status,
            "seconds": round(seconds, 6),
        }
        figures = asdict(request.logged) if request.logged else {}
        self._lines.put(line | {k: round(v, 6) if isinstance(v, float) else v for k, v in figures.items()})

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(timeout=2)

    def _write(self) -> None:
        while line := self._lines.get():
            try:
                self._handler.emit(logging.makeLogRecord({"msg": json.dumps(line)}))
            except OSError:  # a rotated file could not be opened again
                self._warn("cannot be written")

    def _warn(self, cause: str) -> None:
        if self._warnings.allows(cause, time.monotonic()):
            log.warning("the access log %s, so lines are being lost; check its disk or its reader", cause)
