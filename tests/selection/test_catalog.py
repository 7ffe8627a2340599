import math

import pytest

from kvbus.base.plugins import Plugins
from kvbus.base.settings import convert
from kvbus.plugin import KvbusError, hookimpl
from kvbus.selection import Policy, Request, Selector, Settings, Worker, catalog, make_policy


class Favourite(Policy):
    name = "favourite"
    worker: str = "a"

    def costs(self, candidates):
        return [float(c.worker.name != self.worker) for c in candidates]


class Clash(Favourite):
    name = "kv"


class Idle(Policy):
    name = "idle"


def with_policy(given):
    made = Plugins()
    made.register(type("Plugin", (), {"kvbus_policy": hookimpl(lambda self: given)})(), "toy", "toy 1.0")
    return catalog.policy_catalog(made)


def test_a_plugin_can_add_only_a_policy(monkeypatch):
    monkeypatch.setattr(catalog, "installed_policies", lambda: with_policy(Favourite))
    selector = Selector(make_policy("Favourite", {"worker": "b"}))
    selector.set_workers(map(Worker, "abc"))
    assert {selector.select(Request("r", 1), 0).worker for _ in range(3)} == {"b"}


@pytest.mark.parametrize(
    ("given", "words"),
    [(Favourite(), "not an instance"), (Clash, "already has the name kv"), (Idle, "define `Idle.costs`")],
)
def test_a_bad_policy_is_refused(given, words):
    made = with_policy(given)
    assert not made.added
    assert words in made.refused["toy"]


def test_unknown_names_and_unused_settings_are_refused():
    with pytest.raises(KvbusError, match="did you mean `round_robin`"):
        make_policy("roundrobin")
    with pytest.raises(KvbusError, match="policy `round_robin`: unknown key `overlap_credit`"):
        make_policy("round_robin", {"overlap_credit": 2})
    with pytest.raises(KvbusError, match="needs a load threshold"):
        convert({"queue": "first_come"}, Settings, "selection")
    with pytest.raises(KvbusError, match="needs an order"):
        convert({"busy_requests": 3}, Settings, "selection")


@pytest.mark.parametrize(
    "bad", [{"hash_tokens": 0}, {"temperature": -1}, {"queue": "fifo", "busy_requests": 1}]
)
def test_settings_that_are_built_directly_are_checked(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}`"):
        Settings(**bad)


def test_an_infinite_cost_is_never_sampled():
    class Never(Policy):
        def costs(self, candidates):
            return [0.0, 1.0, math.inf]

    selector = Selector(Never(), Settings(temperature=1), seed=1)
    selector.set_workers(map(Worker, "abc"))
    assert {selector.select(Request("r", 1), 0).worker for _ in range(50)} == {"a", "b"}
