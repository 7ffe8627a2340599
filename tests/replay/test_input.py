import gzip
import json
from functools import reduce

import pytest

from harness.processes import kvbus
from kvbus import KvbusError
from kvbus.replay.config import make_spec
from kvbus.replay.formats import read
from kvbus.replay.spec import Traffic
from kvbus.replay.trace import Trace, TraceLine

LINE = '{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}'


def placements(*places):
    return {
        "workers": 4,
        "engine": {"ranks": 2},
        "layout": [{"id": i, "engine": e, "rank": r} for i, e, r in places],
    }


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"policies": "kv,random"}, "unknown policy `random`"),
        ({"scaling": {"provider": "planer"}}, "unknown scaler `planer`; did you mean `planner`"),
        ({"topology": "ring"}, "`topology` has an unknown value"),
        (
            {"policy": {"baseline": {"overlap_credit": 2}}},
            "`policy.baseline` has settings, but is not chosen",
        ),
        ({"policy": {"round_robin": {"overlap_credit": 2}}}, "`round_robin`: unknown key `overlap_credit`"),
        ({"scaler": {"planner": {"requests": 2}}}, "`scaler.planner` has settings, but is not chosen"),
        ({"scaling": {"startup_s": 5}}, "`scaling.startup_s` is not used without a scaler"),
        (
            {"policies": "baseline", "selection": {"guess_seconds": 1}},
            "`selection.guess_seconds` is not used",
        ),
        (
            {"policies": "round_robin", "selection": {"prefill_tokens_per_second": 9}},
            "`selection.prefill_tokens_per_second` is not used",
        ),
        ({"selection": {"cpu_credit": 1}}, "`selection.cpu_credit` is not used by the simulator"),
        ({"transfer": {"latency_ms": 1}}, "`transfer.latency_ms` is not used by the aggregated topology"),
        ({"topology": "aggregated", "decode_workers": 2}, "`decode_workers` does not fit the aggregated"),
        ({"topology": "disaggregated", "workers": 2}, "`workers` does not fit the disaggregated"),
        ({"prefill_workers": 2}, "needs `decode_workers`"),
        ({"workers": 3, "engine": {"ranks": 2}}, "not a multiple of `engine.ranks`"),
        ({"scaling": {"provider": "planner", "max_workers": 4}}, "starts with 8 workers, outside"),
        (placements((0, 0, 0), (1, 0, 1)), "worker count of 2, but the fleet has 4"),
        (
            placements((0, 0, 0), (1, 0, 1), (2, 1, 0), (4, 1, 1)),
            "worker ids are not contiguous, as 3 is missing",
        ),
        (placements((0, 0, 0), (1, 0, 1), (2, 2, 0), (3, 2, 1)), "engine ids are not contiguous"),
        (placements((0, 0, 0), (1, 0, 1), (2, 1, 1), (3, 1, 1)), "rank 1 of engine 1 is repeated"),
        (placements((0, 0, 0), (1, 0, 1), (2, 0, 2), (3, 1, 0)), "engine 0 has a rank count of 3"),
        (placements((0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 2)), "ranks of engine 1 are not contiguous"),
        (
            placements((0, 0, 0), (1, 1, 1), (2, 1, 0), (3, 0, 1))
            | {"workers": None, "prefill_workers": 2, "decode_workers": 2},
            "engine 0 is in both pools",
        ),
        ({"trace": ""}, "`trace`: expected `str` of length"),
        ({"policies": "baseline", "selection": {"hot_requests": 2}}, "`selection.hot_requests` is not used"),
        (
            {"prefill_workers": 1, "decode_workers": 1, "policy": {"kv": {"hot_credit": 2}}},
            "`policy.kv.hot_credit` is not used by the disaggregated",
        ),
        (reduce(lambda inner, _: {"a": inner}, range(1200), 1), "unknown key `a`"),
        ({"traffic": {"speedup": 0}}, "`speedup`: expected `float` >="),
        ({"faults": {"event_loss": float("nan")}}, "`event_loss`"),
        ({"engine": {"block": 5}}, "unknown key `block`; did you mean `blocks`"),
    ],
)
def test_a_bad_spec_is_refused_by_name(table, words):
    with pytest.raises(KvbusError) as refusal:
        make_spec(table)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (f"{LINE}\n\n{LINE[:-9]}".encode(), "line 3: "),
        (f"{LINE}\n{LINE.replace('1100', '-4')}".encode(), r"line 2: .*input_length"),
        (LINE.replace("hash_ids", "ids").encode(), "line 1: .*no `hash_ids`"),
        (LINE.replace("1100", "190").encode(), "line 1: .*--trace-block-size"),
        (b"[1]", "line 1: "),
        (b"\n", "has no requests"),
        (LINE.encode("utf-16"), "not UTF-8"),
        (gzip.compress(LINE.encode(), mtime=0)[:-6], "gzip data is damaged"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, data, words):
    (path := tmp_path / "trace").write_bytes(data)
    with pytest.raises(KvbusError, match=words):
        read(path, Traffic())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_as_windows_saves_it_reads_like_a_clean_one(tmp_path, pack):
    (clean := tmp_path / "clean").write_text(f"{LINE}\n{LINE}\n")
    (saved := tmp_path / "saved").write_bytes(pack(f"\ufeff{LINE}\r\n\r\n{LINE.upper()}".encode()))
    assert repr(read(saved, Traffic())) == repr(read(clean, Traffic()))


@pytest.mark.parametrize("block", [1, 48, 512, 700])
def test_prompts_share_the_blocks_that_lie_within_their_shared_ids(tmp_path, block):
    lines = [
        LINE.replace("1100", "1536").replace("1, 2, 3", ids) for ids in ("1, 2, 3", "1, 2, 4", "9, 2, 3")
    ]
    (path := tmp_path / "trace").write_text("\n".join(lines))
    trace = Trace(read(path, Traffic())[0], block, Traffic())
    first, second, third = (set(trace.blocks(entry)[1]) for entry in trace.entries)
    assert (len(first), len(first & second), len(first & third)) == (1536 // block, 1024 // block, 0)


def test_a_short_last_id_has_only_the_prompts_blocks():
    trace = Trace([TraceLine(0, 600, 1, [1], 10**10)], 64, Traffic())
    assert sum(map(len, trace.entries[0].spans)) == 9


@pytest.mark.parametrize("periodic", [{"scaling__provider": "planner"}, {"faults__restart_every_s": 10}])
def test_a_stray_timestamp_is_refused_before_months_of_idle_steps(play, periodic):
    requests = [(0, [1], 1), (3e10, [1], 1)]
    with pytest.raises(KvbusError, match="over 1,000,000 times"):
        play(requests, **periodic)
    assert play(requests, traffic__duration_s=5, **periodic).summary["completed"] == 1


def test_pooled_reuse_leaves_out_the_requests_that_the_fleet_does(play):
    requests = [(0, [1, 2], 1), (1000, list(range(10, 30)), 1), (2000, [1, 2], 1)]
    summary = play(requests, workers=1, engine__blocks=4).summary
    assert (summary["too_long"], summary["reuse"], summary["pooled_reuse"]) == (1, 0.25, 0.25)


def test_a_run_that_takes_no_time_has_a_report(play):
    free = {f"timing__prefill{part}_ms": 0 for part in ("", "_token", "_square")}
    assert play([(0, [1, 2], 1)], **free).summary["load_imbalance"] == 1


def test_the_reported_seed_gives_the_same_bytes(tmp_path):
    flags = [
        "--set",
        "traffic.requests=150",
        "--json",
        "--event-loss",
        0.1,
        "--restart-every",
        9,
        "--records",
    ]
    first = kvbus("replay", *flags, tmp_path / "first").stdout
    report = json.loads(first)
    assert list(report) == ["round_robin", "kv"]
    assert report["kv"]["simulated"]
    assert kvbus("replay", *flags, tmp_path / "second", "--seed", report["kv"]["seed"]).stdout == first
    records = (tmp_path / "first").read_text()
    assert records == (tmp_path / "second").read_text()
    assert len(records.splitlines()) == 300
    assert "tenant-" not in records  # the workload's salts


def test_a_file_and_flags_make_one_run_with_a_table_and_a_picture(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(f"{LINE}\n{LINE}")
    (config := tmp_path / "run.toml").write_text(
        'trace = "trace.jsonl"\nWorkers = 5\nseed = 3\n[SLA]\nttft_ms = 7'
    )
    done = kvbus(
        "replay", "--config", config, "--workers", 1, "--scaler", "planner", "--plot", tmp_path / "a.png"
    )
    assert done.stdout.startswith("Simulated: trace.jsonl, 1 aggregated workers, seed 3")
    assert "49.5%" in done.stdout  # 1,088 of 2,200 tokens
    assert "TTFT within 7 ms" in done.stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    refused = kvbus("replay", trace, "--records", trace)
    assert (refused.returncode, refused.stdout, trace.read_text()) == (2, "", f"{LINE}\n{LINE}")
