"""On a real link that is too slow, no socket on our side shows the queue."""

import itertools
import time

import msgspec

import kvbus
from harness.waiting import until
from support.engines import ZmqEngine
from support.relay import Relay
from support.rig import MODEL
from support.vllm import END, A, stored, worker


def test_a_worker_is_hidden_while_any_link_is_behind(processes, nats, bus):
    """One wait covers the engine's link and the bus, as each has to fall three real seconds behind."""
    numbers = itertools.count(1)
    with (
        ZmqEngine() as near,
        ZmqEngine() as far,
        ZmqEngine() as other,
        Relay(far.events) as to_engine,
        Relay(nats.address) as to_nats,
        kvbus.connect(bus) as direct,
        kvbus.connect(to_nats.address) as relayed,
    ):
        bridge = processes.bridge(bus, worker(near, "near"), worker(far, "far", events=to_engine.address))
        processes.bridge(nats.address, worker(other, "other"), heartbeat=0.1)
        engines = near, far, other

        def publish(*events):
            for engine in engines:
                engine.publish(msgspec.msgpack.encode([time.time() - 3600, events, 0]))

        def matching():
            hashes = [next(numbers) << 8 | block for block in range(8)]
            publish(stored(hashes, [hashes[0], *range(127)]))
            return {*direct.match(A + END, MODEL), *relayed.match(A + END, MODEL)}

        for engine in engines:
            engine.wait_for_subscriber()
        publish(stored([1], A))
        until(lambda: matching() == {"near", "far", "other"})
        to_engine.speed = to_nats.speed = 3000
        until(lambda: matching() == {"near"})
        bridge.wait_for_log("far: the bridge is over 3 seconds behind")
        assert direct.workers()["far"].state == "syncing"
        to_engine.speed = to_nats.speed = None
        until(lambda: matching() == {"near", "far", "other"})
