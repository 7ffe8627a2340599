"""Writes the router's traffic as a trace for `kvbus replay`."""

import logging
import os
import time
from pathlib import Path

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.consumer.prompts import TokenPrompt
from kvbus.router.observers.line_file import LineFile
from kvbus.router.record import RequestRecord, TracedPrompt

log = logging.getLogger("kvbus")

_CHUNK_TOKENS = 16  # the usual block size, so that a replay finds the hits that an engine does
_ID_BITS = 53  # the most that every reader of JSON keeps exactly


class TraceFile:
    """One line for each answered request whose tokens are known, appended to `path`.

    Its hashes have a random secret that is never stored, so nobody can test a guess of a prompt against them. They
    cover the model, the adapter and the salt, and none of those is written.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = LineFile(path, mode=0o600)
        except OSError as error:
            raise KvbusError(
                f"cannot write the trace to {path}: {error.strerror}; give another file"
            ) from None
        self._secret = os.urandom(32)
        self._is_failing = self._is_closed = False

    def hash_prompt(self, prompt: TokenPrompt, model: str) -> TracedPrompt:
        hashes = prompt.hashes(_CHUNK_TOKENS, model, self._secret)
        return TracedPrompt(
            time.time_ns() // 10**6, min(prompt.length, (len(hashes) + 1) * _CHUNK_TOKENS - 1), hashes
        )

    def observe(self, record: RequestRecord) -> None:
        # A program may end a lease after its router has stopped.
        if record.traced_prompt and record.output_tokens is not None and not self._is_closed:
            self.write(record.traced_prompt, record.output_tokens, record.reported_tokens)

    def close(self) -> None:
        self._is_closed = True
        self._file.close()

    def write(self, prompt: TracedPrompt, output_tokens: int, cached_tokens: int | None) -> None:
        line = {
            "timestamp": prompt.timestamp,
            "input_length": prompt.length,
            "output_length": output_tokens,
            "cached_tokens": cached_tokens,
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
