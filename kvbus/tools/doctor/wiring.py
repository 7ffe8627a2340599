"""Findings about how a source is connected: its ports, direction, topic and replay socket."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from kvbus.bridge.sources.interfaces import Capture
from kvbus.net.addresses import is_loopback, without_login
from kvbus.plugin import Deployment, Source, ZmqSource
from kvbus.tools.doctor.findings import Finding

_RECONNECTS_WITHIN = 0.5  # a ZMQ socket tries every 0.1 to 0.2 s
_BIND = "set `bind = true` in its [[worker]], or give the engine an endpoint that it binds, like tcp://*:5557"


class WiringChecks:
    """The checks that suit any kind of source. `name` is the worker that the findings are about."""

    def __init__(self, name: str, source: Source) -> None:
        self._name, self._events = name, source.events

    async def why_unconnected(self, failure: str | None) -> Finding:
        """Explain why the source never connected. `failure` is the error, or None if it just timed out."""
        message = failure or f"{without_login(self._events)} does not answer; check the engine"
        return Finding.from_message("fault", self._name, "unreachable", message)

    def about_topic(self, capture: Capture) -> Finding | None:
        return None

    def about_replay(self, capture: Capture) -> Iterator[Finding]:
        yield from ()


def checks_for(name: str, source: Source, found: Deployment[Any]) -> WiringChecks:
    """Choose the checks for a kind of source. `found` is what the engine says about itself."""
    if not isinstance(source, ZmqSource):
        return WiringChecks(name, source)
    reported = next((each for each in found.sources if each.rank == source.rank), None)
    return _ZmqChecks(name, source, reported if isinstance(reported, ZmqSource) else None, found)


class _ZmqChecks(WiringChecks):
    """Compares the source that the bridge would use with the one that the engine reports, if it does.

    The two can differ for good reason, as behind a relay, so a difference only explains another symptom.
    """

    def __init__(
        self, name: str, source: ZmqSource, reported: ZmqSource | None, found: Deployment[Any]
    ) -> None:
        super().__init__(name, source)
        self._source, self._reported, self._found = source, reported, found

    async def why_unconnected(self, failure: str | None) -> Finding:
        if failure and not self._source.bind:
            return await super().why_unconnected(failure)
        if finding := self._about_direction():
            return finding
        if failure:
            fix = "if a bridge listens there, examine it with --bus; if the engine does, remove `bind`"
            return self._fault("cannot_listen", failure.partition("; ")[0], fix)
        return await self._why_no_peer()

    def about_topic(self, capture: Capture) -> Finding | None:
        wanted = self._source.topic
        used = {topic.decode(errors="replace") for topic in capture.topics}
        if not used and self._reported:
            used = {self._reported.topic}
        if not wanted or not used or wanted in used:
            return None
        text = f"the engine publishes under {', '.join(map(repr, sorted(used)))}, not {wanted!r}"
        return self._fault("wrong_topic", text, f"set `topic = {json.dumps(min(used))}`, or remove it")

    def about_replay(self, capture: Capture) -> Iterator[Finding]:
        replay, reported = self._source.replay, self._reported
        if capture.replay_answered:
            yield Finding("ok", self._name, "replay", f"{replay} answers")
            return
        fix = 'add "replay_endpoint":"tcp://*:5657" to the engine\'s events config, and set `replay` to match'
        if reported and reported.replay and reported.replay != replay:
            fix = f'set `replay = "{reported.replay}"`'
        cause = f"{replay} does not answer" if replay else "there is no replay endpoint"
        yield Finding("warning", self._name, "no_replay", f"{cause}, so lost events cannot be recovered", fix)

    def _about_direction(self) -> Finding | None:
        # A reported `bind` is advice to the bridge: it is true if the engine connects.
        reported = self._reported
        if not reported or reported.bind == self._source.bind:
            return None
        if reported.bind:
            return self._both_connect(reported.events)
        text = f"the engine listens on {reported.events}, and so would the bridge: neither connects"
        return self._fault("both_bind", text, f'remove `bind`, and set `events = "{reported.events}"`')

    async def _why_no_peer(self) -> Finding:
        events, reported = self._source.events, self._reported
        if self._source.bind:
            fix = "give the engine this machine's address as its endpoint, or remove `bind`"
            return self._fault("unreachable", f"no engine connects to {events}", fix)
        if await _something_connects_to(events):
            return self._both_connect(events)
        text = f"nothing publishes at {events}"
        if reported and reported.events != events:
            return self._fault("unreachable", text, f'set `events = "{reported.events}"`')
        if self._found.models:  # so its HTTP server answered
            remedy = self._found.no_sources.partition("; ")[2] or "turn its events on"
            fix = f"{remedy}; if they are on, open the port or set `events` to the right one"
            return self._fault("events_off", f"the engine answers, but {text}", fix)
        fix = "check the engine and `events`; if the engine connects instead of listening, set `bind = true`"
        return self._fault("unreachable", text, fix)

    def _both_connect(self, events: str) -> Finding:
        text = f"the engine connects to {events}, and so would the bridge: neither listens"
        return self._fault("both_connect", text, _BIND)

    def _fault(self, code: str, text: str, fix: str) -> Finding:
        return Finding("fault", self._name, code, text, fix)


async def _something_connects_to(endpoint: str) -> bool:
    """Listen at a loopback endpoint for a moment, to see whether an engine is trying to connect to it."""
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
