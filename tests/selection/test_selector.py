import random
from collections import Counter

import pytest

import kvbus
from kvbus import KvbusError, TierMatch
from kvbus.selection import NoWorker, QueueFull, Request, Selector, Settings, Worker, make_policy


def selector(policy="kv", workers="abc", options=None, seed=1, **settings):
    made = Selector(make_policy(policy, options), Settings(**settings), seed)
    made.set_workers(Worker(one) if isinstance(one, str) else one for one in workers)
    return made


def prompt(name, tokens, **fields):
    return Request(str(name), len(tokens), hashes=kvbus.block_hashes(tokens, 64, "m"), **fields)


SHARED = list(range(4096))


@pytest.mark.parametrize("policy", ["round_robin", "least_loaded", "baseline", "kv"])
def test_ties_rotate(policy):
    made = selector(policy)
    picks = [made.select(Request("r", 100, dict.fromkeys("abc", 64)), 0).worker for _ in range(9)]
    assert sorted(picks[:3]) == ["a", "b", "c"]
    assert picks == picks[:3] * 3


def test_the_seed_decides_the_first_turn_and_the_samples():
    def picks(seed):
        made = selector(seed=seed, temperature=0.5)
        return "".join(made.select(Request("r", 100, {"a": 64}), 0).worker for _ in range(200))

    assert picks(1) == picks(1) != picks(2)
    assert 130 < picks(1).count("a") < 180  # the odds are 1 to 2/e²
    assert len({selector(seed=seed).select(Request("r", 1), 0).worker for seed in range(20)}) == 3


def test_the_baseline_gives_the_cost_worked_out_on_paper():
    made = selector("baseline", "a")
    made.reserve(prompt(1, SHARED[:256]), 0)
    request = prompt(2, SHARED[:128] + [9] * 512, matches={"a": TierMatch(64, 128, 256, 512)})
    assert made.select(request, 0).cost == (256 + 640 - 64 - 48 - 32) + (256 + 512)


def test_faster_tiers_and_surer_answers_are_worth_more():
    made = selector(workers=["a", "b", Worker("c", accuracy="at_most"), Worker("d", accuracy="at_least")])
    on_cpu = TierMatch(0, 1000, 1000, 1000)
    for matches, best in [
        ({"a": on_cpu, "b": 800}, "b"),
        ({"a": on_cpu, "b": 700}, "a"),
        ({"c": 1000, "d": 900}, "d"),
        ({"c": 1000, "d": 700}, "c"),
    ]:
        assert made.select(Request("r", 2000, matches), 0).worker == best
    assert made.select(Request("r", 2000, {"a": on_cpu}), 0).cached_tokens == 1000


def test_a_herd_spills_over_from_the_worker_that_holds_its_prefix():
    made = selector()
    picks = Counter(made.reserve(prompt(n, [*SHARED, n], matches={"a": 4096}), 0).worker for n in range(100))
    assert picks["a"] >= picks["b"] >= 25
    assert picks["a"] >= picks["c"] >= 25


def test_a_hot_prefix_is_copied_but_what_follows_it_keeps_its_credit():
    made = selector(workers="ab")
    for n in range(8):
        assert made.reserve(prompt(n, [*SHARED, n], matches={"a": 4096}), 0).worker == "a"
    assert made.select(prompt("new", [*SHARED, 9], matches={"a": 4096}), 0).worker == "b"
    assert made.select(prompt("turn", SHARED + [9] * 2049, matches={"a": 6144}), 0).worker == "a"
    made.release("0", 0)
    assert made.select(prompt("new", [*SHARED, 9], matches={"a": 4096}), 0).worker == "a"


def test_siblings_stay_together_on_a_guess_that_expires():
    made = selector(guess_seconds=2)
    choices = [made.reserve(prompt(n, SHARED + [n] * 100), 0) for n in range(8)]
    assert len({choice.worker for choice in choices}) == 1
    assert [(c.cached_tokens, c.guessed_tokens) for c in choices] == [(0, 0)] + [(0, 4096)] * 7
    assert made.loads(0)[choices[0].worker].prefill_tokens == 4096 + 800
    assert made.select(prompt("late", SHARED), 2).worker != choices[0].worker


def test_a_failed_request_leaves_no_guess():
    made = selector(workers="a")
    for failed, guessed in [(True, 0), (False, 4032)]:
        made.reserve(prompt(1, SHARED), 0)
        made.release("1", 0, failed=failed)
        assert made.select(prompt(2, SHARED), 0).guessed_tokens == guessed


def test_booked_prefill_decays_oldest_first():
    made = selector(workers="a", prefill_tokens_per_second=1000)
    made.reserve(Request("1", 1000), 50)
    made.reserve(Request("2", 3000), 50)
    assert made.loads(50.5)["a"].prefill_tokens == 3500
    made.prefill_complete("1", 50.5)
    assert [made.loads(now)["a"].prefill_tokens for now in (50.5, 52.5, 99)] == [3000, 1000, 0]


def test_decode_load_counts_each_distinct_block_once():
    rng, made, active = random.Random(3), selector(workers="a", hash_tokens=2), {}
    for n in range(600):
        if active and rng.random() < 0.45:
            made.release(gone := rng.choice(sorted(active)), 0)
            del active[gone]
        else:
            tokens = active[str(n)] = [int(rng.random() < 0.1) for _ in range(rng.randrange(40))]
            made.reserve(Request(str(n), len(tokens), hashes=kvbus.block_hashes(tokens, 2, "m")), 0)
        blocks = {tuple(t[:end]) for t in active.values() for end in range(2, len(t) + 1, 2)}
        assert made.loads(0)["a"].decode_tokens == 2 * len(blocks) + sum(len(t) % 2 for t in active.values())


@pytest.mark.parametrize(("queue", "order"), [("first_come", "xyz"), ("least_work", "zyx")])
def test_requests_wait_while_every_worker_is_busy(queue, order):
    made = selector(workers="a", queue=queue, busy_prefill_tokens=10, queue_limit=4)
    assert made.submit(Request("first", 100), 0).worker == "a"
    for request in Request("x", 500), Request("y", 300), Request("z", 900, {"a": 800}), Request("left", 1):
        assert made.submit(request, 0) is None
    with pytest.raises(QueueFull):
        made.submit(Request("more", 1), 0)
    assert made.release("left", 0)
    assert made.admit(0) == []
    last, admitted = "first", ""
    while made.waiting:
        made.prefill_complete(last, 1)
        (choice,) = made.admit(1, lambda request: {"a": 64})
        assert choice.cached_tokens == 64
        admitted += (last := choice.request)
    assert admitted == order


def test_a_waiting_request_holds_up_only_those_that_want_its_workers():
    made = selector(workers="ab", queue="first_come", busy_requests=1)
    made.submit(Request("1", 1, allowed={"a"}), 0)
    assert made.submit(Request("2", 1, allowed={"a"}), 0) is None
    assert made.submit(Request("3", 1), 0).worker == "b"
    made.release("1", 0)
    assert made.submit(Request("4", 1), 0) is None
    assert [choice.request for choice in made.admit(0)] == ["2"]


@pytest.mark.parametrize("policy", ["baseline", "kv"])
def test_the_rules_for_prefill_and_decode_workers(policy):
    pools = [Worker(name, role="prefill" if name < "c" else "decode") for name in "abcd"]
    made = selector(policy, pools)
    made.reserve(Request("held", 90_000, role="prefill"), 0, "a")
    made.prefill_complete("held", 0)
    assert made.select(Request("p", 200, {"a": 64}, role="prefill"), 0).worker == "a"
    made.reserve(prompt(1, SHARED, role="decode"), 0, "c")
    made.reserve(Request("2", 4000, role="decode"), 0, "d")
    choice = made.reserve(prompt(3, SHARED, matches={"c": 4032}, role="decode"), 0)
    assert (choice.worker, choice.prefill_tokens) == ("d", 0)
    with pytest.raises(NoWorker, match="no aggregated worker"):
        made.select(Request("r", 1), 0)


def test_an_instance_whose_rank_cannot_be_chosen_is_not_credited_with_its_best():
    made = selector(workers=["solo", *(Worker(f"i/{n}", "i", addressable=False) for n in range(4))])
    assert made.select(Request("r", 2000, {"i/0": 1600, "solo": 512}), 0).worker == "solo"
    choice = made.reserve(Request("r", 2000, {"i/0": 1600}), 0, "i/0")
    assert (choice.cached_tokens, choice.prefill_tokens) == (0, 1600)
    made.reserve(prompt(1, SHARED), 0, "i/0")
    assert made.reserve(prompt(2, SHARED), 0, "i/0").guessed_tokens == 0


def test_a_draining_worker_keeps_its_load_and_gets_no_more():
    workers = [Worker("i/0", "i"), Worker("i/1", "i"), Worker("b")]
    made = selector(workers=workers)
    made.reserve(Request("r", 10), 0, "i/0")
    made.drain("i")
    made.set_workers([])
    made.set_workers(workers)
    assert made.select(Request("s", 100, {"i/1": 64}), 0).worker == "b"
    assert (made.loads(0)["i/0"].requests, made.loads(0)["i/0"].draining) == (1, True)
    made.drain("i", False)
    assert made.select(Request("s", 100, {"i/1": 64}), 0).worker == "i/1"


def test_a_reservation_expires_unless_it_is_renewed():
    made = selector(workers="a", reservation_seconds=10)
    made.reserve(Request("kept", 5), 0)
    made.reserve(Request("lost", 7), 0)
    with pytest.raises(KvbusError, match="in use"):
        made.reserve(Request("lost", 7), 1)
    assert made.renew("kept", 9)
    assert made.loads(10)["a"].prefill_tokens == 5
    assert (made.expired, made.release("lost", 10), made.release("kept", 10)) == (1, False, True)
