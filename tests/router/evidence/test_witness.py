"""A router's verdicts, from the prediction to the label: a real ledger, stream and index, with no sockets."""

import itertools

import pytest

from kvbus.base.terms import TierMatch
from kvbus.bridge.evidence.reports import RouterReports
from kvbus.consumer.prompts import TokenPrompt
from kvbus.router.evidence.witness import Witness
from support.rig import MODEL
from support.vllm import Vllm, removed, stored

BLOCK = 16
_starts = itertools.count(1000, 1000)


def new_prompt(blocks, more=5):
    start = next(_starts)
    return list(range(start, start + blocks * BLOCK + more))


def hashes_of(prompt):
    return [hash(tuple(prompt[:end])) for end in range(BLOCK, len(prompt) + 1, BLOCK)]


def store_of(prompt, skipping=0, **fields):
    hashes = hashes_of(prompt)
    parent = hashes[skipping - 1] if skipping else None
    return stored(hashes[skipping:], prompt[skipping * BLOCK : len(hashes) * BLOCK], parent, **fields)


class Routed(Vllm):
    """A worker with a router before it. A test plays the engine."""

    def __init__(self, **options):
        super().__init__(store_of(new_prompt(2)), **options)
        self.now = 0.0
        self.reports = RouterReports(self.pipeline.publisher)
        follower = self.pipeline.view.follower
        follower.send_reports = self._deliver
        self.witness = Witness(follower, lambda: self.now)

    def _deliver(self, kind, fields):
        self.reports.take(kind(self.name, self.worker.stream.epoch, 0, *fields[self.name]))

    def book(self, tokens, origin="engine", just_after_match=None):
        prompt = TokenPrompt(tokens, MODEL)
        match = prompt.match(self.pipeline.view).get(self.name, TierMatch(0, 0, 0, 0))
        if just_after_match:
            self.send(just_after_match)
        return self.witness.watch(self.name, prompt, origin, match), len(tokens), match.remote

    def answer(self, booking, reported):
        watch, length, predicted = booking
        self.witness.end(watch, will_report=True)
        self.witness.report(watch, prompt_tokens=length, predicted=predicted, reported=reported)

    def serve(self, tokens, reported, *events, origin="engine"):
        booking = self.book(tokens, origin)
        for event in events:
            self.send(event)
        self.answer(booking, reported)

    def cached_prompt(self, blocks, more=5):
        self.send(store_of(prompt := new_prompt(blocks, more)))
        return prompt

    def label_after(self, times, request):
        for _ in range(times):
            request(self)
        self.now += 4
        self.pipeline.settle()
        self.witness.tick()
        self.pipeline.settle()
        return self.status.accuracy


def short_hit_dropped(rig, origin="engine"):
    rig.serve(rig.cached_prompt(4), 0, origin=origin)


def short_hit_kept(rig):
    rig.serve(rig.cached_prompt(4), 64)


def evicted_while_waiting(rig):
    prompt = rig.cached_prompt(4)
    rig.serve(prompt, 0, removed(*hashes_of(prompt)), store_of(prompt))


def evicted_and_stored_in_one_step(rig):
    booking = rig.book(prompt := rig.cached_prompt(4))
    rig.send(removed(*hashes_of(prompt)), store_of(prompt))
    rig.answer(booking, 0)


def eviction_announced_late(rig):
    rig.serve(prompt := rig.cached_prompt(4), 0)
    rig.witness.tick()
    rig.send(removed(*hashes_of(prompt)))


def evicted_just_after_the_match(rig):
    prompt = rig.cached_prompt(4)
    rig.answer(rig.book(prompt, just_after_match=removed(*hashes_of(prompt))), 0)


def stored_just_after_the_match(rig):
    prompt = new_prompt(4)
    rig.answer(rig.book(prompt, just_after_match=store_of(prompt)), 64)


def hit_in_a_silent_tier(rig, origin="engine"):
    rig.serve(prompt := new_prompt(6), 64, store_of(prompt), origin=origin)


def whole_prompt_from_a_silent_tier(rig):
    rig.serve(prompt := new_prompt(4), 0, store_of(prompt))
    rig.send(removed(*hashes_of(prompt)))
    rig.serve(prompt, 64, store_of(prompt))


def chat_in_a_silent_tier(rig):
    hit_in_a_silent_tier(rig, "tokenized_chat")


def chat_with_other_tokens(rig):
    rig.serve(new_prompt(6), 64, store_of(new_prompt(6)), origin="tokenized_chat")


def strangers_store_came_first(rig):
    prompt = new_prompt(6)
    rig.serve(prompt, 64, store_of(prompt[:64]), store_of(prompt, skipping=4))


def stranger_in_the_same_step(rig):
    booking = rig.book(prompt := new_prompt(6))
    rig.send(store_of(prompt[:64] + new_prompt(1)), store_of(prompt, skipping=4))
    rig.answer(booking, 64)


def stranger_with_an_equal_prompt(rig):
    rig.serve(prompt := new_prompt(4), 64, store_of(prompt))


def sibling_in_the_same_step(rig):
    prompt = new_prompt(6)
    first, second = rig.book(prompt[:70]), rig.book(prompt)
    rig.send(store_of(prompt))
    rig.answer(first, 0)
    rig.answer(second, 64)


def last_turn_announced_late(rig):
    prompt = new_prompt(6)
    rig.serve(prompt[:70], 0)
    rig.serve(prompt, 64, store_of(prompt))


@pytest.mark.parametrize(
    ("request_", "accuracy"),
    [
        (short_hit_dropped, "at_most"),
        (hit_in_a_silent_tier, "at_least"),
        (whole_prompt_from_a_silent_tier, "at_least"),
        (chat_in_a_silent_tier, "at_least"),
        (lambda rig: short_hit_dropped(rig, "imitated"), "exact"),
        (chat_with_other_tokens, "exact"),
        (evicted_while_waiting, "exact"),
        (evicted_and_stored_in_one_step, "exact"),
        (eviction_announced_late, "exact"),
        (evicted_just_after_the_match, "exact"),
        (stored_just_after_the_match, "exact"),
        (strangers_store_came_first, "exact"),
        (stranger_in_the_same_step, "exact"),
        (stranger_with_an_equal_prompt, "exact"),
        (sibling_in_the_same_step, "exact"),
        (last_turn_announced_late, "exact"),
    ],
)
def test_steady_disagreement_costs_the_label_unless_it_is_no_evidence(request_, accuracy):
    assert Routed().label_after(10, request_) == accuracy


def test_evictions_of_other_prompts_hide_nothing():
    def on_a_full_cache(rig):
        other = rig.cached_prompt(2)
        rig.serve(rig.cached_prompt(4), 0, removed(*hashes_of(other)))

    assert Routed().label_after(10, on_a_full_cache) == "at_most"


def test_rare_disagreements_never_add_up():
    rig = Routed()
    for _ in range(6):
        assert rig.label_after(1, short_hit_dropped) == rig.label_after(20, short_hit_kept) == "exact"


def test_only_agreement_on_such_requests_brings_the_label_back():
    rig = Routed()
    assert rig.label_after(10, short_hit_dropped) == "at_most"
    assert "smaller hits than were predicted" in rig.status.reasons[0]
    assert rig.label_after(50, lambda rig: rig.serve(rig.cached_prompt(12), 192)) == "at_most"
    assert rig.label_after(20, short_hit_kept) == "exact"


@pytest.mark.parametrize(("restarted", "accuracy"), [("engine", "exact"), ("bridge", "at_most")])
def test_a_disagreement_lasts_as_long_as_the_engine(restarted, accuracy):
    rig = Routed()
    rig.label_after(10, short_hit_dropped)
    if restarted == "engine":
        rig.send(store_of(new_prompt(2)), sequence=0)
    else:
        rig.worker.restore(rig.worker.ledger.save(), rig.worker.translator.save(), same_options=True)
        rig.pipeline.publisher.changed(rig.worker)
        rig.pipeline.settle()
        rig.label_after(1, short_hit_kept)
    assert rig.status.accuracy == accuracy


def test_errors_that_a_loss_explains_are_not_held_against_the_engine():
    rig = Routed()
    rig.worker.lose("events were lost")
    rig.cached_prompt(2)
    assert rig.label_after(10, hit_in_a_silent_tier) == "at_least"
    assert rig.status.reasons == ("events were lost",)


def offloaded_prompt(rig):
    prompt = rig.cached_prompt(4)
    rig.send(stored(hashes_of(prompt), [], block_size=0, medium="CPU"), removed(1, medium="CPU"))
    rig.send(removed(*hashes_of(prompt)))
    return prompt


def test_only_a_load_settles_whether_a_tier_is_read():
    def loaded(rig):
        rig.serve(prompt := offloaded_prompt(rig), 64, store_of(prompt))

    def computed_by_a_stranger(rig):
        prompt = offloaded_prompt(rig) + new_prompt(2)
        rig.serve(prompt, 64, store_of(prompt[:64]), store_of(prompt, skipping=4))

    rig = Routed(offload_loads=None, offload_chunk_size=BLOCK)
    offloaded_prompt(rig)
    assert rig.label_after(50, short_hit_kept) == "at_most"
    assert rig.label_after(10, computed_by_a_stranger) == "at_most"
    assert rig.label_after(3, loaded) == "exact"


def test_agreed_hits_confirm_a_new_release_and_misses_do_not():
    rig = Routed(version="0.99.0")
    assert rig.label_after(50, lambda rig: rig.serve(new_prompt(2), 0)) == "estimate"
    assert rig.label_after(32, short_hit_kept) == "exact"
    assert rig.label_after(10, short_hit_dropped) == "at_most"
