"""Which Pods are engines, and how they are asked for."""

import sys

import pytest

from kvbus.base.errors import KvbusError
from kvbus.bridge.config import ROLE_LABEL, PodQuery, load
from kvbus.bridge.fleet.pods import Pod, PodSet
from kvbus.tools.recordings.record import choose


def pod(ready=True, uid="1", ip="10.0.0.1", **fields):
    return Pod(uid, "llm-0", ip, ready, **fields)


def engines(*pods, ports=(8000,), label=ROLE_LABEL):
    known = PodSet()
    known.replace(pods, ports)
    return list(known.engines(label, "aggregated"))


def test_a_pod_joins_when_ready_and_is_then_only_drained_until_it_ends():
    known = PodSet()
    known.replace([], (8000,))
    for state, drained in [
        (pod(ready=False), []),
        (pod(), [False]),
        (pod(ready=False), [True]),
        (pod(), [False]),
        (pod(terminating=True), [True]),
        (pod(ready=False, terminating=True), [True]),
        (pod(ready=False, ip=""), []),
    ]:
        known.update(state)
        assert [engine.drained for engine in known.engines(ROLE_LABEL, "aggregated")] == drained, state


def test_a_listing_keeps_a_pod_that_has_joined_but_not_its_unready_successor():
    known = PodSet()
    for listed, count in [(pod(), 1), (pod(ready=False), 1), (pod(ready=False, uid="2"), 0)]:
        known.replace([listed], (8000,))
        assert len(list(known.engines(ROLE_LABEL, "aggregated"))) == count


@pytest.mark.parametrize(
    ("value", "role"),
    [
        ("prefill", "prefill"),
        ("encode-prefill", "prefill"),
        ("Decode", "decode"),
        ("prefill-decode", "aggregated"),
        ("encode-prefill-decode", "aggregated"),
        ("both", "aggregated"),
        ("", "aggregated"),
    ],
)
def test_the_role_comes_from_the_label(value, role):
    assert [engine.role for engine in engines(pod(labels={ROLE_LABEL: value}))] == [role]


def test_the_label_can_be_another_or_none():
    labelled = pod(labels={ROLE_LABEL: "decode", "stage": "prefill"})
    assert [engines(labelled, label=label)[0].role for label in ("stage", "")] == ["prefill", "aggregated"]


def test_a_pod_of_another_role_is_left_out_with_one_warning(caplog):
    assert not engines(*(pod(uid=uid, labels={ROLE_LABEL: "encode"}) for uid in "12"))
    assert caplog.text.count("llm-d.ai/role=encode") == 1


@pytest.mark.parametrize(("active", "expected"), [("8002, 8000,9", [(8000, 0), (8002, 2)]), ("", [])])
def test_an_annotation_narrows_the_ports(active, expected):
    narrowed = pod(annotations={"inference.networking.k8s.io/active-ports": active})
    assert [(each.port, each.position) for each in engines(narrowed, ports=(8000, 8001, 8002))] == expected


@pytest.mark.parametrize(
    ("argument", "query"),
    [
        ("pool:llm", PodQuery(pool="llm")),
        ("Pool:LLM, Namespace=serving,events=5557", PodQuery(pool="llm", namespace="serving")),
        ("pods:app=llm,model=big:8000", PodQuery(selector="app=llm,model=big", ports=(8000,))),
        ("pods:app in (a,b),!old:1,port=2", PodQuery(selector="app in (a,b),!old", ports=(1, 2))),
    ],
)
def test_an_argument_can_name_a_pool_or_a_selector(argument, query):
    [entry] = load(None, [f"vllm={argument}"]).instances
    assert (entry.pods, entry.model) == (query, None)


def test_two_pools_may_have_the_same_event_ports():
    assert len(load(None, [f"vllm=pool:{name},events=5557" for name in "ab"]).instances) == 2


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("pods:app=llm", "pods:SELECTOR:PORT"),
        ("pods:app=llm:70000", "`port`"),
        ("pods: :8000", "give a label selector"),
        ("pool:", "pool:NAME"),
        ("pool:serving/llm", "`pool` is not a name"),
        ("pool:llm,namespace=*", "`namespace` is not a name"),
        ("pool:llm,port=8000", "its own selector and ports"),
        ("pool:llm,follow_dns=true", "stand for many engines"),
        ("pool:llm,events=tcp://gpu:5557", "give only their ports"),
        ("pool:llm,events=5557,replay=tcp://gpu:5558", "give only their ports"),
        ("pool:llm,events=5557,replay=5557", "is used twice"),
        ("http://gpu:8000,namespace=serving", "are for Kubernetes"),
        ("http://gpu,pods=app=llm", "`port` is missing"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(argument, words):
    with pytest.raises(KvbusError, match=words):
        load(None, [f"vllm={argument}"])


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightkube", None)
    with pytest.raises(KvbusError, match=r"pip install '\.\[kubernetes\]'"):
        load(None, ["vllm=pool:llm"])


def test_a_recording_is_not_of_a_pool():
    with pytest.raises(KvbusError, match="give that Pod's URL"):
        choose(load(None, ["vllm=pool:llm"]).instances, None)
