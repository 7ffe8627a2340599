"""The order of the queue among tenants and priorities, and what it costs."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbus.base.terms import EngineLoad
from kvbus.selection import QueueFull, Request, Worker
from kvbus.selection.admission.queue import LONGEST_HOLD
from kvbus.selection.jobs import Job
from support.dispatching import Clients


def one_slot(**settings):
    """One worker, whose one place is taken."""
    clients = Clients([Worker("a")], queue="first_come", busy_requests=1, **settings)
    clients.submit(Job(Request("first", 1)))
    return clients


def flood(clients, tenant, count, tokens=20_000, **fields):
    return [
        clients.submit(Job(Request(f"{tenant}{n}", tokens, tenant=tenant, **fields))) for n in range(count)
    ]


def serve(clients, count, seconds=0.0):
    """End that many requests in turn, and return the tenant of each that follows one."""
    for _ in range(count):
        clients.wait(seconds)
        clients.release(next(reversed(clients.booked)))
    return "".join(name[0] for name in list(clients.booked)[-count:])


@given(st.integers(1, 5), st.integers(1, 5))
def test_tenants_get_the_workers_time_in_the_ratio_of_their_weights(weight, length):
    clients = one_slot()
    flood(clients, "x", 60, weight=weight)
    flood(clients, "y", 60, tokens=20_000 * length)
    served = Counter(serve(clients, 50))
    assert served["x"] / weight == pytest.approx(served["y"] * length, abs=length + 1)


def test_a_hit_is_cheap():
    clients = one_slot()
    flood(clients, "x", 40)
    flood(clients, "y", 40, matches={"a": 19_000})
    served = Counter(serve(clients, 40))
    assert served["y"] > 5 * served["x"] > 0


def test_a_latecomer_neither_waits_behind_a_flood_nor_makes_up_for_lost_time():
    clients = one_slot()
    flood(clients, "x", 50)
    serve(clients, 20)
    flood(clients, "y", 20)
    assert Counter(serve(clients, 6)) == {"x": 3, "y": 3}


def test_a_higher_priority_goes_first_and_a_lower_one_does_not_starve():
    clients = one_slot()
    flood(clients, "l", 1)
    flood(clients, "h", 30, priority=1)
    assert serve(clients, 12, seconds=LONGEST_HOLD / 10) == "h" * 9 + "l" + "hh"


def test_an_overdue_backlog_does_not_go_before_another_tenant():
    clients = one_slot()
    flood(clients, "x", 50)
    clients.wait(LONGEST_HOLD)
    flood(clients, "y", 1)
    assert "y" in serve(clients, 2)


def test_a_regular_tenant_is_not_starved_by_an_endless_stream_of_new_ones():
    clients = one_slot()
    flood(clients, "regular", 3)
    for number in range(30):
        flood(clients, f"new{number}-", 1)
        if number > 3:
            serve(clients, 1)
    assert "regular2" in clients.booked


def test_a_newcomer_does_not_pay_for_the_turns_of_a_higher_priority():
    clients = one_slot()
    flood(clients, "x", 30)
    flood(clients, "h", 21, priority=1)
    serve(clients, 20)
    flood(clients, "y", 1)
    assert "y" in serve(clients, 3)


def test_a_queue_that_is_full_of_bytes_refuses_the_tenant_with_most_too():
    clients = one_slot()
    clients.selector.turns.most_bytes = 100
    many = [clients.submit(Job(Request(f"x{n}", 1, tenant="x")), size=20) for n in range(5)]
    clients.submit(Job(Request("y", 1, tenant="y")), size=30)
    assert [waiter.ended for waiter in many] == [None, None, None, "displaced", "displaced"]


def test_a_full_queue_refuses_the_tenant_with_most_in_it():
    clients = one_slot(queue_limit=5)
    many = flood(clients, "x", 5)
    with pytest.raises(QueueFull):
        clients.submit(Job(Request("more", 1, tenant="x")))
    few = flood(clients, "y", 2)
    assert [waiter.ended for waiter in many + few] == [None, None, None, "displaced", "displaced", None, None]
    with pytest.raises(QueueFull):
        clients.submit(Job(Request("more", 1, tenant="y")))
    assert clients.selector.waiting == 5


def test_a_long_queue_is_not_looked_at_for_another_models_request_nor_as_it_leaves():
    clients = Clients([Worker("a", model="m"), Worker("b", model="n")], queue="first_come", busy_requests=1)
    waiters = flood(clients, "x", 500, allowed={"a"})
    clients.tries = 0
    for number in range(10):
        clients.submit(Job(Request(f"other{number}", 1, allowed={"b"})))
        clients.release(f"other{number}")
    for waiter in waiters:
        clients.dispatcher.leave(waiter)
        clients.settle()
    assert (clients.tries, clients.selector.waiting) == (10, 0)


@pytest.mark.parametrize("slots", [4, 32])
def test_the_engines_limit_is_learned_and_the_engine_is_never_left_idle(slots):
    """The engine runs so many requests at once, each for a second, and reports its queue. Later it can run more."""
    clients = Clients([Worker("a")])
    sent = ended = 0
    first_slots = slots

    def second(slots):
        nonlocal sent, ended
        for _ in range(4 * first_slots - (sent - ended)):
            sent += 1
            clients.submit(Job(Request(str(sent), 100, tenant="x")))
        in_engine = list(clients.booked)[ended:]
        running = in_engine[:slots]
        clients.wait(1)
        clients.selector.report("a", clients.now, EngineLoad(len(running), len(in_engine) - len(running)))
        for request in running:
            clients.release(request)
        ended += len(running)
        return len(running), len(in_engine)

    running, in_engine = zip(*(second(slots) for _ in range(12)), strict=True)
    assert set(running) == {slots}
    assert max(in_engine[-4:]) <= 1.25 * slots + 3
    assert [second(3 * slots)[0] for _ in range(10)][-1] == 3 * slots
