"""The public trace formats, and turns that depend on earlier ones."""

import json

import pytest

from kvbus import KvbusError
from kvbus.replay.config import make_spec
from kvbus.replay.runner import replay


@pytest.fixture
def run(tmp_path):
    """Replays rows, or a file or folder, on one worker. Gives the records and the warnings."""

    def run(trace, **traffic):
        if isinstance(trace, list):
            rows, trace = trace, tmp_path / "trace.jsonl"
            trace.write_text("\n".join(map(json.dumps, rows)))
        table = {"trace": str(trace), "policies": "kv", "workers": 1, "engine": {"block_size": 16}}
        warnings = []
        return replay(make_spec(table | {"traffic": traffic}), warn=warnings.append)["kv"].records, warnings

    return run


def column(records, key):
    return [record[key] for record in records]


def row(timestamp, ids, output=1, chunk=512, **fields):
    return {
        "timestamp": timestamp,
        "input_length": chunk * len(ids),
        "output_length": output,
        "hash_ids": ids,
        **fields,
    }


BAILIAN = [
    row(1.5, [1, 2], 49, 16, chat_id=7, parent_chat_id=-1),
    row(1.6, [1, 2, 3, 4, 5, 6, 7], 1, 16, chat_id=9, parent_chat_id=7),
]


def test_bailian_has_seconds_and_ids_of_16_tokens(run):
    records, warnings = run(BAILIAN)
    assert (column(records, "sent_ms"), column(records, "cached_tokens"), warnings) == ([0, 100], [0, 32], [])


@pytest.mark.parametrize("says_parent", [True, False])
def test_a_turn_can_wait_for_the_last_answer_and_reuse_it(run, says_parent):
    rows = (
        BAILIAN if says_parent else [row(100 * n, each["hash_ids"], 49, 16) for n, each in enumerate(BAILIAN)]
    )
    first, second = run(rows, wait_for_answers=True, reuse_output=True, trace_block_size=16)[0]
    assert second["sent_ms"] == pytest.approx(first["e2e_ms"])
    assert (first["e2e_ms"] > 100, second["cached_tokens"]) == (True, 32 + 48)


def test_an_aiperf_turn_adds_to_its_session_after_a_delay(run):
    later = {"session_id": "s", "input_length": 100, "output_length": 20, "delay": 1500}
    records, _ = run([row(0, [1], 33, session_id="s"), later, later])
    assert column(records, "prompt_tokens") == [512, 645, 765]
    assert column(records, "cached_tokens") == [0, 544, 656]
    assert records[1]["sent_ms"] == pytest.approx(records[0]["e2e_ms"] + 1500)


def test_aiperf_sessions_without_ids_share_only_their_own_history(run):
    turns = [{"session_id": name, "input_length": 100, "output_length": 29} for name in "aba"]
    records, warnings = run(turns)
    assert (column(records, "cached_tokens"), warnings) == ([0, 0, 128], [])
    assert "no two prompts share a prefix" in run(turns[:2])[1][0]


def test_a_bad_folder_or_session_gets_a_message_about_sessions(run, tmp_path):
    with pytest.raises(KvbusError, match=r"has no `\.json` files"):
        run(tmp_path)
    with pytest.raises(KvbusError, match=r"at `t` 2 has no `in`.*Each of a session's `requests`"):
        run([{"requests": [{"t": 0, "in": 64, "hash_ids": [1]}, {"t": 2, "input": 64, "hash_ids": [1]}]}])


def test_a_quiet_trace_in_seconds_since_1970_gets_a_message(run):
    assert "give --time-unit s" in run([row(1_790_000_000 + 60 * n, [1]) for n in range(3)])[1][0]
    assert run([row(1_790_000_000_000 + 60_000 * n, [1]) for n in range(3)])[1] == []


def test_a_session_with_timestamps_still_gives_whole_prompts(run):
    records, _ = run([row(0, [1], session_id="s"), row(900, [1, 2], session_id="s")])
    assert column(records, "prompt_tokens") == [512, 1024]


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 128)])
def test_a_folder_of_agent_sessions_with_subagents(run, tmp_path, scope, shared):
    def request(t, ids):
        return {"t": t, "type": "s", "in": 64 * len(ids) + 9, "out": 5, "hash_ids": ids}

    subagent = {"type": "subagent", "t": 4, "requests": [request(1, [8, 9])]}
    sessions = {"a": [request(0, [1, 2]), subagent, request(6.5, [1, 2, 3])], "b": [request(9, [1, 2])]}
    for name, requests in sessions.items():
        text = json.dumps({"block_size": 64, "hash_id_scope": scope, "requests": requests}, indent=2)
        (tmp_path / f"{name}.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    records, _ = run(tmp_path)
    assert column(records, "sent_ms") == [0, 5000, 6500, 9000]
    assert column(records, "cached_tokens") == [0, 0, 128, shared]


@pytest.mark.parametrize(("recorded", "reused"), [(32, 32), (64, 64)])
def test_the_routers_trace_reuses_an_answer_only_as_far_as_the_engine_did(run, recorded, reused):
    rows = [row(0, [1, 2], 49, 16, hash_tokens=16), row(9000, [*range(1, 8)], 1, 16, hash_tokens=16)]
    rows[1]["cached_tokens"] = recorded
    assert run(rows)[0][1]["cached_tokens"] == reused


def test_times_that_may_be_seconds_get_a_message_until_the_unit_is_given(run):
    rows = [row(n / 2, [0, n + 1]) for n in range(40)]
    assert "give --time-unit s" in run(rows)[1][0]
    assert run(rows, time_unit="ms")[1] == []
    records, warnings = run(rows, time_unit="s")
    assert (records[-1]["arrival_ms"], warnings) == (19_500, [])


def test_a_trace_with_no_prefixes_gets_a_message(run):
    assert "no two prompts share a prefix" in run([row(0, [1]), row(1000, [2])])[1][0]
    with pytest.raises(KvbusError, match="nothing says which prompts share a prefix"):
        run([{"timestamp": 0, "input_length": 5, "output_length": 5}])


def test_four_routers_need_each_others_bookings(play):
    def ttft(**routers):
        return play(traffic__speedup=8, **routers).summary["ttft_mean_ms"]

    alone, blind = ttft(), ttft(routers__count=4, routers__exchange=False)
    assert ttft(routers__count=4) - alone < (blind - alone) / 2
