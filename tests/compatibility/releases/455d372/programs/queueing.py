"""A program on `Selector` and its queue, written to the docs of 455d372. It is never updated."""

import kvbus
from kvbus.selection import NoWorker, QueueFull, Request, Selector, Settings, Worker, make_policy


def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind:
        return True
    return False


def selector_of(workers, **settings):
    selector = Selector(make_policy("kv", {"overlap_credit": 5}), Settings(**settings), 1)
    selector.set_workers(workers)
    return selector


def queue(order, expected):
    selector = selector_of([Worker("a")], queue=order, busy_requests=1, queue_limit=2)
    assert selector.submit(Request("running", 100), 0.0).worker == "a"
    assert selector.submit(Request("long", 900), 0.0) is None
    assert selector.submit(Request("short", 100), 0.0) is None
    assert raises(QueueFull, selector.submit, Request("extra", 100), 0.0)
    assert (selector.waiting, selector.admit(1.0)) == (2, [])

    assert selector.release("running", 2.0)
    [choice] = selector.admit(2.0, rematch=lambda request: {"a": 64})
    assert (choice.request, choice.worker, choice.cached_tokens) == (expected, "a", 64)
    assert selector.waiting == 1
    assert selector.book_on("a", Request("forced", 100), 2.0).worker == "a"
    assert selector.loads(2.0)["a"].requests == 2


def reservations():
    selector = selector_of([Worker("a"), Worker("b")], reservation_seconds=10)
    hashes = kvbus.block_hashes(list(range(1000)), selector.settings.hash_tokens, model="org/model")
    request = Request("r1", 1000, {"b": 960}, hashes, session="chat", streamed=False)
    assert selector.select(request, 0.0).worker == "b"
    assert selector.loads(0.0)["b"].requests == 0
    assert selector.reserve(request, 0.0).cached_tokens == 960
    assert selector.changed_loads(0.0)
    selector.report_hit("r1", 1000, 960)
    assert selector.prefill_complete("r1", 1.0) and selector.renew("r1", 8.0)
    assert selector.release("r1", 15.0, failed=True) and not selector.release("r1", 15.0)

    selector.forget("b")
    selector.report("a", 15.0, None, 0)
    selector.report_bookings("a", 7, selector.loads(15.0)["a"], 15.0)
    selector.drain("b")
    assert selector.is_draining("b")
    assert raises(NoWorker, selector.reserve, Request("r2", 100, allowed={"b"}), 15.0)
    selector.drain("b", draining=False)
    assert selector.reserve(Request("r3", 100, {"a": 64}), 15.0, worker="b").worker == "b"
    assert (selector.loads(30.0)["b"].requests, selector.expired) == (0, 1)


def roles():
    selector = selector_of([Worker("p", role="prefill"), Worker("d", role="decode")])
    assert selector.prompt_worker(Request("cold", 1000), 0.0) == "p"
    assert selector.decode_holder(Request("cold", 1000), 0.0) is None
    warm = Request("warm", 1000, {"d": 960}, whole_on_decode=True)
    assert selector.decode_holder(warm, 0.0) == "d"
    assert selector.reserve(warm, 0.0, worker="d").cached_tokens == 960
    assert selector.reserve(Request("leg", 1000, role="prefill"), 0.0).worker == "p"


queue("first_come", "long")
queue("least_work", "short")
reservations()
roles()
assert raises(ValueError, lambda: selector_of([], queue="first_come"))
