"""The explainer's rules, one at a time. It is given the stream's messages directly."""

import struct
from collections import OrderedDict
from random import Random

import pytest
from msgspec.structs import replace

from kvbus.analytics.causes.explainer import Explainer, RoutedPrompt
from kvbus.analytics.causes.history import BlockHistory
from kvbus.analytics.merging import merge
from kvbus.analytics.report import SCALES
from kvbus.analytics.tally import Tally
from kvbus.base.hashing import block_hashes
from kvbus.base.terms import EngineLoad
from kvbus.consumer.prompts import TokenPrompt
from kvbus.native import _native
from kvbus.sim.tokenizer import ByteTokenizer, prompt_tokens
from kvbus.stream.messages import Heartbeat, Update
from kvbus.upstream.turns import read_turns
from support.known_fleet import BLOCK, CANONICAL, EXACT

REMOVED, GPU = 0, 1
TOKENS = list(range(10 * BLOCK + 1))
RULES = "Be kind. " * 20


class OneWorker:
    def __init__(self, capacity=None, **described):
        self.history = BlockHistory()
        self.explainer = Explainer(CANONICAL, _native.Index(CANONICAL.native), self.history)
        self.description = replace(EXACT, **described)
        self.publisher = "w"  # requests always go to "w"
        self.epoch = 1
        self.load = EngineLoad(capacity_tokens=capacity)
        self.beat()

    def beat(self, count=0, **counters):
        self.history.take(
            Heartbeat(
                self.publisher, self.epoch, 0, count, b"", self.description, 3, counters, load=self.load
            )
        )

    def publish(self, tokens, mark):
        hashes = block_hashes(tokens, self.description.block_size, "m")
        packed = struct.pack(f"<{len(hashes)}Q", *hashes)
        self.history.take(Update(self.publisher, self.epoch, 0, packed, bytes([mark]) * len(hashes)))

    def serve(self, tokens, *, hit=0, predicted=0, salt=None, tenant_salt=None, **more):
        routed = RoutedPrompt(
            prompt=TokenPrompt(tokens, "m", salt=salt or tenant_salt),
            length=len(tokens),
            worker="w",
            description=self.description,
            predicted=predicted,
            matches={},
            tenant_salt=tenant_salt,
            **more,
        )
        account = self.explainer.look_up(routed).account(hit)
        assert sum(account.misses.values()) == account.prompt_tokens - account.cached_tokens
        return account

    def chat(self, *contents, system=RULES, tenant_salt=None, **fields):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)
        ]
        body = {"messages": [{"role": "system", "content": system}, *messages], **fields}
        tokens = prompt_tokens(ByteTokenizer(), "chat", body)
        return self.serve(tokens, turns=read_turns(body), tenant_salt=tenant_salt)


def text(seed, words=20):
    return " ".join(str(Random(f"{seed} {n}").randrange(10**6)) for n in range(words))


@pytest.mark.parametrize(
    ("counters", "cause"),
    [({}, "evicted"), ({"clears": 1}, "lost"), ({"resets": 1}, "lost"), ({"losses": 1}, "unknown")],
)
@pytest.mark.parametrize("block_size", [1, BLOCK])
def test_the_next_heartbeat_tells_why_blocks_were_removed(counters, cause, block_size):
    worker, other_tokens = OneWorker(block_size=block_size), [7] * 2001
    for tokens, risen in ((other_tokens, {}), (list(range(2001)), counters)):
        worker.publish(tokens, GPU)
        worker.publish(tokens, REMOVED)
        worker.beat(**risen)
    assert worker.serve(list(range(2001))).misses[cause] > 1900
    assert worker.serve(other_tokens).misses["evicted"] > 1900


@pytest.mark.parametrize("clears_at_first", [0, 1])
def test_an_engine_that_dies_has_lost_its_blocks_while_it_is_down_and_after_its_restart(clears_at_first):
    worker, other_tokens = OneWorker(), [7] * len(TOKENS)
    worker.publisher = "dying"
    worker.beat()
    for tokens in (TOKENS, other_tokens):
        worker.publish(tokens, GPU)
    worker.description = replace(EXACT, state="down")
    worker.beat()
    worker.description = EXACT
    assert worker.serve(other_tokens).misses["lost"] == 160
    worker.publish(TOKENS, REMOVED)
    worker.beat(losses=1, clears=clears_at_first)
    worker.beat(losses=1, clears=1)
    assert worker.serve(TOKENS).misses["lost"] == 160


@pytest.mark.parametrize(
    ("epoch", "accuracy", "cause"),
    [(2, "exact", "lost"), (2, "at_least", "unknown"), (1, "exact", "unknown")],
    ids=["the engine restarted", "only the bridge may have", "this consumer fell behind"],
)
def test_blocks_that_vanish_are_lost_only_if_the_engine_restarted(epoch, accuracy, cause):
    worker = OneWorker()
    worker.publish(TOKENS, GPU)
    worker.history.forget("w")
    worker.epoch, worker.description = epoch, replace(EXACT, accuracy=accuracy)
    worker.beat()
    assert worker.serve(TOKENS).misses == {cause: 160, "partial_block": 1}


@pytest.mark.parametrize(("accuracy", "cause"), [("exact", "evicted_waiting"), ("at_most", "unknown")])
def test_a_hit_below_the_prediction(accuracy, cause):
    account = OneWorker(accuracy=accuracy).serve(TOKENS, predicted=64, hit=16)
    assert account.misses == {cause: 48, "new_text": 97}


def test_text_that_the_stream_never_showed_is_not_new_twice():
    worker = OneWorker(accuracy="at_least")
    assert worker.serve(TOKENS).misses == {"new_text": 161}
    again = worker.serve(TOKENS)
    assert (again.misses, again.best_cached_tokens) == ({"unknown": 160, "partial_block": 1}, 160)


@pytest.mark.parametrize("salts", [(None, "a"), ("a", None), ("a", "b")])
def test_another_salt_is_seen_only_within_a_tenant(salts):
    worker = OneWorker()
    worker.serve(TOKENS, salt=salts[0], tenant_salt="red")
    assert worker.serve(TOKENS, salt=salts[1], tenant_salt="red").misses["other_scope"] == 160
    assert worker.serve(TOKENS, salt="c", tenant_salt="blue").misses == {"new_text": 161}


def test_a_change_is_named_by_its_part_and_offset():
    worker, turns = OneWorker(), [text(n) for n in range(9)]
    assert not worker.chat(turns[0]).change
    assert worker.chat(*turns[:3], system=f"Now. {RULES}").change.part == "system"
    assert worker.chat(*turns[:5], system=f"Now. {RULES}", tools=[{"name": "a"}]).change.part == "tools"
    turns[2] = "(cleared)"
    change = worker.chat(*turns[:7], system=f"Now. {RULES}", tools=[{"name": "a"}]).change
    before = f'[{{"name": "a"}}]<system>Now. {RULES}<user>{turns[0]}<assistant>{turns[1]}<user>'
    assert (change.part, change.message, change.offset) == ("message", 3, len(before) // BLOCK * BLOCK)
    cut = worker.chat(*turns[2:], system=f"Now. {RULES}", tools=[{"name": "a"}]).change
    assert (cut.part, cut.message) == ("message", 1)


def test_a_date_that_many_conversations_share_is_reported_where_it_stands():
    worker, tallies = OneWorker(), [Tally(start=0) for _ in range(2)]
    chats = [[text(f"{chat} {n}") for n in range(3)] for chat in range(3)]
    for turns in chats:
        worker.chat(turns[0], system=f"Monday. {RULES}")
    for turns, tally in zip(chats, (tallies[0], *tallies), strict=True):
        tally.add(worker.chat(*turns, system=f"Friday. {RULES}"), at=0, model="m", worker="w", tenant=None)
    [change] = merge([tally.report(end=0, capacities={}) for tally in tallies]).changes
    assert (change.part, change.offset, change.requests) == ("system", 0, 3)


def test_another_conversation_is_no_change():
    worker, examples = OneWorker(), [text(n) for n in range(4)]
    worker.chat(*examples, text("first"))
    assert not worker.chat(*examples, text("second")).change
    assert not worker.chat(*examples, text("first"), system="Other rules.", tenant_salt="blue").change
    worker.chat(text("document", 200), "Read.", "Sum it up.")
    assert not worker.chat(text("another", 200), "Read.", "Sum it up.").change


def test_an_engine_that_reports_no_size_is_measured_once_it_has_evicted():
    worker = OneWorker()
    worker.publish(TOKENS, GPU)
    worker.beat(count=10)
    assert not worker.history.capacities
    worker.publish(TOKENS[:BLOCK], REMOVED)
    worker.beat(count=9)
    assert worker.history.capacities == {"m": 160}


def test_the_curve_is_that_of_a_plain_lru_cache_at_each_size():
    worker, random = OneWorker(capacity=400 * BLOCK), Random(1)
    caches = [OrderedDict() for _ in SCALES]
    expected, curve, total = [0] * len(SCALES), [0] * len(SCALES), 0
    for _ in range(600):
        document = int(random.expovariate(1 / 30))
        tokens = [document % 3] * 4 * BLOCK + [document] * (random.randint(5, 25) * BLOCK + 1)
        curve = [a + b for a, b in zip(curve, worker.serve(tokens).curve, strict=True)]
        total += len(tokens)
        hashes = block_hashes(tokens, BLOCK, "m")
        for at, (scale, cache) in enumerate(zip(SCALES, caches, strict=True)):
            expected[at] += BLOCK * sum(each in cache for each in hashes)
            for each in reversed(hashes):
                cache[each] = cache.pop(each, None)
            while len(cache) > 400 * scale:
                cache.popitem(last=False)
    assert expected[0] + total / 10 < expected[4] < expected[-1] - total / 10
    assert curve == pytest.approx(expected, abs=total / 100)


@pytest.mark.parametrize("is_from_this_router", [True, False])
def test_the_curve_remembers_what_was_cached_before_the_capacity_was_known(is_from_this_router):
    worker = OneWorker()
    if is_from_this_router:
        assert not worker.serve(TOKENS).curve
    else:
        worker.publish(TOKENS, GPU)
    worker.load = EngineLoad(capacity_tokens=400 * BLOCK)
    worker.beat()
    assert worker.serve(TOKENS).curve == [10 * BLOCK] * len(SCALES)


def test_a_turn_from_before_the_block_size_was_known_is_no_change():
    worker, turns = OneWorker(block_size=0), [text(n) for n in range(3)]
    first = worker.chat(turns[0])
    worker.description = replace(EXACT, block_size=first.prompt_tokens // BLOCK * BLOCK - BLOCK)
    assert not worker.chat(*turns).change
