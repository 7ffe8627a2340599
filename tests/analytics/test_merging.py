import msgspec

from kvbus.analytics.merging import merge
from kvbus.analytics.report import (
    CurvePoint,
    Period,
    PromptChange,
    Queue,
    Report,
    Totals,
    Waits,
    WorkerLoad,
    WorkerState,
    WorkerTotals,
)


def report_of(tenant, *, prompt, cached, end, period, state):
    point = CurvePoint(
        scale=1, capacity_tokens=500, prompt_tokens=prompt, cached_tokens=cached, hit_rate=cached / prompt
    )
    counts = {"requests": 1, "prompt_tokens": prompt, "cached_tokens": cached}
    totals = counts | {"misses": {"evicted": prompt - cached}, "curve": [point]}
    status = WorkerState(
        model="m", role="aggregated", state=state, accuracy="exact", load=WorkerLoad(requests=2)
    )
    waits = {"requests": 1, "seconds": period, "longest_seconds": period, "reasons": {"busy": 1}}
    report = Report(
        **totals,
        start=end - 5,
        end=end,
        capacity_tokens=500,
        models={"m": Totals(**totals)},
        workers={"w": WorkerTotals(**totals, status=status)},
        tenants={tenant: Totals(**totals)},
        period_seconds=period,
        history=[Period(start=end // period * period, **counts)],
        changes=[PromptChange(model="m", part="tools", offset=end, requests=1, tokens=7)],
        queue=Queue(**waits, waiting=3, tenants={tenant: Waits(**waits)}),
        notes=["The same note."],
    )
    return msgspec.json.decode(msgspec.json.encode(report), type=Report)


def test_two_routers_counts_add_up_and_their_fleet_counts_once():
    later = report_of("a", prompt=100, cached=80, end=103, period=1, state="down")
    earlier = report_of("b", prompt=300, cached=20, end=101, period=4, state="live")
    both = merge([later, earlier])
    for totals in (both, both.models["m"], both.workers["w"]):
        assert (totals.requests, totals.prompt_tokens, totals.cached_tokens) == (2, 400, 100)
        assert totals.misses["evicted"] == sum(totals.misses.values()) == 300
        assert [(point.capacity_tokens, point.hit_rate) for point in totals.curve] == [(500, 0.25)]
    assert (both.routers, both.start, both.end, both.capacity_tokens) == (2, 96, 103, 500)
    assert {name: totals.prompt_tokens for name, totals in both.tenants.items()} == {"a": 100, "b": 300}
    assert (both.workers["w"].status.state, both.workers["w"].status.load.requests) == ("down", 4)
    assert both.history == [Period(start=100, requests=2, prompt_tokens=400, cached_tokens=100)]
    assert both.changes == [PromptChange(model="m", part="tools", offset=101, requests=2, tokens=14)]
    assert (both.queue.waiting, both.queue.seconds, both.queue.longest_seconds) == (6, 5, 4)
    assert both.queue.reasons == {"busy": 2}
    assert both.notes == ["The same note."]
