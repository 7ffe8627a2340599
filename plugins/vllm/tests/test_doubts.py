"""The hit rules that no event shows: the label is true while they are in doubt, and evidence settles them."""

import pytest

from support.discovery import discover_from
from support.recordings import recordings, score_of
from support.vllm import CLEARED, END, LAYOUTS, A, Vllm, stored

HIDDEN = recordings("vllm/tests/recordings/hidden-rules/*") | {"replay": LAYOUTS["deepseek-v4-replay"]}
RUNNING = 'vllm:num_requests_running{engine="0"} 0.0\n'
CPU_TIER = 'vllm:kv_offload_cpu_cache_usage_perc{engine="0"} 0.5\n'
NIXL = "vllm:nixl_num_failed_transfers_total 0.0\n"
ASKED = 'vllm:external_prefix_cache_queries_total{engine="0"} 64.0\n'
LOADED = 'vllm:external_prefix_cache_hits_total{engine="0"} 16.0\n'
BY_SOURCE = 'vllm:prompt_tokens_cached_by_source_total{engine="0",source="%s"} %d\n'


@pytest.mark.parametrize(
    ("name", "header", "accuracy"),
    [
        ("dflash", {}, "at_least"),
        ("dflash", {"config": {}}, "at_least"),
        ("mamba-batch-invariant", {}, "at_most"),
        ("mamba-batch-invariant", {"config": {}, "version": ""}, "at_most"),
        ("mamba-batch-invariant", {"options": {"batch_invariant": True}}, "exact"),
        ("new-removal-type", {}, "estimate"),
        ("new-removal-type", {"config": {}, "version": "0.36.0"}, "estimate"),
        ("offload-fs-silent", {}, "at_least"),
        ("offload-fs-silent", {"config": {}}, "estimate"),
        ("offload-write-only", {}, "exact"),
        ("offload-write-only", {"config": {}}, "estimate"),
        ("replay", {"config": {}}, "at_most"),
        ("replay", {"config": {}, "options": {"minimum_hit": 32}}, "exact"),
    ],
)
def test_every_answer_has_a_true_label(name, header, accuracy):
    score = score_of(HIDDEN[name], **header)
    assert (score.accuracy, score.mislabelled) == (accuracy, [])


class Untold(Vllm):
    usual_options = {}  # noqa: RUF012


@pytest.mark.parametrize(
    ("kinds", "version", "accuracy"),
    [
        (["full_attention"], None, "exact"),
        (["full_attention"], "0.36.0+cpu", "exact"),
        (["full_attention"], "0.37.0rc1.dev4", "estimate"),
        (["sliding_window"], "0.36.0", "exact"),
        (["full_attention", "sliding_window"], "0.34.0", "exact"),
        (["full_attention", "sliding_window"], None, "at_least"),
        (["mla_attention"], "0.30.0", "exact"),
        (["mla_attention"], "0.35.0", "at_most"),
        (["full_attention", "mamba"], "0.35.0", "exact"),
        (["full_attention", "mamba"], "0.36.0", "at_most"),
    ],
)
def test_only_a_layout_and_a_release_that_could_have_a_rule_are_in_doubt(kinds, version, accuracy):
    stores = [
        stored([1], A, group_idx=group, kv_cache_spec_kind=kind, kv_cache_spec_sliding_window=32)
        for group, kind in enumerate(kinds)
    ]
    rig = Untold(*stores, version=version, eagle=False)
    assert (rig.match(A + END), rig.status.accuracy) == (16, accuracy)


def test_an_empty_cache_ends_the_effect_of_an_unknown_event():
    rig = Untold(stored([1], A), {"type": "Novel"})
    assert rig.status.accuracy == "estimate"
    rig.send(CLEARED)
    assert rig.status.accuracy == "exact"


def discovered(metrics, **routes):
    server = {
        "/v1/models": {"data": [{"id": "m"}]},
        "/version": {"version": "0.36.0"},
        "/kv_event_sources": {},
    }
    return discover_from("vllm", server | {"/metrics": metrics} | routes)


@pytest.mark.parametrize(
    ("metrics", "option", "value"),
    [
        ("", "drafter_window", None),
        (RUNNING, "drafter_window", False),
        (RUNNING + "vllm:spec_decode_num_drafts_total 0\n", "drafter_window", None),
        (RUNNING + 'vllm:cache_config_info{swa_bounded_replay="True"} 1\n', "minimum_hit", None),
        (RUNNING + 'vllm:cache_config_info{swa_bounded_replay="False"} 1\n', "minimum_hit", 0),
        (RUNNING + BY_SOURCE % ("p2p", 0), "silent_tiers", None),
        (RUNNING + ASKED + CPU_TIER, "silent_tiers", False),
        (RUNNING + CPU_TIER + "vllm:kv_offload_tiering_read_bytes_total 0\n", "silent_tiers", True),
        (RUNNING + CPU_TIER + BY_SOURCE % ("external_unspecified", 16), "silent_tiers", True),
        (RUNNING + "vllm:kv_offload_load_bytes_total 0\n", "silent_tiers", True),
        (RUNNING + "vllm:hf3fs_num_failed_load_total 0\n", "silent_tiers", True),
        (RUNNING + ASKED, "silent_tiers", True),
        (RUNNING + ASKED + NIXL + BY_SOURCE % ("p2p", 16), "silent_tiers", None),
        (RUNNING + ASKED + CPU_TIER, "offload_loads", None),
        (RUNNING + ASKED + CPU_TIER + LOADED, "offload_loads", True),
        (RUNNING + ASKED + CPU_TIER + LOADED + NIXL, "offload_loads", None),
        (RUNNING + ASKED + CPU_TIER + NIXL + BY_SOURCE % ("host", 16), "offload_loads", True),
    ],
)
def test_the_metrics_settle_only_what_they_prove(metrics, option, value):
    assert getattr(discovered(metrics).options, option) is value


@pytest.mark.parametrize(
    ("transfer", "role"),
    [
        ({"kv_connector": "NixlPullConnector", "kv_role": "kv_producer"}, "prefill"),
        ({"kv_connector": "NixlPushConnector", "kv_role": "kv_consumer"}, "decode"),
        ({"kv_connector": "OffloadingConnector", "kv_role": "kv_producer"}, None),
        (
            {
                "kv_connector": "MultiConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {
                    "connectors": [
                        {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"},
                        {"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
                    ]
                },
            },
            "prefill",
        ),
    ],
)
def test_each_form_of_nixl_gives_the_role(transfer, role):
    info = {"vllm_config": {"kv_transfer_config": transfer}}
    assert discovered(RUNNING + NIXL, **{"/server_info?config_format=json": info}).role == role


def test_lmcache_that_the_metrics_show_may_err_both_ways():
    score = score_of(LAYOUTS["live-lmcache"], options={"eagle": False, "silent_tiers": True})
    assert (score.accuracy, score.mislabelled) == ("estimate", [])
