"""Cache behaviour that no recording covers, with events written from the engine's source."""

import copy
from itertools import product

import pytest

from kvbus import Media
from kvbus_trtllm import v1_hash
from support.trtllm import PROMPT, V1, V2, VECTORS, Manager, Trtllm

BOTH = pytest.mark.parametrize("manager", [V1, V2], ids=repr)
LONGER = [*PROMPT, 0]


def vector(name):
    return next(vector for vector in VECTORS["v1"] + VECTORS["v2"] if vector["name"] == name)


@BOTH
@pytest.mark.parametrize(("window", "sinks"), [(8, 0), (9, 0), (10, 0), (9, 4)])
def test_a_sliding_group_needs_the_blocks_in_its_window(manager, window, sinks):
    sliding, hashes = {"window": window, "group": 1}, manager.hashes(PROMPT[:24])
    for held in product([True, False], repeat=6):
        worker = Trtllm(manager.created(**sliding), manager.created(), sink_tokens=sinks)
        worker.send(manager.stored(PROMPT[:24]), manager.stored(PROMPT[:24], **sliding))
        worker.send(
            manager.removed(*(h for h, kept in zip(hashes, held, strict=True) if not kept), **sliding)
        )
        reusable = [
            n
            for n in range(4, 25, 4)
            if all(held[max(0, (n + (manager is V2) - window) // 4) : n // 4]) and all(held[: sinks // 4])
        ]
        assert worker.match(PROMPT) == max(reusable, default=0), held


@BOTH
def test_the_largest_window_may_slide_too(manager):
    worker = Trtllm(manager.stored(PROMPT, window=8), manager.removed(*manager.hashes(PROMPT)[:5], window=8))
    assert (worker.match(PROMPT), worker.match(PROMPT[:28])) == (28, 0)


def test_a_state_space_group_needs_a_snapshot_at_the_very_end():
    snapshot = V2.stored(PROMPT, only=[4], group=1) | {"layer_group_kind": "ssm"}
    worker = Trtllm(V2.stored(PROMPT), snapshot, short_snapshots=False)
    assert (worker.match(PROMPT), worker.match(PROMPT[:20]), worker.status.accuracy) == (20, 0, "exact")


@BOTH
def test_a_block_is_in_one_tier_at_a_time(manager):
    def tiers():
        return [worker.status.counters[tier] for tier in ("gpu", "cpu", "disk")]

    hashes, worker = manager.hashes(PROMPT), Trtllm(manager.stored(PROMPT))
    worker.send(manager.moved(hashes[7], 0, 2), manager.moved(hashes[6], 0, 1))
    assert (tiers(), worker.match(LONGER)) == ([6, 1, 1], 32)
    worker.send(manager.stored(PROMPT, only=[5, 6, 7], level=1))
    assert tiers() == [5, 3, 0]
    worker.send(manager.removed(hashes[7]), manager.moved(hashes[7], 1, 0))
    assert (tiers(), worker.match(LONGER)) == ([5, 2, 0], 28)


@BOTH
@pytest.mark.parametrize("size", [None, 4, 16])
def test_the_events_show_the_block_size_and_short_blocks_do_not_count(manager, size):
    worker = Trtllm(
        manager.created(), manager.stored([7, 7]), manager.stored(PROMPT[:14]), tokens_per_block=size
    )
    assert (worker.match(PROMPT), worker.match([7, 7, 7]), worker.status.counters["held"]) == (12, 0, 3)
    assert ("block size" in str(worker.status.reasons)) == (size == 16)


@pytest.mark.parametrize("adapter", [None, 7])
@pytest.mark.parametrize("late", [False, True])
def test_a_stored_list_may_skip_blocks(adapter, late):
    hashes, worker = V1.hashes(PROMPT, adapter), Trtllm(adapters={"sql": 7})
    worker.ids[None] = int(late)
    worker.send(V1.stored(PROMPT[:20], adapter=adapter), V1.removed(hashes[0], hashes[2]))
    worker.send(V1.stored(PROMPT, only=[0, 2, 5, 6], adapter=adapter))
    assert worker.match(LONGER, adapter=adapter and "sql") == 28
    assert worker.match([*PROMPT[:12], *PROMPT[20:]], adapter=adapter and "sql") == 12


def test_a_block_after_skipped_ones_that_were_never_seen_waits_for_them():
    worker = Trtllm()
    worker.ids[None] = 50
    worker.send(V1.stored(PROMPT, only=[0, 3, 4]))
    assert worker.match([*PROMPT[:4], *PROMPT[12:]]) == worker.match(PROMPT) == 4
    assert worker.status.counters["unplaced"] == 2
    worker.send(V1.stored(PROMPT, only=[1, 2, 3]))
    assert worker.match(PROMPT) == 20


def test_a_false_first_block_is_of_unknown_scope():
    tokens = PROMPT[8:12]
    false = V1.stored(tokens, hashes=[v1_hash.block_hash(V1.hashes(PROMPT)[0], tokens)], window=8)
    worker = Trtllm(V1.stored(tokens), false)
    assert (worker.match([*tokens, 0]), worker.status.counters["unscoped"]) == (0, 1)


def with_media(vector, only=None):
    event = V1.stored(vector["tokens"], only, salt=vector["salt"], hashes=vector["hashes"])
    for block, number in zip(event["data"]["blocks"], only or range(5), strict=True):
        block["mm_keys"] = [{"type": "mm_key"} | key for key in vector["mm_keys"][number]]
    return event


@pytest.mark.parametrize("name", ["multimodal", "multimodal-lora7-salt-stdhash"])
@pytest.mark.parametrize("late", [False, True])
def test_v1_media_match_by_id_and_position(name, late):
    case, worker = vector(name), Trtllm()
    worker.ids[None] = int(late)
    worker.send(with_media(case))
    digest, scope = case["media"][0]["digest"], {"adapter": case["lora_id"] and "7", "salt": case["salt"]}
    asked = [[Media(digest, 6)], [Media(digest, 5)], [Media("f" * 64, 6)], []]
    assert [worker.match([*case["tokens"], 0], media=media, **scope) for media in asked] == [20, 4, 4, 4]


def test_v1_media_in_a_first_block():
    tokens, digest = [1, *[32000] * 5, 2, 3], "ab" * 32
    keys = [[(bytes.fromhex(digest), offset)] for offset in (0, 3)]
    hashes = [v1_hash.block_hash(0, tokens[:4], 700, media=keys[0])]
    hashes.append(v1_hash.block_hash(hashes[0], tokens[4:], 700, media=keys[1]))
    mm_keys = [[{"hash": digest, "start_offset": offset}] for offset in (0, 3)]
    case = {"tokens": tokens, "salt": None, "hashes": hashes, "mm_keys": mm_keys}
    worker = Trtllm(with_media(case, [0, 1]), adapters={"sql": 700})
    answers = [worker.match([*tokens, 0], adapter=name, media=[Media(digest, 1)]) for name in ("sql", None)]
    assert answers == [8, 0]


@pytest.mark.parametrize("hide", ["position", "id"])
def test_matching_stops_at_media_that_cannot_be_placed(hide):
    case = copy.deepcopy(vector("multimodal"))
    digest = case["media"][0]["digest"]
    if hide == "position":
        case["mm_keys"][2:4] = [], []  # the item ends in the block where it starts
    else:
        case["mm_keys"][1][0]["hash"] = None
    worker = Trtllm(with_media(case))
    asked = [[], *([Media(digest, offset)] for offset in range(4, 8))]
    assert {worker.match([*case["tokens"], 0], media=media) for media in asked} == {4}
    assert worker.status.accuracy == "estimate"


def test_matching_stops_at_v2_media():
    case = vector("multimodal-tok4")
    worker = Trtllm(Manager(2).stored(case["tokens"], hashes=case["v1_block_key"]))
    assert worker.match([0 if isinstance(token, str) else token for token in case["tokens"]]) == 4
    assert worker.status.accuracy == "at_least"


@pytest.mark.parametrize(
    ("spoil", "answer", "accuracy"),
    [
        (lambda data: data.update(type="new_kind"), 8, "estimate"),
        (lambda data: data.update(type="removed"), 0, "at_least"),
        (lambda data: data.pop("parent_hash"), 8, "at_least"),
        (lambda data: data.update(parent_hash=5.5), 8, "at_least"),
        (lambda data: data["blocks"][1]["tokens"].pop(), 8, "at_least"),
        (lambda data: data["blocks"][1].update(tokens=None), 8, "at_least"),
        (lambda data: data["blocks"][1].update(block_hash="secret"), 8, "at_least"),
        (lambda data: data["blocks"][1].update(block_hash=2**70), 8, "at_least"),
        (lambda data: data["blocks"][1]["tokens"][0].update(token_id=-987), 8, "at_least"),
    ],
)
def test_a_bad_event_spoils_no_other_unless_it_may_be_a_removal(spoil, answer, accuracy):
    bad = V2.stored(PROMPT, only=range(2, 8))
    spoil(bad["data"])
    worker = Trtllm(V2.stored(PROMPT[:8]), bad, V2.stored([5] * 4))
    assert (worker.match(PROMPT), worker.match([5] * 5), worker.status.accuracy) == (answer, 4, accuracy)
    assert worker.status.counters["skipped"] == 1
    assert "987" not in str(worker.status.reasons)
