"""Engines that are found as Pods, through a stand-in API server."""

import asyncio
import random
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

import kvbus
from harness.processes import kvbus as run_kvbus
from harness.processes import toml
from harness.waiting import until, until_async
from kvbus.bridge.checkpoints.command_store import CommandStore
from kvbus.bridge.checkpoints.feed_store import FeedStore
from kvbus.bridge.config import load
from kvbus.bridge.engines.instance import BridgeResources
from kvbus.bridge.fleet import backoff, fleet_discovery, kubernetes, kubernetes_api
from kvbus.bridge.fleet.reconciler import Reconciler
from kvbus.tools.pipeline import Pipeline
from kvbus.upstream.engine_http import open_http_client
from support.kubernetes import TOKEN, KubernetesServer, model_rewrite, pod, pool
from support.rig import MODEL
from support.router import Router, finish
from support.serving import Server


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(backoff, "_SHORTEST_PAUSE", 0.005)
    monkeypatch.setattr(backoff, "_LONGEST_PAUSE", 0.02)
    with KubernetesServer(tmp_path) as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        yield server


@pytest.fixture
def engine():
    with Server() as server:
        yield server


class Following:
    """Watches as a bridge does. `states` has the wanted names at each change that it was told of."""

    def follow(self, *arguments, path=None):
        def on_change(changes=None):
            known = (
                self.wanted | changes if changes is not None else {w.name: w for w in self.discovery.wanted()}
            )
            self.wanted = {name: config for name, config in known.items() if config}
            if changes != {}:
                self.states.append(sorted(self.wanted))

        self.wanted = {}
        self.discovery, self.states = fleet_discovery(load(path, arguments)), [None]
        self.watching = asyncio.create_task(self.discovery.watch(on_change))

    async def has(self, *names):
        await until_async(lambda: self.states[-1] == list(names))


@pytest.fixture
async def fleet(api):
    yield (following := Following())
    following.watching.cancel()
    with suppress(asyncio.CancelledError):
        await following.watching


def looked_up(*arguments):
    discovery = fleet_discovery(load(None, arguments))
    asyncio.run(discovery.refresh())
    return discovery


async def test_pods_come_and_go_with_the_selector(api, fleet):
    fleet.follow("vllm=pods:app=llm:8000")
    api.put(pod("a"))
    api.put(pod("loading", ready=False))
    api.put(pod("other", labels={"app": "web"}))
    await fleet.has("a:8000")
    api.put(pod("loading"))
    await fleet.has("a:8000", "loading:8000")
    api.put(pod("loading", phase="Failed"))
    await fleet.has("a:8000")
    api.delete(pod("a"))
    await fleet.has()
    assert api.listings == 1


async def test_after_410_gone_it_lists_again_and_notices_a_deletion_that_it_missed(api, fleet, caplog):
    fleet.follow("vllm=pods:app=llm:8000")
    api.put(pod("a"))
    api.put(pod("b"))
    await until_async(lambda: api.watches)
    api.delete(pod("a"), unseen=True)
    await fleet.has("b:8000")
    assert fleet.states[1:] == [["a:8000", "b:8000"], ["b:8000"]]
    assert not caplog.text


async def test_a_watch_is_renewed_from_where_it_was(api, fleet, monkeypatch):
    monkeypatch.setattr(kubernetes_api, "_LONGEST_WATCH", 0.2)
    fleet.follow("vllm=pods:app=llm:8000")
    await fleet.has()
    api.put(pod("a"))
    await fleet.has("a:8000")
    await until_async(lambda: api.watched_from[-1] == 1)
    api.put(pod("b"))
    await fleet.has("a:8000", "b:8000")
    assert (api.listings, len(fleet.states[1:])) == (1, 3)


async def test_a_quiet_watch_keeps_up_by_bookmarks(api, fleet, monkeypatch):
    monkeypatch.setattr(kubernetes_api, "_LONGEST_WATCH", 0.05)
    fleet.follow("vllm=pods:app=llm:8000")
    await fleet.has()
    api.put(pod("other", labels={"app": "web"}))
    await until_async(lambda: api.watched_from[-1:] == [1])
    assert (api.listings, fleet.states[1:]) == (1, [[]])


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that are wanted before the next request. None is really made."""
    wanted, after = [], backoff.Backoff.after
    monkeypatch.setattr(backoff, "_LONGEST_PAUSE", 5)
    monkeypatch.setattr(backoff.Backoff, "after", lambda *given: wanted.append(after(*given)) or 0)
    return wanted


async def test_watches_that_end_at_once_are_opened_ever_more_slowly(api, fleet, pauses, monkeypatch):
    monkeypatch.setattr(kubernetes_api, "_LONGEST_WATCH", 0)
    fleet.follow("vllm=pods:app=llm:8000")
    await until_async(lambda: len(pauses) > 12)
    assert pauses[:10] == sorted(pauses[:10])
    assert 4 <= pauses[12] <= 5


@pytest.mark.parametrize(
    ("status", "header", "seconds"),
    [(429, "8", 8), (503, "Fri, 01 Jan 2100 00:00:00 GMT", 300), (429, "soon", 0.005)],
)
async def test_retry_after_is_honoured(api, fleet, pauses, status, header, seconds):
    api.refusal, api.refusal_headers = status, {"Retry-After": header}
    fleet.follow("vllm=pool:llm")
    await until_async(lambda: pauses)
    assert pauses[0] == pytest.approx(seconds, abs=0.001)


async def test_an_event_of_one_pod_does_no_work_for_the_others(api, fleet, monkeypatch):
    for number in range(20):
        api.put(pod(f"p{number}"))
    fleet.follow("vllm=pods:app=llm:8000")
    await until_async(lambda: len(fleet.wanted) == 20)
    expanded, in_pod = set(), kubernetes._in_pod
    monkeypatch.setattr(kubernetes, "_in_pod", lambda *given: expanded.add(given[-1].pod) or in_pod(*given))
    api.put(pod("p1", annotations={"note": "new"}))
    api.put(pod("p2", terminating=True))
    api.put(pod("new"))
    api.delete(pod("p3"))
    await until_async(lambda: "p3:8000" not in fleet.wanted)
    assert expanded == {"p1", "p2", "p3", "new"}
    assert (fleet.wanted["p2:8000"].drained, "new:8000" in fleet.wanted) == (True, True)


async def test_single_changes_add_up_to_the_whole_fleet_as_pods_move_between_tables(api, fleet):
    fleet.follow("vllm=pods:app=a:8000", "vllm=pods:app=b:8000")
    await until_async(lambda: api.watches == 2)
    chance = random.Random(1)
    for _ in range(60):
        item = pod(chance.choice("pqrs"), ready=chance.random() < 0.8, labels={"app": chance.choice("abc")})
        (api.put if chance.random() < 0.8 else api.delete)(item)
    for app in "ab":
        api.put(pod(f"last-{app}", labels={"app": app}))
    await until_async(lambda: {"last-a:8000", "last-b:8000"} <= fleet.wanted.keys())
    assert fleet.wanted == {each.name: each for each in fleet.discovery.wanted()}
    assert len(fleet.wanted) > 2


async def test_a_pools_model_rewrites_are_followed_in_their_order(api, fleet):
    def rules():
        return [(rule.names, rule.targets) for each in fleet.discovery.pools() for rule in each.rewrites]

    api.put(pool("llm", [8000], app="llm"))
    api.put(
        model_rewrite("a", "llm", (["x", "y"], {"v1": 9, "v2": 1, "off": 0}), created="2026-02-01T00:00:00Z")
    )
    api.put(model_rewrite("other", "another", ([], {"no": 1})))
    fleet.follow("vllm=pool:llm")
    split = (("x", "y"), (("v1", 9), ("v2", 1)))
    await until_async(lambda: rules() == [split])
    api.put(older := model_rewrite("b", "llm", (["x"], {}), ([], {"any": None})))
    await until_async(lambda: rules() == [((), (("any", 1),)), split])
    api.delete(older)
    await until_async(lambda: rules() == [split])


async def test_pods_are_followed_even_if_the_rewrites_may_not_be_read(api, fleet, caplog):
    api.forbidden = "inferencemodelrewrites"
    api.put(pool("llm", [8000], app="llm"))
    api.put(pod("a"))
    fleet.follow("vllm=pool:llm")
    await fleet.has("a:8000")
    await until_async(fleet.discovery.pools)
    assert caplog.text.count("`list` and `watch` on inferencemodelrewrites.llm-d.ai") == 1


async def test_an_api_server_that_is_down_changes_nothing(api, fleet):
    fleet.follow("vllm=pool:llm")
    for item in (pool("llm", [8000], app="llm"), pod("a"), pod("b")):
        api.put(item)

    async def complains_of(words):
        await until_async(lambda: words in fleet.discovery.problems().get("pool:llm", ""))
        assert [each.name for each in fleet.discovery.wanted()] == ["a:8000", "b:8000"]

    await fleet.has("a:8000", "b:8000")
    api.go_down()
    api.delete(pod("a"))
    await complains_of("cannot reach")
    api.refusal = 503
    api.come_back()
    await complains_of("503")
    api.refusal = None
    await fleet.has("b:8000")
    assert not fleet.discovery.problems()
    assert fleet.states[1:] == [["a:8000", "b:8000"], ["b:8000"]]


async def test_it_follows_changes_to_the_pool(api, fleet, caplog):
    fleet.follow("vllm=pool:llm")
    for item in (pool("another", [1], app="llm"), pod("a"), pod("b", labels={"app": "llm", "size": "big"})):
        api.put(item)
    await fleet.has()
    assert "there is no InferencePool 'llm' in the namespace serving; create it" in caplog.text
    api.put(pool("llm", [8000], app="llm"))
    await fleet.has("a:8000", "b:8000")
    api.put(pool("llm", [8000, 8001], app="llm", size="big"))
    await fleet.has("b:8000", "b:8001")
    api.delete(pool("llm", []))
    await fleet.has()


async def test_editing_the_config_starts_and_ends_a_watch(api, fleet, tmp_path):
    (path := tmp_path / "kvbus.toml").write_text(toml({}, [{"engine": "vllm", "pods": "app=llm", "port": 1}]))
    fleet.follow(path=path)
    api.put(pod("a"))
    api.put(pod("b", labels={"app": "new"}))
    await fleet.has("a:1")
    await until_async(lambda: api.watches)
    path.write_text(toml({}, [{"engine": "vllm", "pods": "app=new", "port": 1, "name": "new"}]))
    await fleet.has("new@b:1")
    await until_async(lambda: len(api.watched_from) == 2 and api.watches == 1)


async def test_engines_stay_until_an_edited_table_has_been_listed():
    kept, edited = load(None, ["vllm=http://127.0.0.1:1", "vllm=http://127.0.0.1:2"]).instances
    discovery = SimpleNamespace(complete=True, wanted=lambda: [kept, edited])
    with open_http_client() as http:
        reconciler = Reconciler(
            discovery, BridgeResources(Pipeline().publisher, http, FeedStore(CommandStore(None)), 0)
        )
        counts = []
        for discovery.complete in (True, False, True):
            reconciler.start()
            counts.append(len(reconciler.instances))
            discovery.wanted = lambda: [kept]
        reconciler.close()
    assert counts == [2, 2, 1]


def test_each_port_of_a_pod_is_an_engine_with_its_own_addresses(api):
    api.put(pool("llm", [8000, 8001], app="llm"))
    api.put(pod("a", "fd00::7", labels={"app": "llm", "llm-d.ai/role": "prefill"}))
    settings = "url=https://me:secret@llm.test:1/x,events=5557,replay=5657,namespace=serving"
    _, second = looked_up(f"vllm=pool:llm,{settings}").wanted()
    assert (second.name, second.role, second.dns_name) == ("a.serving:8001", "prefill", "llm.test")
    assert second.url == "https://me:secret@[fd00::7]:8001/x"
    assert second.advertised_url == "https://[fd00::7]:8001/x"
    assert [(s.events, s.replay) for s in second.sources] == [
        ("tcp://[fd00::7]:5558", "tcp://[fd00::7]:5658")
    ]


@pytest.mark.parametrize(
    ("argument", "refusal", "words"),
    [
        (
            "pods:app=llm:1,namespace=other",
            None,
            "pods in the namespace other (403); give this account a Role",
        ),
        ("pool:llm", 403, "`list` and `watch` on inferencepools.inference.networking.k8s.io"),
        ("pool:llm", 404, "install its CRD"),
        ("pool:llm", 401, "does not accept the login"),
        ("pool:empty", None, "lacks `selector.matchLabels`"),
        ("pods:a b:1", 400, "refuses the selector (the server's words)"),
    ],
)
def test_a_refusal_gives_its_cause_and_remedy(api, argument, refusal, words):
    api.put(pool("empty", [8000]))
    api.refusal = refusal
    discovery = looked_up(f"vllm={argument}")
    [problem] = discovery.problems().values()
    assert words in problem
    assert not discovery.complete


def test_a_broken_kubeconfig_is_not_quoted(api):
    api.kubeconfig.write_text(f"token: {TOKEN}: [")
    [problem] = looked_up("vllm=pool:llm").problems().values()
    assert "no usable login" in problem
    assert TOKEN not in problem


def test_the_doctor_says_when_no_pod_is_ready(api):
    api.put(pod("a", ready=False))
    done = run_kvbus("doctor", "vllm=pods:app=llm:8000")
    assert (done.returncode, "none of its Pods is Ready" in done.stdout) == (1, True)


def test_a_bridge_without_pods_needs_no_extra():
    code = "import sys; sys.modules['lightkube'] = None; import kvbus.bridge.daemon"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_router_waits_for_the_pods_and_a_terminating_one_keeps_its_requests(
    api, engine, processes, request, bus
):
    request.addfinalizer((plain := Server()).stop)
    name, api.refusal = f"a:{engine.port}", 403
    api.put(pod("a"))
    router = Router(processes, f"vllm=pods:app=llm:{engine.port}", f"vllm={plain.url}", bus=bus)
    router.process.wait_for_log("(403)")
    assert (router.get("/ready").status, router.workers()) == (503, {})
    api.refusal = None
    until(lambda: router.get("/ready").status == 200)
    router.wait_for(2).post("/drain", worker=plain.name)

    engine.fault, body = "hold_midway", {"model": MODEL, "prompt": "x" * 40, "stream": True}
    with closing(router.send("POST", "/v1/completions", body)) as stream, kvbus.connect(bus) as index:
        router.wait_until_cached(body)
        api.put(pod("a", terminating=True))
        # Any other router learns of it from the bus, and the worker's cache is still known.
        until(lambda: name in index.workers() and index.workers()[name].drained)
        until(lambda: index.match(list(b"x" * 40), model=MODEL).get(name) == 32)
        until(lambda: router.workers()[name]["drained"])
        assert router.complete().status == 503
        engine.fault = None
        assert finish(stream).raw.endswith(b"data: [DONE]\n\n")

        api.put(pod("a"))
        until(lambda: router.complete().status == 200)
        api.delete(pod("a"))
        until(lambda: name not in index.workers())
    assert router.process.log.count(f"{name}: reading") == 1
