"""Findings about how a source is connected: its ports, direction, topic and replay socket."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from kvbus.bridge.sources.interfaces import Capture
from kvbus.net.addresses import is_loopback, reachable, without_login
from kvbus.net.zmq_peers import publisher_connects_to, publisher_listens_at
from kvbus.plugin import Deployment, Source, ZmqSource
from kvbus.tools.doctor.findings import Finding

_CLOSES_WITHIN = 0.1  # seconds for the doctor's own socket to finish closing
_USUAL_PORT = 5557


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
    match source, next((each for each in found.sources if each.rank == source.rank), None):
        # An assumed endpoint may be another engine's, so it is no ground for advice.
        case ZmqSource() as zmq_source, ZmqSource(assumed=False) as reported:
            return _ZmqChecks(name, zmq_source, reported, found)
        case ZmqSource() as zmq_source, _:
            return _ZmqChecks(name, zmq_source, None, found)
    return WiringChecks(name, source)


def as_settings(sources: Sequence[Source]) -> str:
    """The settings that name all of an engine's sources. With `events` alone, replay and the other ranks are lost."""
    values = {
        "events": [source.events for source in sources],
        "replay": [source.replay for source in sources if isinstance(source, ZmqSource) and source.replay],
    }
    return " and ".join(
        f"`{key} = {json.dumps(each if len(each) > 1 else each[0])}`"
        for key, each in values.items()
        if len(each) == len(sources)
    )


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
        if failure and self._found.models and await publisher_listens_at(self._source.events):
            # The port is taken on this machine, and a wildcard cannot be connected to.
            return self._both_bind(reachable(self._source.events, "http://127.0.0.1"))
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
        fix = self._how_to_add_replay()
        if reported and reported.replay and reported.replay != replay:
            # With several ranks, one endpoint would be taken for rank 0's.
            is_alone = len(self._found.sources) == 1
            fix = (
                f'set `replay = "{reported.replay}"`'
                if is_alone
                else f"set {as_settings(self._found.sources)}"
            )
        cause = f"{replay} does not answer" if replay else "there is no replay endpoint"
        yield Finding("warning", self._name, "no_replay", f"{cause}, so lost events cannot be recovered", fix)

    def _how_to_add_replay(self) -> str:
        source, add = self._source, 'add "replay_endpoint":"tcp://*:{}" to the engine\'s events config'
        if source.replay and (port := urlsplit(source.replay).port):  # the bridge looks there already
            return (
                f"{add.format(port - source.rank)}; if it has another, set `events` and `replay` to its ports"
            )
        # Each rank adds 1 to both ports, so leave room between them.
        port = (urlsplit(source.events).port or _USUAL_PORT) - source.rank + 100
        if self._reported:
            return f"{add.format(port)}, and if you have set `events`, set `replay = {port}` too"
        return f"set `replay` to the engine's replay port; if it has none, {add.format(port)} first"

    def _about_direction(self) -> Finding | None:
        # A reported `bind` is advice to the bridge: it is true if the engine connects.
        reported = self._reported
        if not reported or reported.bind == self._source.bind:
            return None
        if reported.bind:
            return self._both_connect(reported.events)
        return self._both_bind(reported.events)

    async def _why_no_peer(self) -> Finding:
        events, reported = self._source.events, self._reported
        if self._source.bind:
            fix = "give the engine this machine's address as its endpoint, or remove `bind`"
            return self._fault("unreachable", f"no engine connects to {events}", fix)
        if await _engine_connects_to(events):
            return self._both_connect(events)
        text = f"nothing publishes at {events}"
        remedy = self._found.no_sources.partition("; ")[2] or "turn its events on"
        if reported and reported.events != events:
            return self._fault("unreachable", text, f"set {as_settings(self._found.sources)}")
        if self._found.models and all(each.events != events for each in self._found.sources):
            fix = "set `events` to the port in the engine's own events config, and open that port"
            return self._fault(
                "unreachable", f"the engine answers, but {text}", f"{fix}; if it has none, {remedy}"
            )
        if self._found.models:  # so its HTTP server answered
            fix = f"{remedy}; if they are on, open the port or set `events` to the right one"
            return self._fault("events_off", f"the engine answers, but {text}", fix)
        fix = "check the engine and `events`; if the engine connects instead of listening, set `bind = true`"
        return self._fault("unreachable", text, fix)

    def _both_bind(self, events: str) -> Finding:
        text = f"the engine listens on {events}, and so would the bridge: neither connects"
        settings = as_settings(self._found.sources) if self._reported else f'`events = "{events}"`'
        return self._fault("both_bind", text, f"remove `bind`, and set {settings}")

    def _both_connect(self, events: str) -> Finding:
        text = f"the engine connects to {events}, and so would the bridge: neither listens"
        # `bind` is refused without `events`, which a discovered source does not have.
        with_events = f" with {as_settings(self._found.sources)}" if self._source.assumed else ""
        fix = (
            f"set `bind = true`{with_events}, or give the engine an endpoint that it binds, like tcp://*:5557"
        )
        return self._fault("both_connect", text, fix)

    def _fault(self, code: str, text: str, fix: str) -> Finding:
        return Finding("fault", self._name, code, text, fix)


async def _engine_connects_to(endpoint: str) -> bool:
    """A running bridge keeps trying the endpoint too, so only a publisher counts."""
    if not (endpoint.startswith("tcp://") and is_loopback(endpoint)):
        return False
    await asyncio.sleep(_CLOSES_WITHIN)
    return await publisher_connects_to(endpoint)
