"""kv-cache-tester's format: one JSON object for each session of an agent, with times in seconds."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from kvbus.replay.spec import Traffic
from kvbus.replay.trace import MOST_TOKENS, TraceLine
from kvbus.sim.spec import Count

_Length = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class _Entry(Struct):
    """A request, or a subagent with requests of its own."""

    t: _Seconds
    type: str = ""
    prompt: _Length | None = field(name="in", default=None)
    output: _Length = field(name="out", default=0)
    hash_ids: list[int | str] = []
    think_time: _Seconds | None = None
    requests: "list[_Entry]" = []


class _Session(Struct):
    requests: list[_Entry]
    block_size: Count = 64
    hash_id_scope: Literal["local", "global"] = "local"


def session_lines(fields: dict[str, Any], traffic: Traffic) -> list[TraceLine]:
    """Raises a ValueError or a MsgspecError that says what is wrong with the session."""
    session = msgspec.convert(fields, _Session, strict=False)
    chunk, unit_ms = traffic.trace_block_size or session.block_size, 1 if traffic.time_unit == "ms" else 1000
    owner = object() if session.hash_id_scope == "local" else None

    def lines(entries: list[_Entry], began: float) -> Iterator[TraceLine]:
        # Some traces count a subagent's times from its own start, and others from the session's.
        offset, parent = began if entries and entries[0].t < began else 0.0, None
        for entry in entries:
            at = offset + entry.t
            yield from lines(entry.requests, at)
            if entry.prompt is None and not entry.requests and entry.type != "subagent":
                raise ValueError(f"the request at `t` {entry.t:g} has no `in`, which is its prompt's length")
            if entry.prompt:
                ids = entry.hash_ids[: -(-entry.prompt // chunk)]
                parent = TraceLine(
                    at * unit_ms, entry.prompt, entry.output, ids, chunk, parent=parent, owner=owner
                )
                if entry.think_time is not None and traffic.wait_for_answers:
                    parent.delay = entry.think_time * unit_ms
                yield parent

    return list(lines(session.requests, 0.0))
