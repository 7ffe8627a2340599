"""The tap on a stand-in scheduler, whose own lookup is the truth. test_tap_recordings.py has the real one's."""

import random
import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from harness.tap import DroppedError, TapClient
from harness.waiting import until
from kvbus.plugin import Media
from kvbus.tap.server import listing
from kvbus_vllm_tap.listing import describe_rank
from support.discovery import discover_from
from support.rig import Rig
from support.vllm_scheduler import BLOCK, Scheduler, adapter, pretend_vllm_is_installed, request

PROMPT = list(range(100, 113))


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    pretend_vllm_is_installed(monkeypatch)


@pytest.fixture
def engine():
    with Scheduler() as scheduler:
        yield scheduler


class Reader(Rig):
    """The bridge's logic, fed from a real connection to the tap."""

    engine = "vllm"

    def __init__(self, scheduler):
        super().__init__(tap=True)
        self.client = TapClient(scheduler.tap.describe())
        self._deliver(self.client.snapshot())

    def catch_up(self):
        self._deliver(self.client.new_messages())
        return self

    def predict(self, asked):
        media = [Media(item.identifier, item.mm_position.offset) for item in asked.mm_features]
        name = asked.lora_request and asked.lora_request.lora_name
        return self.match(asked.all_token_ids, adapter=name, salt=asked.cache_salt, media=media)

    def _deliver(self, messages):
        for frames in messages:
            self.publish(frames[2])


def random_request(rng, earlier):
    """Most go on from an earlier one, with its adapter and salt."""
    before = rng.choice(earlier) if earlier and rng.random() < 0.8 else None
    start = before.all_token_ids[: rng.randrange(600)] if before else []
    tokens = start + rng.choices(range(3), k=rng.randrange(1, 120 if before else 400))
    media = [(rng.choice(("cat",) * 9 + ("dog",)), at) for at in (5, 258) if at < len(tokens)]
    if before:
        return request(tokens, before.lora_request, before.cache_salt, media)
    return request(tokens, rng.choice((None, adapter("sql", "a"))), rng.choice((None, "ü")), media)


def take_random_step(engine, rng, sent):
    sent.append(random_request(rng, sent[-20:]))
    held = list(engine.pool.copies)
    engine.schedule(sent[-1], evict=rng.sample(held, min(max(len(held) - 800, 0), 60)))


def test_snapshots_that_are_taken_while_the_engine_works_join_its_events_exactly(engine):
    rng = random.Random(1)
    sent = []
    stop = threading.Event()

    def work():
        while not stop.wait(0.001) and len(sent) < 600:
            take_random_step(engine, rng, sent)

    for _ in range(60):
        take_random_step(engine, rng, sent)
    working = threading.Thread(target=work)
    working.start()
    try:
        readers = [Reader(engine) for _ in range(3)]
    finally:
        stop.set()
        working.join()
    for _ in range(20):
        take_random_step(engine, rng, sent)
    sent.append(request([1] * 300, media=[("cat", 258)]))  # the tap keeps tokens in segments of 256
    engine.schedule(sent[-1])

    truth = list(map(engine.hit, sent))
    assert max(truth) > 256 and min(truth) == 0
    for reader in readers:
        assert list(map(reader.catch_up().predict, sent)) == truth
        assert reader.status.accuracy == "exact"
        assert reader.status.counters["held"] == len(engine.pool.copies)


def test_a_block_stays_until_its_last_copy_goes(engine):
    reader = Reader(engine)
    whole_blocks = request(PROMPT[: 3 * BLOCK])  # its last block is computed again, and stored twice
    engine.schedule(whole_blocks, whole_blocks)
    last = list(engine.pool.copies)[-1]
    for hit in (3 * BLOCK, 2 * BLOCK):
        engine.schedule(evict=[last])
        assert reader.catch_up().match(PROMPT) == engine.hit(request(PROMPT)) == hit


def test_an_idle_engines_reset_is_announced_at_once(engine):
    engine.schedule(request(PROMPT))
    reader = Reader(engine)
    engine.reset_prefix_cache()
    assert (reader.match(PROMPT), reader.catch_up().match(PROMPT)) == (12, 0)
    assert reader.status.accuracy == "exact"


def test_only_the_blocks_of_an_adapters_present_path_match(engine):
    first = adapter("sql", "first")
    engine.tap.adapter_loaded(first)
    engine.schedule(request(PROMPT, first))
    reader = Reader(engine)
    engine.tap.adapter_loaded(first)
    assert reader.catch_up().match(PROMPT, adapter="sql") == 12

    engine.tap.adapter_loaded(adapter("sql", "second"))
    with pytest.raises(DroppedError):
        reader.catch_up()
    reader = Reader(engine)
    engine.schedule(request(PROMPT * 2, first))  # a request that was already running
    assert (reader.catch_up().match(PROMPT * 2, adapter="sql"), reader.status.accuracy) == (0, "exact")

    engine.tap.adapter_loaded(first)
    assert Reader(engine).match(PROMPT * 2, adapter="sql") == 24


@pytest.mark.parametrize("unmatchable", [{"embeddings": "some"}, {"salt": "\ud800"}, {"tokens": [-1] * 13}])
def test_a_prompt_that_no_query_can_give_matches_nothing_and_does_no_harm(engine, unmatchable):
    engine.schedule(request(**{"tokens": PROMPT} | unmatchable))
    reader = Reader(engine)
    assert reader.match(PROMPT) == reader.match(PROMPT, salt="\ufffd" * 3) == 0
    assert reader.status.accuracy == "exact"


def test_the_tokens_of_evicted_blocks_are_freed(engine):
    def serve(first, count):
        for number in range(first, first + count):
            engine.schedule(request(PROMPT + [number] * 64), evict=list(engine.pool.copies)[3:])

    serve(0, 20)
    tracemalloc.start()
    try:
        serve(20, 300)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < 300 * 64 * 4 / 3


@pytest.mark.parametrize(
    ("settings", "variables", "words"),
    [
        ({"version": "0.37.0"}, {}, "this is 0.37.0"),
        ({"version": "0.29.1"}, {}, "this is 0.29.1"),
        ({"manager": "NewManager"}, {}, "the cache manager NewManager"),
        ({}, {"KVBUS_SECRET_FILE": "/no/such/file"}, "cannot read the file"),
        ({}, {"KVBUS_TAP_PORT": "http"}, "not a port number"),
    ],
)
def test_on_what_it_does_not_understand_it_is_off_and_says_why(
    monkeypatch, caplog, settings, variables, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Scheduler(**settings) as engine:
        engine.schedule(request(PROMPT))
        assert engine.hit(request(PROMPT)) == 12
        assert words in engine.tap.describe()["off"]
        assert words in caplog.text


def test_a_change_that_it_did_not_see_switches_it_off(engine):
    engine.schedule(request(PROMPT))
    engine.pool.copies.popitem()
    engine.schedule()
    assert "cannot follow" in engine.tap.describe()["off"]
    until(lambda: not engine.tap._server._thread.is_alive())


def test_its_own_error_reaches_neither_the_engine_nor_the_log(engine, caplog):
    engine.schedule(request(["private"] * 13))
    engine.schedule(request(PROMPT), evict=list(engine.pool.copies))
    assert engine.hit(request(PROMPT)) == 12
    assert "met an error" in engine.tap.describe()["off"]
    assert "private" not in caplog.text


def listing_of(**settings):
    """What discovery makes of an engine core with a tap, whose config has these settings."""
    with Scheduler() as scheduler:
        scheduler.kvbus_tap = scheduler.tap
        config = {"kv_events_config": None, "kv_transfer_config": None, "parallel_config": None} | settings
        entry = describe_rank(SimpleNamespace(scheduler=scheduler, vllm_config=SimpleNamespace(**config)))
    routes = {"/v1/models": {"data": [{"id": "m"}]}, "/metrics": "", "/kvbus/tap": listing([entry])}
    return entry, discover_from("vllm", routes)


def transfer(connector, role, **extra):
    return SimpleNamespace(kv_connector=connector, kv_role=role, kv_connector_extra_config=extra)


def test_the_listing_gives_the_role_and_lease_but_no_other_setting_of_a_connector():
    nixl = {
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"kv_lease_duration": 45, "key": "hidden"},
    }
    entry, found = listing_of(kv_transfer_config=transfer("MultiConnector", "kv_producer", connectors=[nixl]))
    assert (found.role, found.tap_options.kv_lease_duration) == ("prefill", 45)
    assert (len(found.taps), found.sources) == (1, [])
    assert "hidden" not in repr(entry)


def test_vllms_own_events_are_read_if_they_announce_a_tier_that_the_tap_does_not_follow():
    tiering = transfer(
        "OffloadingConnector", "kv_both", secondary_tiers=[{"type": "fs", "enable_kv_events": True}]
    )
    _, found = listing_of(
        kv_transfer_config=tiering, kv_events_config=SimpleNamespace(enable_kv_cache_events=True)
    )
    assert (len(found.taps), len(found.sources)) == (0, 1)
