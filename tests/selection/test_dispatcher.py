import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbus.selection import Request, Selector, Worker
from kvbus.selection.dispatcher import Dispatcher
from kvbus.selection.jobs import Job, Pair
from kvbus.stream.messages import Booked
from support.dispatching import Bus, Clients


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
    assert bus.sent == [{"a": (1, 100, 100, (), ())}, {"a": (1, 0, 100, (), ())}, {"a": (0, 0, 0, (), ())}]


ARRIVAL = st.tuples(st.integers(1, 500), st.sets(st.sampled_from("abc"), min_size=1))


@given(st.sampled_from(["first_come", "least_work"]), st.lists(ARRIVAL | st.integers(0, 9), max_size=40))
def test_waiting_requests_get_their_workers_in_the_order_of_a_plain_list(order, steps):
    """A step is a request, with its length and its workers, or the number of an earlier one that ends."""
    clients = Clients([Worker(name) for name in "abc"], queue=order, busy_requests=1)
    waiting, running, arrived = [], {}, 0
    for step in steps:
        if isinstance(step, tuple):
            request = Request(str(arrived), step[0], allowed=step[1])
            arrived += 1
            waiting.append(request)
            clients.submit(Job(request))
        else:
            waiting = [each for each in waiting if each.id != str(step)]
            running.pop(str(step), None)
            clients.dispatcher.release(str(step))
        clients.settle()
        for request in sorted(waiting, key=lambda each: each.tokens if order == "least_work" else 0):
            free = request.allowed - set(running.values())
            assert (request.id in clients.booked) == bool(free)
            if free:
                running[request.id] = clients.booked[request.id].choice.worker
                assert running[request.id] in free
                waiting.remove(request)
        assert clients.dispatcher.selector.waiting == len(waiting)


def test_a_newcomer_cannot_take_the_room_of_a_request_that_has_been_woken():
    clients = Clients([Worker("a")], queue="first_come", busy_requests=1)
    clients.submit(Job(Request("running", 1)))
    clients.submit(Job(Request("woken", 1)))
    clients.dispatcher.release("running")
    clients.submit(Job(Request("newcomer", 1)))
    clients.settle()
    assert list(clients.booked) == ["running", "woken"]


def test_a_split_request_holds_neither_worker_until_both_have_room():
    workers = [Worker("p", role="prefill"), Worker("d1", role="decode"), Worker("d2", role="decode")]
    clients = Clients(workers, queue="first_come", busy_requests=1)

    def split(name, **matches):
        request = Request(name, 100, matches, allowed=(), whole_on_decode=True)
        return Job(request, [Pair({"p"}, {"d1", "d2"})], decode_alone={"d1", "d2"})

    clients.submit(split("first"))
    clients.submit(split("second"))
    first = clients.booked["first"]
    (idle,) = {"d1", "d2"} - {first.choice.worker}
    assert (clients.dispatcher.loads()[idle].requests, clients.dispatcher.selector.waiting) == (0, 1)

    clients.submit(split("cached", **{idle: 96}))  # it needs no prefill worker
    assert (clients.booked["cached"].choice.worker, clients.booked["cached"].skips_hand_off) == (idle, True)
    clients.dispatcher.release(first.prefill.request)
    clients.settle()
    assert "second" not in clients.booked
    clients.dispatcher.release("cached")
    clients.settle()
    assert (clients.booked["second"].prefill.worker, clients.booked["second"].choice.worker) == ("p", idle)


@pytest.mark.parametrize("order", ["first_come", "least_work"])
def test_a_full_queue_empties_as_fast_as_room_appears(order):
    clients = Clients([Worker("a")], queue=order, busy_requests=50, queue_limit=50)
    for number in range(100):
        clients.submit(Job(Request(str(number), 10)))
    for number in range(50):
        clients.dispatcher.release(str(number))
    clients.submit(Job(Request("newcomer", 1)))  # it is not refused, as the others are about to leave
    clients.run_one_turn()
    assert list(clients.booked) == [str(number) for number in range(100)]


def test_the_room_that_one_large_request_leaves_is_filled_in_a_few_turns():
    clients = Clients([Worker("a")], queue="first_come", busy_prefill_tokens=1000)
    clients.submit(Job(Request("large", 1000)))
    for number in range(100):
        clients.submit(Job(Request(str(number), 1)))
    clients.dispatcher.release("large")
    for _ in range(7):
        clients.run_one_turn()
    assert clients.dispatcher.selector.waiting == 0


def test_routers_pause_in_the_order_of_their_ids_and_only_before_a_long_prefill():
    pauses = []
    for own in range(3):
        bus = Bus()
        dispatcher = Dispatcher(Selector(), float, bus, own)
        dispatcher.set_workers([Worker("a")], announcers=[])
        assert not dispatcher.pause_for(Job(Request("alone", 50_000)))
        bus.heard_bookings.extend((Booked("a", 0, 0, other, 0, 0, 0), 0) for other in range(3))
        dispatcher.tick()
        assert not dispatcher.pause_for(Job(Request("cached", 50_000, {"a": 49_984})))
        pauses.append(dispatcher.pause_for(Job(Request("cold", 50_000))))
    assert 0 == pauses[0] < pauses[1] < pauses[2] < 0.01
