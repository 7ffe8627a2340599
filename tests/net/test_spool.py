"""The messages that wait to be read are bounded in bytes."""

import asyncio
import threading

import pytest

from harness.ports import free_endpoint
from harness.waiting import until_async
from kvbus.net import spool
from kvbus.net.zmq_sockets import Subscriber
from support.engines import ZmqEngine


@pytest.mark.parametrize("bind", [False, True])
async def test_unread_messages_are_bounded_in_bytes(bind, monkeypatch):
    """A reader that connects leaves the rest with the sender. One that binds cannot, and reports a break."""
    monkeypatch.setattr(spool, "MOST_BYTES", 1 << 20)
    address, count, received, connections, paused = free_endpoint(), 300, [], [], threading.Event()
    with ZmqEngine(address, connect=bind) as engine:
        paused.set()
        subscriber = Subscriber(
            address,
            [b""],
            on_message=lambda frames: received.append(int.from_bytes(frames[1])),
            on_connection=connections.append,
            bind=bind,
            paused=paused.is_set,
            rcvhwm=0 if bind else 4,
        )
        try:
            await asyncio.to_thread(engine.wait_for_subscriber)
            for _ in range(count):
                engine.publish(bytes(100_000))
            await until_async(lambda: False in connections or (not bind and spool._usage.now >= 1 << 20))
            assert spool._usage.now < 1_200_000
            assert not received
            paused.clear()
            if not bind:
                await until_async(lambda: len(received) == count)
                assert received == list(range(count))
        finally:
            subscriber.close()
        assert spool._usage.now == 0
