"""Findings about how a ZMQ source is set up, against what the engine says and what its sockets do."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from kvbus.net.addresses import is_loopback
from kvbus.plugin import Deployment, ZmqSource
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.recordings.capture import Capture

_RECONNECTS_WITHIN = 0.5  # a ZMQ socket tries every 0.1 to 0.2 s
_BIND = "set `bind = true` in its [[worker]], or give the engine an endpoint that it binds, like tcp://*:5557"


def about_direction(name: str, source: ZmqSource, told: ZmqSource | None) -> Finding | None:
    """`told` is the source as the engine reports it. The two can differ for good reason, as behind a relay."""
    if not told or told.bind == source.bind:
        return None
    if told.bind:
        text = f"the engine connects to {told.events}, and so would the bridge: neither listens"
        return Finding("fault", name, "both_connect", text, _BIND)
    text = f"the engine listens on {told.events}, and so would the bridge: neither connects"
    return Finding("fault", name, "both_bind", text, f'remove `bind`, and set `events = "{told.events}"`')


async def why_unconnected(
    name: str, source: ZmqSource, told: ZmqSource | None, found: Deployment[Any], *, answers: bool
) -> Finding:
    """`answers` says whether the engine's HTTP server did."""
    if finding := about_direction(name, source, told):
        return finding
    if source.bind:
        fix = "give the engine this machine's address as its endpoint, or remove `bind`"
        return Finding("fault", name, "unreachable", f"no engine connects to {source.events}", fix)
    if await _something_connects_to(source.events):
        text = f"the engine connects to {source.events}, and so would the bridge: neither listens"
        return Finding("fault", name, "both_connect", text, _BIND)
    text = f"nothing publishes at {source.events}"
    if told and told.events != source.events:
        return Finding("fault", name, "unreachable", text, f'set `events = "{told.events}"`')
    if answers:
        remedy = found.no_sources.partition("; ")[2] or "turn its events on"
        fix = f"{remedy}; if they are on, open the port or set `events` to the right one"
        return Finding("fault", name, "events_off", f"the engine answers, but {text}", fix)
    fix = "check the engine and `events`; if the engine connects instead of listening, set `bind = true`"
    return Finding("fault", name, "unreachable", text, fix)


async def _something_connects_to(endpoint: str) -> bool:
    """Listens for a moment where nothing else does, on loopback alone."""
    if not (endpoint.startswith("tcp://") and is_loopback(endpoint)):
        return False
    called, parts = asyncio.Event(), urlsplit(endpoint)

    def hang_up(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        called.set()
        writer.close()

    with suppress(OSError, TimeoutError):
        await asyncio.sleep(_RECONNECTS_WITHIN / 5)  # for the doctor's own socket to finish closing
        async with await asyncio.start_server(hang_up, parts.hostname, parts.port):
            await asyncio.wait_for(called.wait(), _RECONNECTS_WITHIN)
    return called.is_set()


def about_topic(name: str, source: ZmqSource, told: ZmqSource | None, capture: Capture) -> Finding | None:
    used = {topic.decode(errors="replace") for topic in capture.topics} or ({told.topic} if told else set())
    if not source.topic or not used or source.topic in used:
        return None
    text = f"the engine publishes under {', '.join(map(repr, sorted(used)))}, not {source.topic!r}"
    return Finding("fault", name, "wrong_topic", text, f"set `topic = {json.dumps(min(used))}`, or remove it")


def about_replay(name: str, source: ZmqSource, told: ZmqSource | None, capture: Capture) -> Iterator[Finding]:
    if capture.replay_answered:
        yield Finding("ok", name, "replay", f"{source.replay} answers")
        return
    fix = 'add "replay_endpoint":"tcp://*:5657" to the engine\'s events config, and set `replay` to match'
    if told and told.replay and told.replay != source.replay:
        fix = f'set `replay = "{told.replay}"`'
    cause = f"{source.replay} does not answer" if source.replay else "there is no replay endpoint"
    yield Finding("warning", name, "no_replay", f"{cause}, so lost events cannot be recovered", fix)
