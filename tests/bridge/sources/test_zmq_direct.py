"""The plain socket on which the bridge subscribes, before a real ZMQ publisher."""

import asyncio
import socket
from contextlib import closing
from uuid import uuid4

import pytest

from harness.ports import free_endpoint
from harness.waiting import until_async
from kvbus.bridge.sources import rounds, zmq_direct
from kvbus.bridge.sources.zmq_direct import DirectSubscriber
from kvbus.net import spool
from support.engines import ZmqEngine


class Heard:
    """A subscriber, with the number of each message and each change of its connection, in order."""

    def __init__(self, address):
        self.all, self.is_paused = [], False
        self.subscriber = DirectSubscriber(
            address,
            b"",
            on_run=lambda run: self.all.extend(int.from_bytes(frames[1]) for frames in run),
            on_connection=lambda connected: self.all.append("up" if connected else "down"),
            paused=lambda: self.is_paused,
            after_round=lambda: None,
        )
        self.close = self.subscriber.close


@pytest.mark.parametrize("form", ["address", "name", "file", "abstract"])
async def test_it_waits_for_the_engine_and_follows_it_through_a_restart(form, tmp_path_factory):
    bound = {
        "file": f"ipc://{tmp_path_factory.mktemp('ipc')}/events",
        "abstract": f"ipc://@{uuid4().hex}",
    }.get(form) or free_endpoint()
    with closing(Heard(bound.replace("127.0.0.1", "localhost") if form == "name" else bound)) as heard:
        for _ in range(2):
            with ZmqEngine(bound) as engine:
                await asyncio.to_thread(engine.wait_for_subscriber)
                for number in range(2000):
                    engine.publish(bytes(3_000_000 if number == 1000 else 100))
                await until_async(lambda: 1999 in heard.all)
            await until_async(lambda: "down" in heard.all)
            assert heard.all == ["up", *range(2000), "down"]
            heard.all.clear()
    assert asyncio.get_running_loop() not in rounds._by_loop


async def test_each_address_of_a_name_is_tried(monkeypatch):
    look_up = socket.getaddrinfo
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, 0)) for ip in ("127.0.0.9", "127.0.0.1")]
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *more: addresses if host == "engine.invalid" else look_up(host, *more),
    )
    with ZmqEngine() as engine, closing(Heard(engine.events.replace("127.0.0.1", "engine.invalid"))) as heard:
        await until_async(lambda: heard.all == ["up"])


async def test_a_hurried_subscriber_does_not_wait_for_its_next_try(monkeypatch):
    monkeypatch.setattr(zmq_direct, "RECONNECT_DELAY", 3600)
    failures, subscribe = [], zmq_direct._subscribe_anywhere

    async def counted(*arguments):
        return await subscribe(*arguments) or failures.append(True)

    monkeypatch.setattr(zmq_direct, "_subscribe_anywhere", counted)
    with closing(Heard(address := free_endpoint())) as heard:
        await until_async(lambda: failures)
        with ZmqEngine(address):
            heard.subscriber.hurry()
            await until_async(lambda: heard.all == ["up"])


async def test_while_paused_it_keeps_a_bounded_part_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(spool, "MOST_BYTES", 1 << 20)
    with ZmqEngine() as engine, closing(Heard(engine.events)) as heard:
        heard.is_paused = True
        await asyncio.to_thread(engine.wait_for_subscriber)
        for _ in range(300):
            engine.publish(bytes(100_000))
        await until_async(lambda: spool._usage.now >= 1 << 20 and heard.subscriber.backlog)
        assert (spool._usage.now < 1_400_000, heard.all) == (True, ["up"])
        heard.is_paused = False
        await until_async(lambda: 299 in heard.all and not heard.subscriber.backlog)
        assert heard.all == ["up", *range(300)]


async def test_no_message_from_before_a_break_is_delivered_after_it():
    with ZmqEngine() as engine, closing(Heard(engine.events)) as heard:
        heard.is_paused = True
        await asyncio.to_thread(engine.wait_for_subscriber)
        engine.publish(b"old")
        await until_async(lambda: heard.subscriber.backlog)
        heard.subscriber.start_over()
        heard.is_paused = False
        await asyncio.to_thread(engine.wait_for_subscriber)
        engine.publish(b"new")
        await until_async(lambda: 1 in heard.all)
        assert heard.all == ["up", "down", "up", 1]
