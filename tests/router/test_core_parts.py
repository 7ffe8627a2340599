"""The exchange of bookings, the digests of turns and the trace file, each with no router around it."""

import asyncio
import json
import resource
from collections import deque

import pytest

from kvbus.consumer.follower import KnownWorker
from kvbus.router.core.booking_exchange import BookingExchange
from kvbus.router.core.dispatch import Dispatcher, RoutingJob
from kvbus.router.core.fleet import Fleet
from kvbus.router.core.trace_file import TracedPrompt, TraceFile
from kvbus.router.core.turns import turn_digests
from kvbus.selection import Request, Selector
from kvbus.stream.messages import Booked, Description


class Bus:
    """Stands in for the follower."""

    def __init__(self):
        self.heard_bookings, self.sent = deque(), []

    def send_bookings(self, router, loads):
        self.sent.append(loads)


def known(*names):
    description = Description(
        engine="vllm", model="m", state="live", accuracy="exact", fingerprint=b"", block_size=16
    )
    return {name: KnownWorker(description, "live", name) for name in names}


@pytest.fixture
def parts():
    bus, fleet, selector = Bus(), Fleet(), Selector()
    fleet.sync(known("a", "b"), 0)
    return bus, fleet, Dispatcher(fleet, selector, float, BookingExchange(bus, fleet, selector, float))


def test_other_routers_hear_at_once_of_each_step_of_a_request(parts):
    bus, fleet, dispatcher = parts
    bus.heard_bookings.append((Booked("b", 0, 0, 7, 0, 0, 0), 0))
    dispatcher.follow_fleet([])
    bus.sent.clear()
    asyncio.run(dispatcher.reserve(RoutingJob(Request("r", 100), lambda: [fleet.workers["a"]], dict)))
    dispatcher.prefill_complete("r")
    dispatcher.release("r")
    assert bus.sent == [{"a": (1, 100, 100, ())}, {"a": (1, 0, 100, ())}, {"a": (0, 0, 0, ())}]


def test_a_router_announces_itself_through_a_bridge_that_runs(parts):
    bus, fleet, dispatcher = parts
    fleet.sync(known("b"), 0)
    dispatcher.follow_fleet([])
    assert bus.sent == [{"b": (0, 0, 0, ())}]


@pytest.mark.parametrize("later", ["hello", [{"type": "text", "text": "hello"}]])
def test_a_turn_is_known_again_once_its_cache_mark_has_moved_on(later):
    def digests(content):
        return turn_digests({"messages": [{"role": "user", "content": content}]})

    marked = [{"type": "text", "cache_control": {"type": "ephemeral"}, "text": "hello"}]
    assert digests(marked) == digests(later) != digests("goodbye")


def test_a_full_disk_leaves_no_half_line_in_the_trace(tmp_path, caplog):
    trace, prompt = TraceFile(path := tmp_path / "trace.jsonl"), TracedPrompt(0, 16, [1])
    trace.write(prompt, 1, 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        trace.write(prompt, 2, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trace.write(prompt, 3, 0)
    assert [json.loads(line)["output_length"] for line in path.read_text().splitlines()] == [1, 3]
    assert "cannot write the trace" in caplog.text
