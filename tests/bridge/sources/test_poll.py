"""The reader of a polled engine that waits for events, with the answers and the time given by the test."""

import asyncio
import json

import pytest

from harness.waiting import until_async
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.bridge.sources import poll
from kvbus.plugin import PollSource, PollWait
from kvbus.tools.pipeline import Pipeline
from support.rig import profile_for
from support.trtllm import PROMPT, V2, Numbering

WAIT = PollWait(4.0, pause=0.001)


class Polled:
    """Stands in for both the reader's HTTP client and its clock."""

    def __init__(self, url):
        self.url, self.now, self.polls = url, 100.0, 0
        self._answers, self._ids, self._pipeline = asyncio.Queue(), Numbering(), Pipeline()
        source = PollSource("http://engine/events", wait=WAIT, known_waits=(WAIT,), health="/version")
        profile = profile_for("trtllm", tokens_per_block=4, reuse_match_backoff=0)
        self.reader = poll.PollTransport(source).open_reader(
            self._pipeline.publisher, profile, RankIdentity("w"), self
        )

    def monotonic(self):
        return self.now

    async def text(self, _path):
        return ""

    async def post(self, _url, on_answer):
        self.polls += 1
        events, transfer = await self._answers.get()
        on_answer()
        self.now += transfer
        return json.dumps(self._ids.number(events)).encode()

    async def answer(self, *events, transfer=0.0):
        """Answer the open poll, and wait for the next."""
        polls = self.polls
        self.now += WAIT.idle
        self._answers.put_nowait((events, transfer))
        await until_async(lambda: self.polls > polls)

    def status(self, after=0.0):
        self.now += after
        self.reader.tick(self.now)
        self._pipeline.settle()
        return self._pipeline.view.workers()["w"]


@pytest.fixture
async def engine(request, monkeypatch):
    engine = Polled(getattr(request, "param", "http://engine"))
    monkeypatch.setattr(poll, "time", engine)
    await until_async(lambda: engine.polls)
    await engine.answer(V2.created())
    yield engine
    engine.reader.close()


async def test_a_worker_is_an_estimate_while_its_polls_are_spaced_out(engine):
    assert engine.status().accuracy == "exact"
    await engine.answer()
    status = engine.status()
    assert (status.state, status.accuracy) == ("live", "estimate")
    assert "spaced out" in status.reasons[0]
    await engine.answer(V2.stored(PROMPT))
    assert engine.status().accuracy == "exact"


async def test_one_slow_answer_does_not_hide_a_worker_for_as_long_as_the_next_poll_is_open(engine):
    await engine.answer(V2.stored(PROMPT), transfer=5.0)
    assert engine.status().state == "syncing"
    engine.status(after=5.0)
    status = engine.status(after=1.0)
    assert (status.state, status.accuracy) == ("live", "estimate")


async def test_the_engines_wait_does_not_lengthen_a_pause_of_the_bridge(engine, monkeypatch):
    checks = iter([True])
    monkeypatch.setattr(Feed, "paused", property(lambda _: next(checks, False)))
    await engine.answer(V2.stored(PROMPT))
    status = engine.status(after=WAIT.idle)
    assert (status.state, status.accuracy) == ("live", "exact")


@pytest.mark.parametrize(("engine", "warnings"), [("", 1), ("http://engine", 0)], indirect=["engine"])
async def test_slow_polls_of_an_engine_with_no_url_bring_one_warning(engine, caplog, warnings):
    for _ in range(2):
        engine.status(after=5.0)
        await engine.answer()
    assert caplog.text.count("set `url`") == warnings
