"""Today's consumer and bridge understand the payloads that a release's put on the bus."""

from base64 import b64decode
from types import SimpleNamespace

import pytest
from msgspec import msgpack

import kvbus
from harness.waiting import caught_up, until
from stored_data.folders import FIRST, RELEASES, read
from stored_data.traffic import all_traffic, probes_in, stand_ins
from stored_data.wire import BridgeEnd, ConsumerEnd, messages_in

# Consumers need not follow a bridge of the first release, so only its requests and their answers are kept.
LATER = pytest.mark.parametrize(
    "release", [each for each in RELEASES if each != FIRST], ids=lambda folder: folder.name
)
EVERY = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def captured(release):
    """The payloads, which describe one worker as it was at its traffic's cut."""
    table = read(release / "stream.json")
    return SimpleNamespace(
        worker=table["worker"],
        topic=table["topic"].encode(),
        updates=[b64decode(payload) for payload in table.get("updates", ())],
        **{kind: b64decode(payload) for kind, payload in table["payloads"].items()},
    )


@pytest.fixture
def engine(captured):
    with stand_ins({captured.worker: all_traffic()[captured.worker]}) as [engine]:
        yield engine


def check_answers(index, engine, captured):
    [beat] = messages_in(captured.heartbeat)
    status = caught_up(index, engine.name, beat["counters"]["batches"])
    assert (status.accuracy, status.model) == ("exact", engine.model)
    probes = engine.probes_at_cut
    assert [engine.cached(index, probe) for probe in probes] == [probe["cached_tokens"] for probe in probes]


def missing(released, today):
    """The fields of a released message, at any depth, that today's lacks or gives as another type."""
    found = [
        key for key, value in released.items() if key not in today or type(today[key]) is not type(value)
    ]
    tables = [key for key, value in released.items() if isinstance(value, dict) and key not in found]
    return found + [f"{key}.{inner}" for key in tables for inner in missing(released[key], today[key])]


def entries(page):
    return {page["hashes"][8 * place : 8 * place + 8]: mark for place, mark in enumerate(page["marks"])}


@LATER
def test_a_consumer_follows_released_updates_a_heartbeat_and_a_goodbye(captured, engine):
    with BridgeEnd() as bridge, kvbus.connect(bridge.address, models=engine.model) as index:
        bridge.greet()
        # No fetch is answered, so the worker is live only if the updates add up to the heartbeat's digest.
        bridge.publish(captured.topic, *captured.updates, captured.heartbeat)
        check_answers(index, engine, captured)
        # The heartbeat's timeout is longer than this wait, so silence cannot pass for the goodbye.
        bridge.publish(captured.topic, captured.goodbye)
        until(lambda: not index.workers(), "the worker to go")


@LATER
def test_a_late_consumer_asks_as_the_release_did_and_loads_its_snapshot(captured, engine):
    with BridgeEnd() as bridge, kvbus.connect(bridge.address) as index:
        bridge.greet(captured.heartbeat)
        [fetch] = messages_in(bridge.answer(captured.snapshot))
        assert fetch.items() >= messages_in(captured.fetch)[0].items()
        check_answers(index, engine, captured)


@EVERY
def test_a_bridge_answers_a_released_fetch_and_obeys_released_resets(captured, engine, processes, bus, index):
    with ConsumerEnd(bus) as consumer:
        processes.bridge(bus, engine.table)
        engine.wait_for_bridge(index)
        engine.send(engine.before)
        check_answers(index, engine, captured)
        [beat] = messages_in(consumer.greeting())
        assert missing(messages_in(captured.heartbeat)[0], beat) == []

        def ask(payload):
            # A consumer copies these two from the heartbeat of the bridge that it asks.
            request = msgpack.decode(payload)
            request["messages"][0] |= {"epoch": beat["epoch"], "sequence": beat["sequence"]}
            [answer] = messages_in(consumer.ask(msgpack.encode(request)))
            if request["messages"][0].get("wants_outcome"):
                [outcome] = messages_in(consumer.next_answer())
                assert (outcome["type"], outcome.get("error")) == ("outcome", None)
            return answer

        page, [released] = ask(captured.fetch), messages_in(captured.snapshot)
        assert missing(released, page) == []
        assert (entries(page), page["digest"]) == (entries(released), released["digest"])

        def held():
            """The adapters that have a hit. None stands for the base model."""
            return {probe["adapter"] for probe in probes_in(engine.before) if engine.cached(index, probe)}

        before, adapter = held(), messages_in(captured.reset_adapter)[0]["adapter"]
        assert before > {adapter}
        assert ask(captured.reset_adapter)["counters"]["resets"] == 1
        until(lambda: held() == before - {adapter}, "one adapter's blocks to go")
        assert ask(captured.reset)["count"] == 0
        until(lambda: not held(), "all blocks to go")

        if hasattr(captured, "drain"):
            # The release warned that a restart would undo the drain, which it no longer does.
            assert missing(messages_in(captured.outcome)[0], ask(captured.drain)) == ["warning"]
            until(lambda: index.workers()[engine.name].drained, "the drain to be published")
