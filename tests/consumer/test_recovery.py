"""Real consumers whose bridge or NATS server dies, freezes or has a twin."""

import signal

import kvbus
from harness.waiting import until
from support.engines import ZmqEngine
from support.vllm import A, B, C, batch, cached, removed, stored, worker


def test_consumers_heal_after_the_bridge_is_killed_or_stopped(bus_address, processes, engine):
    with kvbus.connect(bus_address) as index:
        engine.publish(batch(stored([1, 2, 3], A + B + C)))
        bridge = processes.bridge(bus_address, worker(engine, replay=True))
        until(lambda: cached(index, A + B + C) == 48)
        bridge.send_signal(signal.SIGSTOP)
        until(lambda: not index.workers())
        engine.publish(batch(removed(3)))
        bridge.send_signal(signal.SIGCONT)
        until(lambda: cached(index, A + B + C) == 32)
        bridge.kill()
        bridge.wait()
        engine.publish(batch(removed(2)))
        processes.bridge(bus_address, worker(engine, replay=True))
        until(lambda: cached(index, A + B + C) == 16)


def test_consumers_heal_after_nats_restarts(nats, processes, engine):
    with kvbus.connect(nats.address) as index:
        engine.publish(batch(stored([1, 2], A + B)))
        processes.bridge(nats.address, worker(engine, replay=True))
        until(lambda: cached(index, A + B) == 32)
        nats.stop()
        until(lambda: not index.ready and not cached(index, A + B))
        engine.publish(batch(removed(2)))
        nats.start()
        until(lambda: index.ready and cached(index, A + B) == 16)


def test_a_second_bridge_with_the_same_worker_is_reported_and_waits_its_turn(nats, processes, caplog):
    with ZmqEngine() as one, ZmqEngine() as two, kvbus.connect(nats.address) as index:
        one.publish(batch(stored([1], A)))
        two.publish(batch(stored([2], B)))
        first = processes.bridge(nats.address, worker(one, replay=True))
        until(lambda: cached(index, A))
        processes.bridge(nats.address, worker(two, replay=True))
        until(lambda: "also publishes a worker named 'w'" in caplog.text)
        assert (cached(index, A), cached(index, B)) == (16, 0)
        first.kill()
        until(lambda: (cached(index, A), cached(index, B)) == (0, 16))
