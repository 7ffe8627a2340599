"""A picker that learns of an InferencePool, its rewrites, its objectives and its Pods only through a bridge on NATS."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from harness.nats import NatsServer
from harness.waiting import until
from support.api_server import ApiServer
from support.kubernetes import KubernetesServer, model_rewrite, objective, pod, pool
from support.picker import Picker, Stream
from support.rig import MODEL

DUPLEX = "FULL_DUPLEX_STREAMED"


@pytest.fixture(scope="module")
def cluster(shared_processes, tmp_path_factory, nats_program):
    with ExitStack() as stack:
        api = stack.enter_context(KubernetesServer(tmp_path_factory.mktemp("cluster")))
        engine = stack.enter_context(ApiServer(adapters=["sql"]))
        bus = stack.enter_context(NatsServer(nats_program)).address
        api.put(pool("llm", [engine.port], app="llm"))
        api.put(pod("a"))
        api.put(model_rewrite("canary", "llm", (["split"], {MODEL: 1, "sql": 1}), (["tuned"], {"sql": 1})))
        api.put(objective("live", "llm", 10))
        api.put(objective("foreign", "another-pool", 20))
        env = {"KUBECONFIG": str(api.kubeconfig)}
        shared_processes.start(
            "bridge", "--bus", bus, "vllm=pool:llm", "vllm=pods:app=none:1,model=never", env=env
        )
        picker = Picker(shared_processes, "--plaintext", bus=bus).wait_for(1)
        channel = stack.enter_context(grpc.insecure_channel(picker.address))
        found = SimpleNamespace(api=api, picker=picker, channel=channel)
        until(lambda: not pick(found, "tuned").status)
        yield found


def pick(cluster, model, headers=None):
    with Stream(cluster.channel) as asked:
        return asked.post({"model": model, "prompt": "hello"}, headers=headers)


def test_a_rule_splits_requests_between_its_targets(cluster):
    assert {pick(cluster, "split").json["model"] for _ in range(30)} == {MODEL, "sql"}
    assert (pick(cluster, MODEL).json["model"], pick(cluster, "unnamed").status) == (MODEL, 404)


@pytest.mark.parametrize("header", ["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"])
def test_a_header_comes_before_the_rules(cluster, header):
    assert pick(cluster, "tuned", {header: MODEL}).json["model"] == MODEL


@pytest.mark.parametrize("header", ["x-llm-d-inference-objective", "x-gateway-inference-objective"])
def test_an_objective_sets_the_priority_and_a_client_cannot(cluster, header):
    def sent(name, **fields):
        with Stream(cluster.channel) as asked:
            return asked.post(
                {"model": "tuned", "prompt": "hello", **fields}, headers={header: name}
            ).json.get("priority")

    until(lambda: sent("live") == -10)  # vLLM serves the lowest first
    assert (sent("foreign"), sent("unknown", priority=-50), sent("live", priority=-50)) == (None, 0, -10)


def test_the_response_has_the_clients_name_for_the_model_however_it_is_cut(cluster):
    whole = json.dumps({"model": "sql", "text": '"model": "sql"'}).encode()
    with Stream(cluster.channel, response_mode=DUPLEX) as asked:
        asked.post({"model": "tuned", "prompt": "hello"})
        assert "content-length" in asked.respond(headers={"content-length": str(len(whole))}).removed
        received = b""
        for at in range(0, len(whole), 3):
            asked.send(response_body={"body": whole[at : at + 3], "end_of_stream": at + 3 >= len(whole)})
            received += asked.reply().response_body.response.body_mutation.streamed_response.body
    assert json.loads(received) == {"model": "tuned", "text": '"model": "sql"'}


def test_a_model_that_a_table_names_gets_503_before_its_first_pod(cluster):
    assert pick(cluster, "never").status == 503
    assert cluster.picker.metric("unserved_requests", model="never") == 1


def test_the_last_pod_to_leave_is_not_picked_and_its_requests_count_as_demand(cluster):
    cluster.api.put(pod("a", labels={"app": "kept-for-debugging"}))  # its engine goes on answering
    # The worker is never merely unheard, in which state it would still be picked.
    until(lambda: "live" not in [each["state"] for each in cluster.picker.workers().values()])
    assert cluster.picker.workers() == {}
    assert [pick(cluster, name).status for name in (MODEL, "tuned", f"{MODEL}:other")] == [503] * 3
    assert cluster.picker.metric("unserved_requests", model=MODEL) == 3
    assert cluster.picker.get("/ready").status == 200
    cluster.api.put(pod("a"))
    until(lambda: not pick(cluster, MODEL).status)
