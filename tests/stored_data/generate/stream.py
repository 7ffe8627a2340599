"""Captures what the release's bridge, consumer, `kvbus reset` and `kvbus drain` put on the bus."""

from base64 import b64encode

import kvbus
from harness.ports import free_endpoint
from harness.waiting import PATIENCE, until
from stored_data.traffic import probes_in, stand_ins
from stored_data.wire import BridgeEnd, ConsumerEnd, messages_in

_WORKER = "vllm-scopes"


def capture(processes, traffic):
    bus = free_endpoint()
    with stand_ins({_WORKER: traffic[_WORKER]}) as [engine], ConsumerEnd(bus) as consumer:
        # With heartbeats this rare, their timeout outlasts any test that plays them back.
        # With no replay the epoch begins at the first batch, by when this consumer is sure to hear it.
        bridge = processes.bridge(bus, engine.table | {"replay": None}, heartbeat=60)
        consumer.greeting()
        with kvbus.connect(bus) as index:
            engine.wait_for_bridge(index)
        engine.send(engine.before)
        until(lambda: messages_in(consumer.greeting())[0]["counters"]["batches"] == engine.sent)
        payloads = {"heartbeat": consumer.greeting()}
        # An epoch starts empty, so a consumer needs no update of an earlier one.
        wanted = {"type": "update", "epoch": messages_in(payloads["heartbeat"])[0]["epoch"]}.items()
        heard = [frames for frames in consumer.heard if messages_in(frames[1])[0].items() >= wanted]

        with BridgeEnd() as end, kvbus.connect(end.address):
            end.greet(payloads["heartbeat"])
            payloads["fetch"] = end.answer(payloads["heartbeat"])
        payloads["snapshot"] = consumer.ask(payloads["fetch"])

        adapter = next(probe["adapter"] for probe in probes_in(engine.before) if probe["adapter"])
        commands = {
            "reset_adapter": ("reset", "--adapter", adapter),
            "reset": ("reset",),
            "drain": ("drain",),
        }
        for kind, words in commands.items():
            with BridgeEnd() as end:
                command = processes.start(*words, _WORKER, "--bus", end.address)
                end.greet(payloads["heartbeat"])
                payloads[kind] = end.answer(payloads["heartbeat"])
                command.kill()  # it waits for a confirmation, and only its request was wanted
        payloads["outcome"] = consumer.ask(payloads["drain"])

        bridge.terminate()
        while messages_in(payload := consumer.listen())[0]["type"] != "goodbye":
            pass
        payloads["goodbye"] = payload
        assert bridge.wait(PATIENCE) == 0
    assert messages_in(heard[0][1])[0]["sequence"] == 1, "the first update of the epoch was missed"
    return {
        "worker": _WORKER,
        "topic": heard[0][0].decode(),
        "updates": [b64encode(payload).decode() for _, payload in heard],
        "payloads": {kind: b64encode(payload).decode() for kind, payload in payloads.items()},
    }
