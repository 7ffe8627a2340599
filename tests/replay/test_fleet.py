import pytest

from kvbus.base.plugins import Plugins
from kvbus.plugin import hookimpl
from kvbus.replay import Scaler, scaling
from kvbus.sim.scheduler import Scheduler

# A prefill takes 1 ms a token, and a pass of decoding 10 ms.
ROUND = {
    "prefill_ms": 0,
    "prefill_token_ms": 1,
    "prefill_square_ms": 0,
    "decode_ms": 10,
    "decode_context_ms": 0,
}
PROMPT = list(range(10))


def column(result, *keys):
    return [tuple(record[key] for key in keys) if keys[1:] else record[keys[0]] for record in result.records]


def test_a_case_worked_out_on_paper(play):
    # A's 64 tokens take two passes, 0-48 and 48-64, and it decodes at 74 and 84. B comes at 80 and finds 32
    # tokens cached. Its other 32 share the pass 84-126 with A's fourth token. Both end in the next, at 136.
    requests = [(0, [1, 2, 3, 4], 5), (80, [1, 2, 5, 6], 2)]
    result = play(requests, workers=1, timing=ROUND, engine__batch_tokens=48, sla__ttft_ms=50)
    assert column(result, "cached_tokens", "ttft_ms", "itl_ms", "e2e_ms") == [
        (0, 64, 18, 136),
        (32, 46, 10, 56),
    ]
    expected = {
        "reuse": 0.25,
        "pooled_reuse": 0.25,
        "ttft_mean_ms": 55,
        "itl_mean_ms": (10 + 10 + 42 + 10 + 10) / 5,
        "itl_median_ms": 10,
        "itl_p99_ms": 42,
        "output_tokens_per_s": 7 / 0.136,
        "goodput_per_s": 1 / 0.136,
        "gpu_hours": 0.136 / 3600,
    }
    assert {key: result.summary[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_disaggregated_case_worked_out_on_paper(play):
    # 64 ms of prefill, 5 + 64 of transfer, and then a pass for each token.
    link = {"latency_ms": 5, "bytes_per_token": 1e6, "gigabytes_per_second": 1}
    result = play([(0, [1, 2, 3, 4], 3)], prefill_workers=1, decode_workers=1, timing=ROUND, transfer=link)
    assert column(result, "worker", "decode_worker", "ttft_ms", "e2e_ms") == [
        ("prefill-0", "decode-0", 143, 163)
    ]


@pytest.mark.parametrize(
    ("arrival", "settings", "overlap", "follows"),
    [
        (100, {"selection__guess_seconds": 0}, 0, False),
        (100, {}, 0, True),
        (161, {"selection__guess_seconds": 0}, 160, True),
        (161, {"selection__guess_seconds": 0, "faults__event_lag_ms": 50}, 0, False),
    ],
)
def test_blocks_are_visible_only_once_their_pass_is_over(play, arrival, settings, overlap, follows):
    requests = [(0, PROMPT, 50), (arrival, [*PROMPT, 99], 1)]
    first, second = play(
        requests, workers=2, timing=ROUND, policy__kv__overlap_credit=1e9, **settings
    ).records
    assert second["overlap_tokens"] == overlap
    assert (second["worker"] == first["worker"]) == follows


def test_leaves_are_evicted_first_and_the_index_hears_of_it(play):
    requests = [(0, [1, 2, 3, 4], 1), (1000, [5, 6, 7, 8], 1), (2000, [1, 2, 3, 4], 1)]
    result = play(requests, workers=1, engine__blocks=6)
    assert column(result, "overlap_tokens", "cached_tokens")[2] == (32, 32)


@pytest.mark.parametrize("settings", [{}, {"engine__blocks": 700, "engine__max_sequences": 6}])
def test_stepping_over_decoding_changes_no_request(play, monkeypatch, settings):
    quick = play(policy="round_robin", workers=2, **settings)
    monkeypatch.setattr(Scheduler, "longest_stretch", 1)
    slow = play(policy="round_robin", workers=2, **settings)
    for key in "cached_tokens", "ttft_ms", "e2e_ms", "preemptions":
        assert column(quick, key) == pytest.approx(column(slow, key), abs=1e-3)


def test_a_full_cache_preempts_the_newest_and_refuses_what_cannot_fit(play):
    requests = [(0, [1, 2], 60), (0, [3, 4], 60), (0, PROMPT, 1)]
    result = play(requests, workers=1, engine__blocks=8)
    assert column(result, "outcome", "output_tokens", "preemptions") == [
        ("completed", 60, 0),
        ("completed", 60, 1),
        ("too_long", 0, 0),
    ]


def test_limits_on_sequences_flight_rate_and_time(play):
    requests = [(0, [1], 3), (10, [2], 3), (1000, [3], 3)]
    assert column(play(requests, workers=1, timing=ROUND, engine__max_sequences=1), "ttft_ms") == [16, 42, 16]
    assert column(play(requests, timing=ROUND, traffic__concurrency=1), "sent_ms") == [0, 36, 1000]
    assert column(play(requests, traffic__speedup=10), "sent_ms") == [0, 1, 100]
    cut = play(requests, timing=ROUND, traffic__duration_s=0.04)
    assert column(cut, "outcome") == ["completed", "unfinished"]
    assert column(play([(0, [1], 500)], timing=ROUND, traffic__duration_s=1), "output_tokens") == [99]


def test_the_router_queues_least_work_first(play):
    requests = [(0, PROMPT, 1), (1, [20, 21, 22], 1), (2, [30], 1), (3, [40], 1)]
    queue = {"queue": "least_work", "busy_prefill_tokens": 1, "queue_limit": 2}
    result = play(requests, workers=1, timing=ROUND, selection=queue)
    assert column(result, "routed_ms") == [0, 176, 160, None]
    assert result.summary["refused"] == 1


def test_a_waiting_request_is_admitted_when_the_prefill_estimate_runs_out(play):
    queue = {"queue": "first_come", "busy_prefill_tokens": 100, "prefill_tokens_per_second": 100}
    slow = ROUND | {"prefill_token_ms": 100}
    result = play([(0, PROMPT, 1), (1, [20], 1)], workers=1, timing=slow, selection=queue)
    assert 600 <= column(result, "routed_ms")[1] <= 700


def test_kv_beats_round_robin_and_each_fault_has_a_cost(play):
    sound = play().summary
    assert play(policy="round_robin").summary["reuse"] + 0.2 < sound["reuse"] <= sound["pooled_reuse"]
    assert sound["predicted_reuse"] == pytest.approx(sound["reuse"], abs=0.005)
    lossy = play(faults__event_loss=0.3).summary
    assert lossy["predicted_reuse"] + 0.1 < sound["reuse"] - 0.02 < lossy["reuse"] < sound["reuse"]
    forgetful = play(faults__event_loss=0.3, selection__remembered_prefixes=0).summary
    assert forgetful["reuse"] < sound["reuse"] - 0.05
    assert play(faults__event_lag_ms=60_000).summary["reuse"] < sound["reuse"] - 0.05
    assert play(faults__restart_every_s=5, faults__restart_down_s=1).summary["reuse"] < sound["reuse"] - 0.05
    assert play(engine__ranks=4).summary["reuse"] == pytest.approx(sound["reuse"], abs=0.03)
    assert play(engine__ranks=4, engine__addressable=False).summary["reuse"] < sound["reuse"] - 0.1


@pytest.mark.parametrize("scope", [{"salt": "s"}, {"adapter": "a"}])
def test_a_router_that_ignores_scopes_claims_what_the_engine_will_not_reuse(play, scope):
    requests = [(0, PROMPT, 1), (9000, PROMPT, 1, scope), (18_000, PROMPT, 1, scope)]
    keys = "overlap_tokens", "cached_tokens"
    assert column(play(requests), *keys)[1:] == [(0, 0), (144, 144)]
    assert column(play(requests, faults__ignore_scopes=True), *keys)[1:] == [(144, 0), (144, 144)]


@pytest.mark.parametrize("fleet", [{"workers": 2}, {"prefill_workers": 2, "decode_workers": 2}])
@pytest.mark.parametrize("queue", [{}, {"queue": "least_work", "busy_requests": 3}])
def test_every_request_ends_whatever_goes_wrong(play, fleet, queue):
    faults = {"event_loss": 0.1, "event_lag_ms": 300, "restart_every_s": 3, "restart_down_s": 4}
    scaling = {"provider": "planner", "interval_s": 2, "startup_s": 3}
    result = play(**fleet, selection=queue, faults=faults, scaling=scaling, engine__blocks=600)
    assert result.summary["unfinished"] == 0
    assert result.summary["completed"] > 200
    assert sum(column(result, "retries")) > 20


BURST = [(n * 2000, [n], 50) for n in range(200)] + [
    (60_000 + n * 100, list(range(1000 * n, 1000 * n + 200)), 200) for n in range(1, 400)
]


@pytest.mark.parametrize(
    ("policy", "target", "fleet"),
    [
        ("round_robin", {}, {"workers": 1}),
        ("least_loaded", {"requests": 8}, {"workers": 2, "engine__ranks": 2}),
        ("baseline", {"itl_ms": 12}, {"workers": 1}),
        ("kv", {"ttft_ms": 60}, {"workers": 1}),
        ("kv", {}, {"prefill_workers": 1, "decode_workers": 1}),
    ],
)
def test_the_planner_scales_up_under_a_burst_and_down_after_it(play, policy, target, fleet):
    scaling = {"provider": "planner", "interval_s": 5, "startup_s": 10}
    result = play(BURST, policy, **fleet, scaling=scaling, scaler__planner=target)
    (_, before), (grown_ms, _), *_, (_, after) = result.fleet_sizes
    assert 60_000 < grown_ms <= 70_000
    assert result.summary["peak_workers"] >= 2 * before == 2 * after
    assert result.summary["completed"] == len(BURST)
    assert sum(column(result, "output_tokens")) == sum(output for *_, output in BURST)
    new = [r for r in result.records if "-0" not in (r["decode_worker"] or r["worker"])]
    assert grown_ms + 10_000 <= new[0]["sent_ms"] + new[0]["ttft_ms"]


def test_a_plugin_can_add_a_scaler(play, monkeypatch):
    class Fixed(Scaler):
        name = "fixed"
        size: int = 1

        def workers(self, history):
            return self.size

    plugins = Plugins()
    plugins.register(type("Plugin", (), {"kvbus_scaler": hookimpl(lambda self: Fixed)})(), "toy", "toy 1.0")
    monkeypatch.setattr(scaling, "installed_scalers", lambda: scaling.scaler_catalog(plugins))
    result = play(workers=2, scaling__provider="fixed", scaling__max_workers=4, scaler__fixed__size=5)
    assert result.fleet_sizes == [(0, 2), (10_000, 4)]


def test_a_layout_gives_each_worker_its_own_size(play):
    placements = [{"id": 1, "engine": 0, "rank": 1, "blocks": 4}, {"id": 0, "engine": 0, "rank": 0}]
    requests = [(n * 1000, [10 * (n % 3) + k for k in range(3)], 1) for n in range(30)]
    result = play(requests, "round_robin", workers=2, engine__ranks=2, layout=placements)
    assert set(column(result, "worker", "cached_tokens")[6:]) == {("worker-0/0", 32), ("worker-0/1", 0)}


def test_a_decode_worker_that_has_most_of_a_prompt_serves_it_alone(play):
    # The first takes 64 ms to prefill, 20 to transfer and 10 to decode. The second has 16 tokens more.
    requests = [(0, [1, 2, 3, 4], 1), (1000, [1, 2, 3, 4, 5], 1)]
    fleet = {
        "prefill_workers": 1,
        "decode_workers": 1,
        "timing": ROUND,
        "transfer": {"latency_ms": 20, "bytes_per_token": 0},
    }
    alone, split = (play(requests, selection__decode_tail_tokens=tail, **fleet) for tail in (16, 15))
    assert column(alone, "worker", "cached_tokens", "ttft_ms") == [("prefill-0", 0, 94), ("decode-0", 64, 16)]
    assert column(split, "worker", "cached_tokens", "ttft_ms")[1] == ("prefill-0", 64, 46)
    assert (alone.summary["skipped_hand_offs"], split.summary["skipped_hand_offs"]) == (0.5, 0)


def test_a_replay_gives_each_missed_token_a_cause(play):
    first, second = list(range(8)), list(range(10, 18))
    requests = [
        (0, first, 1, {"session_id": "a"}),
        (1000, [*first[:4], 20, 21, 22, 23, 24], 1, {"session_id": "a"}),
        (2000, first, 1, {"salt": "other"}),
        (3000, second, 1),
        (4000, first, 1),
    ]
    result = play(requests, workers=1, engine__blocks=16)
    assert [record["misses"] for record in result.records] == [
        {"new_text": 128},
        {"changed_prompt": 64, "new_text": 16},
        {"other_scope": 112, "partial_block": 16},
        {"new_text": 128},
        {"evicted": 112, "partial_block": 16},
    ]
    assert result.report.curve[-1].cached_tokens == result.report.best_cached_tokens == 64 + 112
