"""Writes the router's traffic as a trace for `kvbus replay`."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from blake3 import blake3

from kvbus.analytics.traced import FleetShape, Recorded
from kvbus.base.errors import KvbusError
from kvbus.consumer.prompts import TokenPrompt
from kvbus.router.observers.line_file import LineFile
from kvbus.router.observers.trace_key import trace_key
from kvbus.router.record import RequestRecord, TracedPrompt

log = logging.getLogger("kvbus")

_CHUNK_TOKENS = 16  # the usual block size, so that a replay finds the hits that an engine does
_ID_BITS = 53  # the most that every reader of JSON keeps exactly


class TraceFile:
    """One line for each answered request whose tokens are known, appended to `path`.

    Its hashes have a key that is not in it, so its reader cannot test a guess of a prompt against them. They
    cover the model, the adapter and the salt, and none of those is written.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = LineFile(path, mode=0o600)
        except OSError as error:
            raise KvbusError(
                f"cannot write the trace to {path}: {error.strerror}; give another file"
            ) from None
        self._is_failing = self._is_closed = False
        self._router = os.urandom(4).hex()

    def start(self, secret: bytes, fleet_shape: Callable[[], FleetShape]) -> None:
        """Call this before any prompt is hashed. `secret` is that of the canonical hash."""
        self._secret = trace_key(secret)
        self._key_name = blake3(self._secret).hexdigest(4)
        self._fleet_shape = fleet_shape

    def hash_prompt(self, prompt: TokenPrompt, model: str) -> TracedPrompt:
        hashes = prompt.hashes(_CHUNK_TOKENS, model, self._secret)
        return TracedPrompt(
            time.time_ns() // 10**6, min(prompt.length, (len(hashes) + 1) * _CHUNK_TOKENS - 1), hashes
        )

    def observe(self, record: RequestRecord) -> None:
        # A program may end a lease after its router has stopped.
        if not (record.traced_prompt and record.account) or record.output_tokens is None or self._is_closed:
            return
        recorded = Recorded(
            router=self._router,
            key=self._key_name,
            fleet=self._fleet_shape(),
            worker=record.prefill_worker or record.worker or "",
            account=record.account,
            queue_seconds=round(record.queue_seconds, 6),
            wait_reason=record.wait_reason,
        )
        self.write(record.traced_prompt, record.output_tokens, record.reported_tokens, recorded)

    def close(self) -> None:
        self._is_closed = True
        self._file.close()

    def write(
        self,
        prompt: TracedPrompt,
        output_tokens: int,
        cached_tokens: int | None,
        recorded: Recorded | None = None,
    ) -> None:
        line = {
            "timestamp": prompt.timestamp,
            "input_length": prompt.length,
            "output_length": output_tokens,
            "cached_tokens": cached_tokens,
            "recorded": recorded,
            "hash_tokens": _CHUNK_TOKENS,
            "hash_ids": [value >> (64 - _ID_BITS) for value in prompt.hashes],
        }
        try:
            self._file.append(msgspec.json.encode(line) + b"\n")
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    "cannot write the trace (%s), so it will lack requests; make room", error.strerror
                )
            self._is_failing = True
