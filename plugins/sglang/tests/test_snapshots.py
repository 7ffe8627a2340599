"""The tap's socket, on a stand-in whose own lookup is the truth. test_recordings.py has the real cache's answers."""

import random
import struct
import threading
from collections import Counter

import msgspec
import pytest

from harness.tap import DroppedError, TapClient
from harness.waiting import until
from kvbus_sglang import tap_translator
from kvbus_sglang.tap.serving import journal
from kvbus_sglang.tap.serving.compaction import compact
from kvbus_sglang.tap.serving.messages import Evicted, Held, Named, Rules, TapBatch
from support.discovery import discover_from
from support.recordings import score_of
from support.rig import Rig
from support.sglang import RECORDINGS, server_info
from support.sglang_scheduler import Engine

PROMPT = list(range(100, 113))


@pytest.fixture
def start(monkeypatch):
    engines = []

    def start_engine(**settings):
        engines.append(Engine(monkeypatch, **settings))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


class Bridge(Rig):
    """The bridge's logic, on what a tap sends."""

    engine = "sglang"

    def __init__(self, *batches):
        super().__init__(tap=True)
        for batch in batches:
            self.publish(msgspec.msgpack.encode(batch))

    def connect(self, engine):
        self._client = TapClient(engine.listed())
        self.snapshot = [frames[2] for frames in self._client.snapshot()]
        for payload in self.snapshot:
            self.publish(payload)
        return self

    def catch_up(self):
        for frames in self._client.new_messages():
            self.publish(frames[2])
        return self


def take_random_step(engine, rng, sent):
    before, key, salt = rng.choice(sent[-20:])
    if rng.random() < 0.2:
        key, salt = rng.choice((None, "id-1", "own key")), rng.choice((None, "ü"))
    sent.append((before[: rng.randrange(60)] + rng.choices(range(3), k=rng.randrange(1, 30)), key, salt))
    engine.cache.insert(*sent[-1])
    while len(engine.cache.pages) > 200:
        engine.cache.evict(rng.choice(list(engine.cache.pages)))
    engine.step()


@pytest.mark.parametrize("page", [1, 4])
def test_snapshots_that_are_taken_while_the_engine_works_join_its_events_exactly(start, monkeypatch, page):
    monkeypatch.setattr(journal, "LEAST_TO_COMPACT", 4096)
    engine = start(page=page)
    engine.load_adapter("sql", "id-1")
    rng = random.Random(page)
    sent = [(PROMPT, None, None)]
    stop = threading.Event()

    def work():
        while not stop.wait(0.001) and len(sent) < 600:
            take_random_step(engine, rng, sent)

    for _ in range(200):
        take_random_step(engine, rng, sent)
    working = threading.Thread(target=work)
    working.start()
    try:
        bridges = [Bridge().connect(engine) for _ in range(3)]
    finally:
        stop.set()
        working.join()
    for bridge in bridges:
        assert bridge.catch_up().status.accuracy == "exact"
        hits = 0
        for tokens, _, salt in sent[-60:]:
            for adapter, key in {None: None, "sql": "id-1"}.items():
                hits += (hit := engine.cache.match(tokens, key, salt))
                assert bridge.match(tokens, adapter=adapter, salt=salt) == hit
        assert hits


def test_the_journal_does_not_keep_what_was_evicted(start):
    engine = start(page=16)
    for first in range(300):
        engine.cache.insert([first] * 160)
        engine.cache.evict((None, None, *[first] * 16))
        engine.step()

    def has_shrunk():
        engine.cache.insert(PROMPT * 20)
        engine.cache.evict((None, None, *(PROMPT * 2)[:16]))
        engine.step()
        client = TapClient(engine.listed())
        size = sum(len(frames[2]) for frames in client.snapshot())
        client._socket.send(b"goodbye")  # any bad request frees the reader's place
        return size < journal.LEAST_TO_COMPACT

    until(has_shrunk)


def test_compaction_keeps_counts_tiers_lookahead_and_the_ancestors_of_what_is_held():
    def pages(*hashes):
        return struct.pack(f"<{len(hashes)}Q", *hashes)

    def tokens(*values):
        return struct.pack(f"<{len(values)}I", *values)

    history = [
        Named(pages(1, 2, 3), tokens(10, 20, 30, 40), None, salt="s"),
        Held(pages(1, 2, 3), "full", "gpu"),
        Held(pages(2, 2, 3), "state", "gpu"),
        Evicted(pages(3), "state", "gpu"),
        Evicted(pages(3, 2, 1), "full", "gpu"),
        Named(pages(2, 4), tokens(20, 30, 50), 1),
        Held(pages(4, 4, 9), "full", "cpu"),
    ]
    changes = [change for batch in compact([history], Rules(page=1, lookahead=1)) for change in batch]
    assert changes == [
        Held(pages(9), "full", "cpu"),
        Named(pages(1, 2), tokens(10, 20, 30), None, salt="s"),
        Named(pages(4), tokens(30, 50), 2),
        Held(pages(2, 2), "state", "gpu"),
        Held(pages(4), "full", "cpu"),
    ]


@pytest.mark.parametrize("name", [name for name in RECORDINGS if "snapshot" in name])
def test_the_real_caches_history_gives_the_same_answers_when_it_is_compacted(name, monkeypatch):
    apply = tap_translator.TapTranslator.apply
    history = []
    seen = Counter()

    def apply_compacted(translator, batch):
        history.append(batch.changes)
        seen.update(type(change).__name__ for change in batch.changes)
        apply(translator, batch)
        if len(history) % 40 == 0 and not seen["Cleared"]:
            translator.ledger.clear()
            history[:] = compact(history, translator._rules)
            for changes in history:
                apply(translator, TapBatch(changes))
            seen["compactions"] += 1

    monkeypatch.setattr(tap_translator.TapTranslator, "apply", apply_compacted)
    score = score_of(RECORDINGS[name])
    assert score.answers == [probe.cached_tokens for probe in score.probes]
    assert seen["compactions"] and seen["Evicted"]


def test_a_requests_own_key_neither_matches_nor_takes_equal_pages_with_it(start):
    engine = start(own_events=True)
    bridge = Bridge().connect(engine)
    engine.cache.insert(PROMPT, "own key")
    engine.idle()
    assert (bridge.catch_up().match(PROMPT), bridge.status.accuracy) == (0, "exact")
    engine.cache.insert(PROMPT)
    engine.cache.evict(("own key", None, *PROMPT[:4]))
    engine.idle()
    assert bridge.catch_up().match(PROMPT) == 12


def test_an_idle_flush_shows_at_once(start):
    engine = start()
    engine.cache.insert(PROMPT)
    engine.step()
    bridge = Bridge().connect(engine)
    assert bridge.match(PROMPT) == 12
    engine.cache.reset()
    engine.idle()
    assert (bridge.catch_up().match(PROMPT), Bridge().connect(engine).match(PROMPT)) == (0, 0)


def test_only_the_pages_of_an_adapters_current_load_match(start):
    engine = start()
    bridge = Bridge().connect(engine)
    engine.load_adapter("sql", "id-1")
    engine.cache.insert(PROMPT, "id-1")
    engine.step()
    assert (bridge.catch_up().match(PROMPT, adapter="sql"), bridge.match(PROMPT)) == (12, 0)
    for former, number, hit in ("id-1", "id-2", 0), ("id-2", "id-1", 12):
        engine.unload_adapter(former)
        engine.load_adapter("sql", number)
        with pytest.raises(DroppedError):
            until(lambda bridge=bridge: not bridge.catch_up())
        bridge = Bridge().connect(engine)
        assert (bridge.match(PROMPT, adapter="sql"), bridge.status.accuracy) == (hit, "exact")


def test_storage_media_and_a_pool_that_cannot_be_followed_cost_the_label(start):
    engine = start()
    bridge = Bridge().connect(engine)
    engine.cache.linker = object()
    engine.step()
    assert bridge.catch_up().status.accuracy == "at_least"

    engine = start()
    engine.cache.insert(PROMPT, salt="sglang-mm-v1:0")
    engine.step()
    bridge = Bridge().connect(engine)
    assert (bridge.match(PROMPT), bridge.status.accuracy) == (0, "at_least")

    page = Named(bytes(8), bytes(4), None)
    changes = [page, Held(page.hashes, "full", "gpu"), Held(page.hashes, "state", "gpu")]
    bridge = Bridge(TapBatch(changes, Rules(page=1, pools_off="why")))
    assert (bridge.match([0, 0]), bridge.status.accuracy) == (1, "at_most")


@pytest.mark.parametrize("own_events", [False, True])
@pytest.mark.parametrize(
    "event",
    [
        ("block_moved", "a secret"),
        ("block_removed", [1], "TAPE", None),
        ("block_removed", "a secret", "GPU", None),
    ],
)
def test_what_the_tap_cannot_read_switches_it_off_and_the_engine_goes_on(start, caplog, own_events, event):
    engine = start(own_events=own_events)
    engine.cache.queue.events.append(event)
    engine.cache.insert(PROMPT)
    made = list(engine.cache.queue.events)
    engine.step()
    engine.idle()
    engine.cache.insert([7] * 5)
    made += engine.cache.queue.events
    engine.idle()
    assert engine.listed()["off"] in caplog.text
    assert "a secret" not in caplog.text
    assert (engine.own_events, engine.cache.queue.events) == (made if own_events else [], [])


def discover(*engines):
    states = [engine.internal_state() for engine in engines]
    return discover_from("sglang", {"/server_info": server_info(dp_size=len(states), internal_states=states)})


def test_each_ranks_tap_is_found_from_the_url(start, monkeypatch):
    monkeypatch.setenv("KVBUS_SECRET", "")
    first, second = start(), start(rank=1, node_rank=1)
    found = discover(second, first)
    assert [(tap.rank, tap.events, tap.headers) for tap in found.taps] == [
        (rank, f"tcp://127.0.0.1:{engine.listed()['port']}", {"X-data-parallel-rank": str(rank)})
        for rank, engine in enumerate((first, second))
    ]
    assert (found.tap_options.tap, found.options.tap, second.listed()["host"]) == (True, None, "node-2")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"is_known": False}, "does not know SGLang 7.0.0"),
        ({"dllm_algorithm": "x"}, "not cover --dllm-algorithm"),
    ],
)
def test_a_tap_that_cannot_start_says_why_and_leaves_the_events_off(start, settings, reason):
    engine = start(**settings)
    engine.cache.insert(PROMPT)
    found = discover(engine)
    assert reason in found.tap_problem
    assert not found.taps and not engine.cache.queue.events
