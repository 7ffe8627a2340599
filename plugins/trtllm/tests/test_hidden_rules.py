"""Layer groups and reuse rules that the events show only in part."""

import asyncio
import json
from itertools import count
from random import Random

import msgspec
import pytest

from kvbus import Media
from kvbus.base.terms import MAY_BE_HIGH
from kvbus_trtllm import Trtllm as Plugin
from kvbus_trtllm import v1_hash
from support.trtllm import PROMPT, V1, V2, Manager, Trtllm

LONGER = [*PROMPT, 0]


def checkpointed(worker):
    inner = worker.feed.workers[0]
    inner.restore(inner.ledger.save(), inner.translator.save(), same_options=False)
    worker.pipeline.publisher.changed(inner)
    worker.pipeline.settle()


@pytest.mark.parametrize("size", [2, 4, 32])
@pytest.mark.parametrize("announces", ["none", "whole", "short", "all"])
def test_a_hybrid_model_beside_a_naive_set_of_snapshots(size, announces):
    random, manager = Random(size), Manager(2, size=size)
    kind = {"layer_group_kind": "ssm"} if announces in ("whole", "all") else {}
    worker = Trtllm(
        manager.created(),
        manager.created(group=1) | kind,
        tokens_per_block=size,
        short_snapshots=announces != "whole",
    )
    prompts, snapshots = [[]], set()
    for step in range(40):
        base = random.choice(prompts)[: size * random.randrange(6)]
        prompt = base + random.choices(range(1000), k=size * random.randrange(1, 4))
        if announces == "short" or (announces != "whole" and step % 3):
            prompt = [*prompt[: len(prompt) // size * size], 7]
        elif len(prompt) % size:
            prompt = prompt[: len(prompt) // size * size]
        prompts.append(prompt)
        snapshots.add(tuple(prompt))
        worker.send(manager.stored(prompt))
        if announces != "none":
            worker.send(manager.stored(prompt, only=[(len(prompt) - 1) // size], group=1) | kind)
        if step == 20:
            checkpointed(worker)
        asked = [*random.choice(prompts)[: random.randrange(8 * size)], 1000]
        truth = max(end for end in range(len(asked)) if not end or tuple(asked[:end]) in snapshots)
        truth -= truth % size
        answer = worker.match(asked)
        assert answer == truth or (answer > truth and worker.status.accuracy in MAY_BE_HIGH)
    assert worker.status.accuracy == ("exact" if announces == "whole" else "at_most")


@pytest.mark.parametrize(("short_snapshots", "accuracy"), [(True, "at_least"), (False, "exact")])
def test_a_short_block_may_have_a_snapshot_that_was_not_announced(short_snapshots, accuracy):
    kind = {"layer_group_kind": "ssm"}
    worker = Trtllm(V2.created(), V2.created(group=1) | kind, short_snapshots=short_snapshots)
    worker.send(V2.stored(PROMPT[:16]), V2.stored(PROMPT, [3], group=1) | kind)
    assert (worker.match(LONGER), worker.status.accuracy) == (16, accuracy)
    worker.send(V2.stored(PROMPT[:30], range(4, 8)))
    checkpointed(worker)
    assert (worker.match(LONGER), worker.status.accuracy) == (16, accuracy)
    worker.send(V2.stored(PROMPT[:30], [7], group=1) | kind)
    assert (worker.match(LONGER), worker.status.accuracy) == (28, "at_most")


def test_a_short_block_leaves_a_model_with_no_state_space_group_exact():
    worker = Trtllm(V2.created(), V2.stored(PROMPT[:30]))
    assert (worker.match(LONGER), worker.status.accuracy) == (28, "exact")


def test_a_group_of_no_stated_kind_that_stores_only_snapshots_gives_no_zero():
    worker = Trtllm(V2.created(), V2.created(group=1), V2.stored(PROMPT), V2.stored(PROMPT, [3], group=1))
    assert (worker.match(LONGER), worker.status.accuracy) == (32, "at_most")


def test_a_group_limits_matches_once_it_has_stored():
    worker = Trtllm(V2.created(), V2.created(group=1), V2.stored(PROMPT))
    assert (worker.match(LONGER), worker.status.accuracy) == (32, "at_most")
    worker.send(V2.stored(PROMPT[:8], group=1))
    assert (worker.match(LONGER), worker.status.accuracy) == (8, "exact")


@pytest.mark.parametrize("stored", [0, 8])
def test_an_optional_group_never_limits_a_match(stored):
    worker = Trtllm(V2.created(), V2.created(group=1), V2.stored(PROMPT), optional_groups=(1,))
    worker.send(*([V2.stored(PROMPT[:stored], group=1)] if stored else []))
    assert (worker.match(LONGER), worker.status.accuracy) == (32, "exact")


@pytest.mark.parametrize(("may_be_hybrid", "accuracy"), [(True, "estimate"), (False, "at_least")])
def test_a_late_bridge_cannot_rule_out_a_silent_group(may_be_hybrid, accuracy):
    worker = Trtllm(state_space_layers=may_be_hybrid)
    worker.ids[None] = 50
    worker.send(V2.stored(PROMPT))
    assert (worker.match(LONGER), worker.status.accuracy) == (32, accuracy)


@pytest.mark.parametrize("window", [-1, -2147483647])
def test_v1s_recurrent_window_costs_no_block(window):
    worker = Trtllm(V1.created(window=window), V1.stored(PROMPT), V1.stored(PROMPT[8:], window=window))
    worker.send(V1.removed(*V1.hashes(PROMPT)[:2], window=window))
    assert (worker.match(LONGER), worker.status.accuracy, worker.status.counters["losses"]) == (
        32,
        "at_most",
        0,
    )


@pytest.mark.parametrize("windows", [True, False])
@pytest.mark.parametrize("state", [True, False])
def test_the_zmq_stream_is_exact_only_with_both_kinds_of_layer_ruled_out(windows, state):
    worker = Trtllm(sliding_windows=windows, state_space_layers=state)
    hashes = Manager(2, "v2_sha256_64").hashes(PROMPT)
    event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": None, "block_size": 4}
    worker.publish(msgspec.msgpack.encode([0.0, [event | {"token_ids": PROMPT}], 0]))
    checkpointed(worker)
    assert (worker.match(LONGER), worker.status.accuracy) == (32, "at_most" if windows or state else "exact")


def test_a_null_beside_a_malformed_event_spoils_no_other():
    worker = Trtllm()
    first, bad, last = worker.ids.number(
        [V2.stored(PROMPT[:8]), V2.event({"type": "new"}), V2.stored(PROMPT)]
    )
    worker.feed.on_message(None, json.dumps([None, first, None, bad, last]).encode(), 0.0)
    assert (worker.status.accuracy, worker.match(LONGER)) == ("estimate", 32)


@pytest.mark.parametrize(("block", "accuracy"), [([1, 2, 9, 9], "at_most"), ([9, 9, 1, 2], "estimate")])
def test_text_between_an_items_runs_makes_its_position_unsure(block, accuracy):
    """The keys of both prompts are the same, though the item's placeholder tokens, 9, start elsewhere."""
    tokens, digest, hashes = [*block, 9, 9, 3, 4], "ab" * 32, [0]
    for start, offset in ((0, 0), (4, 2)):
        keys = [(bytes.fromhex(digest), offset)]
        hashes.append(v1_hash.block_hash(hashes[-1], tokens[start : start + 4], media=keys))
    event = V1.stored(tokens, hashes=hashes[1:])
    for stored, offset in zip(event["data"]["blocks"], (0, 2), strict=True):
        stored["mm_keys"] = [{"hash": digest, "start_offset": offset}]
    worker = Trtllm(event)
    assert worker.status.accuracy == accuracy
    assert accuracy == "estimate" or worker.match([*tokens, 0], media=[Media(digest, block.index(9))]) == 8


class Speculating:
    """A `LiveWorker` whose engine turns the tokens that match into those that it reuses with `reuse`."""

    block_size = 4

    def __init__(self, reuse, **options):
        self._reuse, self._tokens, self._served = reuse, count(1), [[]]
        self.worker = Trtllm(V2.created(), **options)
        self.reasons = self.worker.status.reasons

    def new_tokens(self, number):
        return [next(self._tokens) for _ in range(number)]

    async def serve(self, tokens):
        matched = max(len(earlier) for earlier in self._served if tokens[: len(earlier)] == earlier)
        predicted = self.worker.match(tokens)
        self._served.append(tokens)
        self.worker.send(V2.stored(tokens))
        return predicted, max(self._reuse(matched), 0)


@pytest.mark.parametrize(
    ("reuse", "found"),
    [
        (lambda matched: matched, []),
        (lambda matched: matched - 1, [1]),
        (lambda matched: matched - 6, [6]),
        (lambda matched: (matched - 1) // 4 * 4, [4]),  # with partial reuse off
        (lambda matched: matched // 12 * 12, []),  # snapshots at intervals
        (lambda matched: 0, []),
    ],
)
def test_the_probe_measures_a_back_off(reuse, found):
    measured = asyncio.run(Plugin().measure(Speculating(reuse)))
    assert [each.options["reuse_match_backoff"] for each in measured] == found


@pytest.mark.parametrize("tokens", [1, 3, 4, 6])
def test_a_back_off_gives_an_upper_bound_and_is_not_measured_again(tokens):
    engine = Speculating(lambda matched: matched - tokens, reuse_match_backoff=tokens)
    assert not asyncio.run(Plugin().measure(engine))
    engine.worker.send(V2.stored(PROMPT))
    checkpointed(engine.worker)
    for length in range(1, 45):
        truth = max(min(length - 1, 32) - tokens, 0) // 4 * 4
        answer = engine.worker.match([*PROMPT, *[0] * 12][:length])
        assert answer == truth if length <= 33 else truth <= answer < truth + tokens + 4
    assert engine.worker.status.accuracy == "at_most"


def test_a_store_that_the_ledger_refuses_is_skipped_with_the_ledgers_reason():
    event = V2.stored(PROMPT)
    blocks = event["data"]["blocks"]
    blocks[2]["block_hash"] = blocks[1]["block_hash"]
    assert "a malformed store was skipped: a store repeats a hash" in Trtllm(event).status.reasons


@pytest.mark.parametrize(
    ("options", "accuracy"),
    [
        ({}, "exact"),
        ({"reuse_match_backoff": None}, "at_most"),
        ({"optional_groups": None}, "at_least"),
        ({"version": "1.3.0rc9"}, "exact"),
        ({"version": "1.2.1"}, "estimate"),
        ({"version": "1.4.0"}, "estimate"),
    ],
)
def test_a_rule_that_nothing_has_ruled_out_costs_the_label(options, accuracy):
    worker = Trtllm(V2.stored(PROMPT), V2.stored(PROMPT, group=1, window=8), **options)
    checkpointed(worker)
    assert (worker.match(LONGER), worker.status.accuracy) == (32, accuracy)
