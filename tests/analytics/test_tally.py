from kvbus.analytics.causes.account import UNCOUNTED, Account, Change
from kvbus.analytics.report import OTHERS
from kvbus.analytics.tally import Tally


def test_a_long_run_with_many_tenants_stays_small_and_loses_no_token():
    tally = Tally(start=0)
    for n in range(3000):
        change = Change("message", n, offset=0, earlier_tokens=n)
        account = Account("usage", n + 5, 5, 5, {"changed_prompt": n}, change=change)
        tally.add(account, at=n * 60, model="m", worker="w", tenant=f"tenant {n}")
    tally.add(UNCOUNTED, at=0, model="m", worker="w", tenant=None)
    report = tally.report(end=0, capacities={})
    assert len(report.tenants) == 1001 > len(report.history) > len(report.changes)
    assert (report.tenants[OTHERS].requests, report.uncounted_requests) == (2000, 1)
    for parts in (report.tenants.values(), report.history, report.workers.values()):
        assert sum(part.prompt_tokens for part in parts) == report.prompt_tokens == sum(range(5, 3005))
    assert report.changes[0].message == 2999


def test_the_queue_says_who_waited_and_why():
    tally = Tally(start=0)
    for seconds, reason, tenant in ((1, "busy", "red"), (3, "cache_space", "red"), (2, "busy", None)):
        tally.add_wait(seconds, reason, tenant)
    queue = tally.report(end=0, capacities={}).queue
    assert (queue.seconds, queue.longest_seconds, queue.reasons) == (6, 3, {"busy": 2, "cache_space": 1})
    assert {name: waits.requests for name, waits in queue.tenants.items()} == {"red": 2}
