from collections import deque

from kvbus.selection import Request, Selector, Worker
from kvbus.selection.dispatcher import Dispatcher
from kvbus.selection.queue import Job
from kvbus.stream.messages import Booked


class Bus:
    """Stands in for the follower."""

    def __init__(self):
        self.heard_bookings, self.sent = deque(), []

    def send_bookings(self, router, loads):
        self.sent.append(loads)


def test_other_routers_hear_at_once_of_each_step_of_a_request():
    bus = Bus()
    dispatcher = Dispatcher(Selector(), float, bus)
    dispatcher.set_workers([Worker("a"), Worker("b")], announcers=["a"])
    bus.heard_bookings.append((Booked("b", 0, 0, 7, 0, 0, 0), 0))
    dispatcher.tick()
    bus.sent.clear()
    dispatcher.book(Job(Request("r", 100, allowed={"a"})))
    dispatcher.prefill_complete("r")
    dispatcher.release("r")
    assert bus.sent == [{"a": (1, 100, 100, ())}, {"a": (1, 0, 100, ())}, {"a": (0, 0, 0, ())}]
