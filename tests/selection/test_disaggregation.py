import pytest

from kvbus.selection import NoWorker, Request, Selector, Settings, Worker

FLEET = [Worker("a"), Worker("p", role="prefill"), Worker("d1", role="decode"), Worker("d2", role="decode")]


def selector_of(**settings):
    selector = Selector(settings=Settings(**settings))
    selector.set_workers(FLEET)
    return selector


@pytest.mark.parametrize(
    ("tokens", "held", "in_flight", "holder"),
    [
        (1000, 900, [], "d1"),
        (1000, 899, [], None),  # the tail is too long
        (150, 64, [], None),  # it is short, but most of the prompt
        (1000, 950, [10], "d1"),
        (1000, 949, [10], None),  # the other request would wait for it too
        (1000, 999, [2000], "d1"),
        (1000, 999, [2001], None),  # the other decode worker has far less to do
    ],
)
def test_a_decode_worker_takes_only_a_short_tail(tokens, held, in_flight, holder):
    selector = selector_of(decode_tail_tokens=100)
    for number, length in enumerate(in_flight):
        selector.book_on("d1", Request(str(number), length, role="decode"), 0)
    assert selector.decode_holder(Request("r", tokens, {"d1": held, "p": tokens - 1}), 0) == holder


def test_a_busy_or_drained_decode_worker_is_no_holder():
    selector, request = (
        selector_of(queue="first_come", busy_requests=1),
        Request("r", 100, {"d1": 96, "d2": 96}),
    )
    selector.book_on("d1", Request("other", 1, role="decode"), 0)
    assert selector.decode_holder(request, 0) == "d2"
    selector.drain("d2")
    assert selector.decode_holder(request, 0) is None


def test_a_mixed_fleet_goes_by_cache_and_a_pair_bears_its_decode_workers_load():
    selector = selector_of()
    assert [selector.prompt_worker(Request("r", 1000, {name: 640}), 0) for name in "ap"] == ["a", "p"]
    for name in ("d1", "d2"):
        selector.book_on(name, Request(name, 100_000, role="decode"), 0)
    assert selector.prompt_worker(Request("r", 1000, {"p": 640}), 0) == "a"
    with pytest.raises(NoWorker):
        selector.prompt_worker(Request("r", 1000, allowed={"p"}), 0)
