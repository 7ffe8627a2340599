"""The formats with one request on each line: Mooncake's, the router's, Qwen-Bailian's and AIPerf's sessions."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvbus.analytics.traced import Recorded
from kvbus.replay.spec import Traffic
from kvbus.replay.trace import MOST_TOKENS, TraceLine
from kvbus.sim.spec import Count

_MOONCAKE_CHUNK, _BAILIAN_CHUNK = 512, 16  # tokens
# Above this many requests a second, the times may be seconds that were read as milliseconds.
_MOST_PLAUSIBLE_RATE = 200
_SECONDS_SINCE_1970 = 1e9, 4e9  # a trace that starts between these is likely to be in seconds too
_FEWEST_TO_JUDGE = 20  # requests
_Length = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]


class _Row(Struct, gc=False):
    timestamp: _Time
    input_length: Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
    output_length: _Length
    hash_ids: list[int | str]
    adapter: str | None = None
    salt: str | None = None
    tenant: str | None = None
    weight: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    priority: int = 0


class _RouterFields(Struct):
    hash_tokens: Count
    cached_tokens: _Length | None = None
    recorded: Recorded | None = None


class _LaterTurn(Struct):
    """AIPerf gives only what a turn adds to its session, and the milliseconds since the last answer."""

    input_length: Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
    output_length: _Length
    delay: _Time = 0.0


class RequestLines:
    """Parses the lines of one trace in order, since a line may refer to an earlier one."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._latest: dict[str, TraceLine] = {}  # by Bailian's chat or AIPerf's session
        # Of the timestamps whose unit nothing has stated.
        self._count, self._earliest, self._last = 0, math.inf, 0.0

    def parse(self, fields: dict[str, Any]) -> TraceLine:
        """Raises a ValueError or a MsgspecError that says what is wrong with the line."""
        session = None if fields.get("session_id") is None else f"session {fields['session_id']}"
        if session in self._latest and "timestamp" not in fields:
            line = self._later_turn(fields, self._latest[session])
        elif "chat_id" in fields and "parent_chat_id" in fields:
            line = self._whole_prompt(fields, _BAILIAN_CHUNK, "s")
            line.parent = self._latest.get(f"chat {fields['parent_chat_id']}")
            session = f"chat {fields['chat_id']}"
        elif "hash_tokens" in fields:
            own = msgspec.convert(fields, _RouterFields, strict=False)
            line = self._whole_prompt(fields, own.hash_tokens, "ms")
            line.cached_tokens = own.cached_tokens or 0
            line.recorded = own.recorded
        elif session and session not in self._latest and "hash_ids" not in fields:
            line = self._whole_prompt({"timestamp": 0} | fields, _MOONCAKE_CHUNK, None, has_ids=False)
        else:
            line = self._whole_prompt({"timestamp": 0} | fields if session else fields, _MOONCAKE_CHUNK, None)
            line.parent = self._latest.get(session or "")
        if session:
            self._latest[session] = line
        return line

    def doubts(self) -> list[str]:
        span_s = (self._last - self._earliest) / 1000
        is_too_fast = self._count >= _FEWEST_TO_JUDGE and span_s < self._count / _MOST_PLAUSIBLE_RATE
        is_a_date = _SECONDS_SINCE_1970[0] < self._earliest < _SECONDS_SINCE_1970[1]
        if span_s <= 0 or not (is_too_fast or is_a_date):
            return []
        return [
            f"`timestamp` is read as milliseconds, so all {self._count:,} requests arrive within {span_s:.3g} s; "
            "if it is in seconds, give --time-unit s, and otherwise --time-unit ms"
        ]

    def _whole_prompt(
        self, fields: dict[str, Any], usual_chunk: int, usual_unit: str | None, *, has_ids: bool = True
    ) -> TraceLine:
        """A session needs no ids, since its later turns share its first prompt."""
        if has_ids and "hash_ids" not in fields and "input_length" in fields:
            raise ValueError("it has no `hash_ids`, so nothing says which prompts share a prefix")
        row = msgspec.convert(fields if has_ids else fields | {"hash_ids": []}, _Row, strict=False)
        chunk, unit = self._traffic.trace_block_size or usual_chunk, self._traffic.time_unit or usual_unit
        if has_ids and not row.input_length // chunk <= len(row.hash_ids) <= -(-row.input_length // chunk):
            raise ValueError(
                f"{len(row.hash_ids)} `hash_ids` of {chunk} tokens do not make an `input_length` of "
                f"{row.input_length}; correct it, or set --trace-block-size"
            )
        if unit is None:
            self._count += 1
            self._earliest, self._last = min(self._earliest, row.timestamp), max(self._last, row.timestamp)
        at_ms = row.timestamp * (1000 if unit == "s" else 1)
        ids = row.hash_ids if has_ids else None
        line = TraceLine(at_ms, row.input_length, row.output_length, ids, chunk, row.adapter, row.salt)
        line.tenant = row.tenant
        line.weight = row.weight
        line.priority = row.priority
        return line

    def _later_turn(self, fields: dict[str, Any], earlier: TraceLine) -> TraceLine:
        turn = msgspec.convert(fields, _LaterTurn, strict=False)
        length = earlier.input_length + earlier.output_length + turn.input_length
        if length > MOST_TOKENS:
            raise ValueError(f"its session has grown to over {MOST_TOKENS:,} tokens; split it")
        return msgspec.structs.replace(
            earlier,
            timestamp=earlier.timestamp + turn.delay,
            input_length=length,
            output_length=turn.output_length,
            hash_ids=None,
            parent=earlier,
            delay=turn.delay,
        )
