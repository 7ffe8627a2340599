"""`kvbus tail`: a line for each message on the stream."""

import json
import struct
import sys
from collections import Counter
from datetime import datetime
from typing import Any

import msgspec

from kvbus.base.printing import printable
from kvbus.base.settings import suggest
from kvbus.base.terms import TierMatch
from kvbus.consumer.bus_listener import listen
from kvbus.net.access import Access
from kvbus.stream.messages import Booked, Description, Heartbeat, Message, Pools, Update

# An update has a mark byte for each hash. schemas/README.md explains its values and this flag.
_MARKS = dict(enumerate(("removed", *TierMatch._fields, "leads_on")))
_FIRST_BLOCK = 8


async def tail(
    address: str,
    access: Access,
    *,
    secret: bytes,
    worker: str | None,
    heartbeats: bool,
    count: int | None,
    as_json: bool,
) -> None:
    """A worker's first heartbeat is always shown, as it says what the worker is."""
    introduced: set[str] = set()
    printed, problem = 0, None
    async with listen(address, access, secret) as listener:
        messages = await listener.take()  # the bridges' greetings
        if worker and worker not in (known := {name for each in messages for name in _names(each)}):
            hint = suggest(worker, known) if known else "the bridge's log says why"
            print(printable(f"kvbus: no worker is named {worker!r} yet; {hint}"), file=sys.stderr)
        while True:
            for message in messages:
                if worker and worker not in _names(message):
                    continue
                if isinstance(message, Booked | Pools) and not heartbeats:  # these are repeated every second
                    continue
                if isinstance(message, Heartbeat):
                    if message.worker in introduced and not heartbeats:
                        continue
                    introduced.add(message.worker)
                print((_as_json if as_json else _as_text)(message, datetime.now().astimezone()))
                if (printed := printed + 1) == count:
                    return
            sys.stdout.flush()
            if problem != (problem := listener.problem):
                print(f"kvbus: {problem or 'the bus answers again'}", file=sys.stderr)
            messages = await listener.take()


def _names(message: Message) -> set[str]:
    """The names by which --worker selects this message: its worker's, and for a rank its engine's."""
    return {message.worker, message.worker.rpartition("/")[0]} - {""}


def _as_json(message: Message, now: datetime) -> str:
    fields: dict[str, Any] = msgspec.to_builtins(message, builtin_types=[bytes])
    if isinstance(message, Update):  # in hex, as many JSON readers round 64-bit integers
        fields["hashes"] = [f"{value:016x}" for (value,) in struct.iter_unpack("<Q", message.hashes)]
        fields["marks"] = [_mark(mark) for mark in message.marks]
    elif isinstance(message, Heartbeat):
        fields["digest"] = message.digest[::-1].hex()
    return json.dumps({"time": now.isoformat(timespec="milliseconds"), **fields}, default=bytes.hex)


def _as_text(message: Message, now: datetime) -> str:
    parts = []
    if isinstance(message, Update):
        parts = [f"{count} {mark}" for mark, count in Counter(map(_mark, message.marks)).items()]
    elif isinstance(message, Heartbeat):
        parts = [f"{message.count} entries"]
    if isinstance(message, Update | Heartbeat) and message.description:
        parts.append(_describe(message.description))
    head = f"{now:%H:%M:%S}.{now.microsecond // 1000:03} {message.worker} #{message.sequence}"
    return printable(f"{head} {type(message).__name__.lower()} {', '.join(parts)}".rstrip())


def _mark(mark: int) -> str:
    return _MARKS.get(mark & ~_FIRST_BLOCK, "unknown")


def _describe(worker: Description) -> str:
    why = f" ({'; '.join(worker.reasons)})" if worker.reasons else ""
    return f"{worker.engine} {worker.model}, {worker.state}, {worker.accuracy}{why}"
