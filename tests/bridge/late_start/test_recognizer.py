"""A bridge that starts after its engine has cached a prompt, and that knows the prompt's tokens."""

import itertools
from array import array

import pytest

from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.bridge.late_start.recognizer import HashBudget, KnownPrompt, PromptRecognizer, RoutedPrompts
from kvbus.plugin import Prompt
from kvbus.tools.pipeline import Pipeline
from kvbus.tools.recordings.format import Probe, Recording
from kvbus.tools.recordings.score import Score
from kvbus.tools.recordings.verify import deliver, profile_of
from kvbus_vllm import Options
from kvbus_vllm import Vllm as Plugin
from support import trtllm
from support.recordings import recordings
from support.vllm import END, Vllm, removed, stored

PROMPT = list(range(160))


def late_start(path, knows_prompts):
    """Play the second half of a recording. The prompts of its probes stand in for the operator's."""
    recording, pipeline = Recording.open(path), Pipeline()
    records, score = list(recording), Score(recording)
    records = list(
        itertools.dropwhile(lambda record: isinstance(record, Probe), records[len(records) // 2 :])
    )
    feed = Feed(pipeline.publisher, profile_of(recording, "w"), RankIdentity("w"), one_rank=True)
    feed.on_connection(True, 0.0)
    probes = [each for each in records if isinstance(each, Probe) and not each.media and knows_prompts]
    known = [KnownPrompt(Prompt(probe.tokens, probe.adapter, probe.salt)) for probe in probes]
    PromptRecognizer(feed.workers[0], HashBudget(float), RoutedPrompts()).supply(known)
    for record in records:
        if isinstance(record, Probe):
            pipeline.settle()
            score.ask(pipeline.view, "w", record)
        else:
            deliver(record, feed)
    return score


@pytest.mark.parametrize(
    "name",
    [
        "sglang-eagle",
        "sglang-page1",
        "trtllm-v1-plain",
        "trtllm-v2-plain",
        "vllm-live",
        "vllm-swa",
        "deepseek-v4-drafts",
    ],
)
def test_known_prompts_bring_back_most_hits_and_never_too_many(name):
    path = recordings("**/*")[name]
    without, score = late_start(path, False), late_start(path, True)
    assert not score.mislabelled
    assert sum(score.expected) - sum(score.answers) < (sum(score.expected) - sum(without.answers)) / 2


def late_worker(clock=float, **options):
    rig = Vllm(**options)
    rig.send(sequence=900)
    return rig, PromptRecognizer(rig.worker, HashBudget(clock), RoutedPrompts())


def store(start, stop, tokens=PROMPT, salt=None, **options):
    """Those blocks of the prompt, under vLLM's own hashes."""
    hashes = Plugin().native_hashes(Prompt(tokens, salt=salt), 16, Options(**options))
    return stored(hashes[start:stop], tokens[16 * start : 16 * stop], hashes[start - 1])


@pytest.mark.parametrize("options", [{}, {"hash_algo": "xxhash_cbor", "hash_seed": "0"}])
def test_a_store_proves_a_routed_prompt_in_its_own_scope(options):
    rig, recognizer = late_worker()
    for salt in "other", "s", None:
        recognizer.routed(Prompt(PROMPT, salt=salt))
    assert rig.match(PROMPT + END, salt="s") == 0
    rig.send(store(8, 9, salt="s", **options))
    assert [rig.match(PROMPT + END, salt=salt) for salt in ("s", "other", None)] == [144, 0, 0]
    rig.send(removed(store(4, 5, salt="s", **options)["block_hashes"][0]))
    assert (rig.match(PROMPT + END, salt="s"), rig.status.accuracy) == (64, "at_least")


def test_an_unknown_seed_names_nothing():
    rig, recognizer = late_worker()
    recognizer.routed(Prompt(PROMPT))
    rig.send(store(8, 9, hash_seed="secret"))
    assert (rig.match(PROMPT + END), rig.status.counters["names"]) == (0, 2)


def test_out_of_time_a_prompt_is_named_later_and_matches_after_its_next_store():
    tokens, seconds = list(range(16 * 2000)), itertools.count(0, 0.01)
    rig, recognizer = late_worker(lambda: next(seconds))
    recognizer.routed(Prompt(tokens))
    rig.send(store(1990, 1991, tokens))
    assert rig.status.counters["unplaced"] == 1
    for _ in range(50):
        seconds = itertools.count(next(seconds) + 0.5, 0.01)
        recognizer.tick()
    rig.send()
    # An eviction may have gone unnoticed meanwhile, so the first store no longer proves anything.
    assert (rig.status.counters["unplaced"], rig.match(tokens)) == (0, 0)
    rig.send(store(1991, 1992, tokens))
    assert rig.match(tokens) == 16 * 1992


def test_nothing_is_hashed_for_stores_that_have_a_place(monkeypatch):
    rig, recognizer = late_worker()
    asked = []
    monkeypatch.setattr(rig.worker.translator, "native_chains", lambda *_: asked.append(1) or {})
    recognizer.routed(Prompt(PROMPT))
    rig.send(stored([1], PROMPT[:16]), stored([2], PROMPT[16:32], 1))
    assert not asked
    rig.send(stored([4], PROMPT[48:64], 3))
    assert asked


def test_a_plugins_bug_costs_no_store(monkeypatch, caplog):
    rig, recognizer = late_worker()
    monkeypatch.setattr(rig.worker.translator, "native_chains", lambda prompt, _: {}[prompt.salt])
    recognizer.routed(Prompt(PROMPT, salt="SECRET"))
    rig.send(store(8, 9))
    assert (rig.status.counters["unplaced"], rig.status.counters["undecodable"]) == (1, 0)
    assert ("KeyError at" in caplog.text, "SECRET" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    "manager",
    [trtllm.V1, trtllm.V2, trtllm.Manager(1, rule="blake3"), trtllm.Manager(2, "v2_sha256_64", width=8)],
)
def test_each_way_in_which_tensorrt_llm_hashes(manager):
    rig = trtllm.Trtllm(adapters={"sql": 7})
    rig.ids[None] = 900
    rig.send(manager.removed())
    PromptRecognizer(rig.worker, HashBudget(float), RoutedPrompts()).routed(Prompt(trtllm.PROMPT, "sql", "s"))
    rig.send(manager.stored(trtllm.PROMPT, only=[6, 7], adapter=7, salt="s"))
    assert rig.match(trtllm.PROMPT + END, adapter="sql", salt="s") == 32


def test_a_hot_prompt_is_found_although_its_end_was_announced_before_it_was_supplied():
    """Replay often reaches back only to the middle of a hot prompt, and is over before the prompt is tokenized."""
    rig, recognizer = late_worker()
    first, second = PROMPT + [1] * 16, PROMPT + [2] * 16
    rig.send(store(6, 11, first))
    recognizer.supply([KnownPrompt(Prompt(PROMPT))])
    rig.send(store(10, 11, second))
    assert rig.match(second + END) == 176


def test_hot_prompts_are_not_searched_for_each_block_that_an_old_request_generates(monkeypatch):
    rig, recognizer = late_worker()
    recognizer.supply([KnownPrompt(Prompt(PROMPT))])
    asked = []
    monkeypatch.setattr(rig.worker.translator, "native_chains", lambda *_: asked.append(1) or {})
    for block in range(5, 10):
        rig.send(store(block, block + 1))
    assert len(asked) == 1


def test_the_prompts_kept_for_all_workers_share_one_bound_and_the_oldest_go_first():
    routed, prompt = RoutedPrompts(), Prompt(array("I", bytes(2_000_000)))
    for worker in range(20):
        routed.add(worker, prompt, now=worker)
    assert [worker for worker in range(20) if routed.of(worker)] == list(range(12, 20))
    routed.expire(now=1000)
    assert not routed.of(19)
