"""Writes the recordings that `kvbus verify` plays. It needs only the standard library, as the recorders use it."""

import base64
import gzip
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.traffic import Scope

Line = dict[str, Any]


def message_line(frames: Sequence[bytes]) -> Line:
    return {"type": "message", "frames": [base64.b64encode(frame).decode() for frame in frames]}


def probe_line(tokens: Sequence[int], scope: Scope, cached_tokens: int) -> Line:
    return {"type": "probe", "tokens": tokens, **scope._asdict(), "cached_tokens": cached_tokens}


def write_recording(path: Path, header: Line, lines: Iterable[Line]) -> None:
    everything = [{"type": "header"} | header, *lines]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in everything)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
