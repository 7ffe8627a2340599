"""What a tap sends to one reader, and when it gives that reader up."""

from kvbus.tap import protocol
from kvbus.tap.subscription import MOST_WAITING_BYTES, Subscription


def drain(subscription, now=0.0):
    messages = list(subscription.messages(now))
    while subscription.has_work:
        messages += subscription.messages(now)
    return [(kind, int.from_bytes(number), payload) for kind, number, payload in messages]


def test_events_follow_the_snapshot_and_those_from_before_it_are_left_out():
    subscription = Subscription(0.0)
    subscription.add(b"before")
    subscription.begin(iter([b"first", None, b"second"]))
    subscription.add(b"during")
    assert drain(subscription) == [
        (b"snapshot", 0, b"first"),
        (b"snapshot", 1, b"second"),
        (b"events", 2, b"during"),
        (b"current", 3, b""),
    ]
    subscription.add(b"after")
    assert drain(subscription) == [(b"events", 3, b"after")]
    assert drain(subscription, now=1.0) == [(b"current", 4, b"")]


def test_a_snapshot_is_made_only_as_fast_as_it_is_acknowledged():
    part = bytes(protocol.WINDOW_BYTES // 4)
    parts = iter([part] * 10)
    subscription = Subscription(0.0)
    subscription.begin(parts)
    assert len(drain(subscription)) == 4
    subscription.acknowledge(1, 0.0)
    assert len(drain(subscription)) == 1
    assert drain(subscription, now=1.0) == [(b"busy", 5, b"")]
    assert len(list(parts)) == 5


def test_a_reader_that_falls_too_far_behind_is_given_up_and_costs_no_more():
    subscription = Subscription(0.0)
    subscription.begin(iter([b"part"]))
    payload = bytes(1 << 20)
    for _ in range(200):
        subscription.add(payload)
    assert subscription.is_over
    assert len(subscription._waiting) * len(payload) <= MOST_WAITING_BYTES + len(payload)


def test_a_silent_reader_is_given_up():
    subscription = Subscription(0.0)
    subscription.acknowledge(0, 5.0)
    drain(subscription, now=4.0 + protocol.LONGEST_SILENCE)
    assert not subscription.is_over
    drain(subscription, now=6.0 + protocol.LONGEST_SILENCE)
    assert subscription.is_over
