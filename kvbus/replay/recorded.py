"""What routers have recorded in a trace besides its requests: the fleet's shape, and each request's account."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvbus.analytics.report import Report
from kvbus.analytics.tally import Tally
from kvbus.analytics.traced import FleetShape, Recorded
from kvbus.base.errors import KvbusError
from kvbus.replay.trace import TraceLine
from kvbus.sim.spec import EngineSpec

_POOL_KEYS = ("topology", "workers", "prefill_workers", "decode_workers", "layout")
_MOST_ROUTERS = 64
_SAME_KEY = "give all routers the same KVBUS_SECRET"

_Timed = Sequence[tuple[float, Recorded]]  # each with its timestamp


def recorded_of(lines: Sequence[TraceLine]) -> _Timed:
    return [(line.timestamp, line.recorded) for line in lines if line.recorded]


def usual_shape(recorded: _Timed) -> FleetShape:
    """The commonest one. A router may have served requests before it knew the sizes."""
    shapes = Counter(each.fleet for _, each in recorded)
    return max(shapes, key=lambda shape: (shape.block_size > 0, shape.cache_tokens > 0, shapes[shape]))


def fleet_settings(recorded: _Timed, given: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings that make a replay's fleet like the recorded one, wherever `given` has none."""
    shape = usual_shape(recorded)
    engine = given.get("engine", {})
    settings: dict[str, Any] = {}
    if not any(key in given for key in _POOL_KEYS):
        if shape.prefill_workers and shape.decode_workers:
            settings["prefill_workers"] = shape.prefill_workers + shape.workers
            settings["decode_workers"] = shape.decode_workers
        else:
            settings["workers"] = shape.workers + shape.decode_workers
    if "block_size" not in engine:
        settings["engine.block_size"] = shape.block_size
    block_size = str(engine.get("block_size", shape.block_size or EngineSpec().block_size)).strip()
    if "blocks" not in engine and block_size.isdecimal() and int(block_size):
        settings["engine.blocks"] = shape.cache_tokens // int(block_size)
    if "count" not in given.get("routers", {}):
        settings["routers.count"] = min(_most_at_once(_spans(recorded, "router")), _MOST_ROUTERS)
    return {key: value for key, value in settings.items() if value}


def doubts(lines: Sequence[TraceLine], name: object) -> list[str]:
    """Raises a KvbusError if the lines of routers that ran together cannot be joined."""
    if not (recorded := recorded_of(lines)):
        return []
    keys = _spans(recorded, "key")
    if _most_at_once(keys) > 1:
        raise KvbusError(
            f"{name}: its routers hashed with different keys, so a conversation that went through both would look "
            f"new; {_SAME_KEY} and record again, or replay each router's trace by itself"
        )
    found = []
    if len(keys) > 1 or len(recorded) < len(lines):
        found.append(f"its parts have different keys, so each starts with a cold cache; {_SAME_KEY}")
    if not usual_shape(recorded).cache_tokens:
        found.append("the router did not know the size of the workers' caches; check --blocks")
    return found


def report(recorded: _Timed) -> Report:
    """The routers' own report for these requests. A trace names no model or tenant."""
    recorded = sorted(recorded, key=lambda pair: pair[0])
    tally = Tally(start=recorded[0][0] / 1000)
    for at_ms, each in recorded:
        tally.add(each.account, at=at_ms / 1000, model="", worker=each.worker, tenant=None)
        if each.wait_reason:
            tally.add_wait(each.queue_seconds, each.wait_reason, tenant=None)
    shape = usual_shape(recorded)
    capacity = shape.cache_tokens * (shape.workers + shape.prefill_workers)
    made = tally.report(end=recorded[-1][0] / 1000, capacities={"": capacity})
    made.source = "trace"
    made.routers = _most_at_once(_spans(recorded, "router"))
    made.notes.append("A trace has only the requests that were tokenized and answered in full.")
    return made


def _spans(recorded: _Timed, field: str) -> list[tuple[float, float]]:
    """The first and the last time of each value of the field."""
    spans: dict[str, tuple[float, float]] = {}
    for at, each in recorded:
        first, last = spans.get(name := getattr(each, field), (at, at))
        spans[name] = min(first, at), max(last, at)
    return list(spans.values())


def _most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    return max(sum(first <= at <= last for first, last in spans) for at, _ in spans)
