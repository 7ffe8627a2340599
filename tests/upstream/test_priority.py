"""Each engine's own spelling of a priority is as its source has it."""

import math

import pytest
from multidict import CIMultiDict

from kvbus.http.errors import InvalidRequest
from kvbus.upstream import priority


def read(body, engines, headers=(), assigned=None, highest=math.inf):
    return priority.read(body, CIMultiDict(headers), engines, assigned, highest)


@pytest.mark.parametrize(
    ("engine", "urgent", "usual"), [("vllm", -3, 0), ("sglang", 3, 0), ("trtllm", 0.65, 0.5)]
)
def test_a_client_writes_it_as_its_engine_does_and_it_is_changed_only_above_the_tenants_highest(
    engine, urgent, usual
):
    body = {"priority": urgent}
    free, capped = read(body, [engine]), read(body, [engine], highest=0)
    assert (free.level, free.fields_for(engine, "chat", body)) == (3, {})
    assert (capped.level, capped.fields_for(engine, "other", body)) == (0, {"priority": usual})


def test_in_a_mixed_fleet_the_highest_goes_first_and_each_engine_gets_its_own_form():
    engines, body = ["vllm", "sglang", "trtllm"], {"priority": 40}
    found = read(body, engines)
    assert [found.fields_for(engine, "chat", body)["priority"] for engine in engines] == [-40, 40, 1]


def test_vllms_header_wins_is_capped_too_and_is_the_only_way_on_messages():
    both = read({"priority": 5}, ["vllm"], {"x-vllm-priority": "-9"}, highest=2)
    assert both.headers_for("vllm", "chat") == {"X-Vllm-Priority": "-2"}
    assert both.fields_for("vllm", "chat", {"priority": 5}) == {"priority": -2}
    assigned = read({}, ["vllm"], assigned=4)
    assert assigned.headers_for("vllm", "messages") == {"X-Vllm-Priority": "-4"}
    assert not assigned.fields_for("vllm", "messages", {})


@pytest.mark.parametrize("value", ["high", "nan", [1], 10**400])
def test_a_priority_that_is_no_number_is_refused(value):
    with pytest.raises(InvalidRequest, match="must be a number"):
        read({"priority": value}, ["vllm"])
