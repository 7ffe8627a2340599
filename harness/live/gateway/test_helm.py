"""Installs the chart on a real API server, in a `restricted` namespace, and runs its routers."""

import asyncio
import json
from contextlib import ExitStack, aclosing
from urllib.error import HTTPError

import pytest
import yaml

from harness import ROOT
from harness.client import fetch
from harness.live.gateway.cluster import NAMESPACE, PROGRAMS, Cluster, run
from harness.live.gateway.node import Node
from harness.live.gateway.workloads import POOL, stand_in_engines
from harness.waiting import START_PATIENCE, until
from kvbus.base.errors import KvbusError
from kvbus.bridge.fleet.kubernetes_api import KubernetesApi
from kvbus.bridge.fleet.kubernetes_objects import PODS

ROUTERS = "--set=router.enabled=true,bridge.enabled=false,secret.apiKeysKey="
BY_URL = '--set-json=bridge.workers=[{"engine": "vllm", "url": "http://engines:8000"}]'


@pytest.fixture(scope="module")
def cluster(shared_processes):
    return Cluster(shared_processes)


def may(cluster, verb, resource, account="all-bridge", namespace=NAMESPACE):
    user = f"--as=system:serviceaccount:{NAMESPACE}:{account}"
    try:
        return cluster.kubectl("auth", "can-i", verb, resource, user, "--namespace", namespace) == "yes\n"
    except AssertionError as error:
        assert str(error).rstrip().endswith(": no"), error
        return False


def policy(cluster, name):
    return json.loads(cluster.kubectl("get", "networkpolicy", name, "-o", "json"))["spec"]


def test_every_part_installs_and_its_pods_are_admitted(cluster):
    cluster.kubectl("create", "namespace", "elsewhere")
    workers = [{"engine": "vllm", "pods": "app=far", "port": 8000, "namespace": "elsewhere"}]
    values = "pool.name=new,pool.create=true,pool.matchLabels.app=new,picker.enabled=true,router.enabled=true"
    options = "--set", values, "--set-json", f"bridge.workers={json.dumps(workers)}"
    cluster.helm("install", "all", *options)
    until(lambda: len(cluster.kubectl("get", "pods", "-o", "name").split()) == 5, "5 Pods", START_PATIENCE)
    assert "all-picker" in cluster.kubectl("get", "inferencepool", "new", "-o", "yaml")

    assert may(cluster, "watch", "inferencepools/new")
    assert may(cluster, "list", "pods", namespace="elsewhere")
    assert not may(cluster, "list", "pods", namespace="default")
    assert not may(cluster, "list", "pods", account="default")
    for verb, resource in (("list", "inferencepools"), ("get", "secrets"), ("delete", "pods")):
        assert not may(cluster, verb, resource)

    def secrets():
        return [cluster.secret("all-hash", key) for key in ("secret", "token", "api-keys")]

    assert [len(each) for each in set(secrets())] == [48] * 3
    cluster.kubectl(
        "patch", "secret", "all-hash", "--patch", json.dumps({"stringData": {"api-keys": "a\nb"}})
    )
    before = secrets()
    own_token = '--set-json=router.env=[{"name": "KVBUS_ROUTER_TOKEN", "value": "own"}]'
    cluster.helm("upgrade", "all", *options, own_token, "--set", "bridge.settings.load_interval=2")
    assert secrets() == before
    assert policy(cluster, "all-engines-0")["podSelector"] == {"matchLabels": {"app": "new"}}
    cluster.helm("uninstall", "all")
    until(lambda: not cluster.kubectl("get", "pods", "-o", "name"), "no Pod", START_PATIENCE)


def test_the_policies_select_the_engines_and_open_nothing_that_was_closed(cluster):
    service = {"selector": {"app": "behind"}, "clusterIP": "None"}
    cluster.apply(
        POOL, {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "engines"}, "spec": service}
    )
    workers = [
        {"engine": "vllm", "pods": "a in (b, c),!d,e==f,g!=h", "port": [8000, 8001], "events": 6000},
        {"engine": "vllm", "url": "http://engines:8000", "follow_dns": True},
    ]
    options = "--set=pool.name=llama,picker.enabled=true", f"--set-json=bridge.workers={json.dumps(workers)}"
    cluster.helm("install", "net", *options, "--set=networkPolicy.enabled=false")
    with pytest.raises(AssertionError, match=r"set networkPolicy\.gatewayNamespace"):
        cluster.helm("upgrade", "net", *options)
    options += ("--set=networkPolicy.gatewayNamespace=edge",)
    cluster.helm("upgrade", "net", *options)
    pool, pods, behind = (policy(cluster, f"net-engines-{number}") for number in range(3))
    assert pool["podSelector"] == POOL["spec"]["selector"]
    assert behind["podSelector"] == {"matchLabels": service["selector"]}
    assert pods["podSelector"]["matchLabels"] == {"e": "f"}
    assert [tuple(each.values()) for each in pods["podSelector"]["matchExpressions"]] == [
        ("a", "In", ["b", "c"]),
        ("d", "DoesNotExist"),
        ("g", "NotIn", ["h"]),
    ]
    ranges = [(each["port"], each["endPort"]) for each in pods["ingress"][1]["ports"] if "endPort" in each]
    assert ranges == [(1, 5556), (5600, 5999), (6002, 65535)]

    deny_all = {"metadata": {"name": "deny-all"}, "spec": {"podSelector": {}}}
    cluster.apply({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", **deny_all})
    with pytest.raises(AssertionError, match="would open what it closes"):
        cluster.helm("upgrade", "net", *options)
    cluster.helm("upgrade", "net", *options, "--set=networkPolicy.enginesIsolated=true")
    assert all("from" in rule for rule in policy(cluster, "net-engines-0")["ingress"])
    cluster.helm("uninstall", "net")
    cluster.kubectl("delete", "networkpolicy/deny-all", "service/engines", "inferencepool/llama")
    until(lambda: not cluster.kubectl("get", "pods", "-o", "name"), "no Pod", START_PATIENCE)


def rendered(*options):
    """What `helm template` makes of the chart, with no cluster to look in."""
    text = run(ROOT / "build/helm/bin/helm", "template", "a", ROOT / "deploy/helm/kvbus", *options)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@pytest.mark.parametrize(("args", "has_keys"), [("[]", False), ('["--api-keys", "/own"]', True)])
def test_routers_have_both_keys_and_a_token_or_admit_only_the_gateway(args, has_keys):
    objects = rendered(ROUTERS, f"--set-json=router.args={args}")
    [container] = objects["Deployment", "a-router"]["spec"]["template"]["spec"]["containers"]
    assert ("KVBUS_ROUTER_TOKEN" in [each["name"] for each in container["env"]]) == has_keys
    assert (("NetworkPolicy", "a-router") in objects) != has_keys


@pytest.mark.parametrize("engines", [BY_URL, "--set=pool.name=llama"])
def test_engines_that_are_not_found_are_not_left_open(engines):
    with pytest.raises(AssertionError, match="event ports would stay open"):
        rendered(engines)
    policy = rendered(engines, "--set=networkPolicy.enginePods=team=llm")["NetworkPolicy", "a-engines-0"]
    assert policy["spec"]["podSelector"]["matchLabels"] == {"team": "llm"}
    assert ("NetworkPolicy", "a-engines-0") not in rendered(engines, "--set=networkPolicy.enginePods=none")


def test_labels_stay_text_whatever_set_makes_of_them():
    labels = "pool.matchLabels.serving=true,pool.matchLabels.size=70,picker.nodeSelector.gpu=false"
    objects = rendered(f"--set=pool.name=a,pool.create=true,picker.enabled=true,{labels}")
    selector = {"matchLabels": {"serving": "true", "size": "70"}}
    assert objects["InferencePool", "a"]["spec"]["selector"] == selector
    assert objects["NetworkPolicy", "a-engines-0"]["spec"]["podSelector"] == selector
    assert objects["Deployment", "a-picker"]["spec"]["template"]["spec"]["nodeSelector"] == {"gpu": "false"}


def test_the_namespace_does_refuse_other_pods(cluster):
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.kubectl("run", "plain", "--image=engine")


@pytest.mark.parametrize("name", ["central", "picker", "router", "sidecar"])
def test_a_plain_manifest_is_accepted(cluster, name):
    namespace = "default" if name == "sidecar" else NAMESPACE  # its example of an engine is not `restricted`
    cluster.kubectl(
        "apply",
        "--namespace",
        namespace,
        "--dry-run=server",
        "--validate=strict",
        "-f",
        ROOT / f"deploy/kubernetes/{name}.yaml",
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("picker.enabled=true", "set pool.name or bridge.workers"),
        ("pool.name=a,bridge.replicas=2", "never have two bridges"),
        ("pool.name=a,sidecar.enabled=true", "would have two bridges"),
        ("pool.name=a,pool.create=true", "set pool.name, pool.matchLabels"),
        ("pool.name=a,piker.enabled=true", "'piker' not allowed"),
        ("pool.name=a,picker.graceSecond=5", "'graceSecond' not allowed"),
        ("pool.name=a,pool.namespace=b", "'namespace' not allowed"),
        ("pool.name=a,picker.graceSeconds=2m", "/picker/graceSeconds.*want integer"),
        ("pool.name=a,router.graceSeconds=0", "/router/graceSeconds.*minimum"),
        ("pool.name=a,bridge.storage=4GB", "/bridge/storage.*does not match"),
        ("pool.name=a,networkPolicy.eventPorts.first=6000", "`first` is above its `last`"),
        ("pool.name=a,image.tag=1", "/image.*want string"),
        ("pool.name=a,secret.tokenKey=", "/secret/tokenKey.*minLength"),
        ("pool.name=a,picker.enabled=true,networkPolicy=null", "use --reset-then-reuse-values"),
    ],
)
def test_values_that_cannot_work_are_refused(cluster, values, words):
    with pytest.raises(AssertionError, match=words):
        cluster.helm("template", "bad", "--set", values)


def test_the_real_server_expires_a_watch_and_refuses_a_selector_as_the_stand_in_does(cluster):
    async def scenario():
        async with aclosing(KubernetesApi(None)) as api, asyncio.timeout(START_PATIENCE):
            llama = {"labelSelector": "app=llama"}
            version = await api.list(PODS, llama, print)
            for name in ("one", "two", "three"):
                cluster.kubectl("create", "configmap", name)
            run(PROGRAMS / "etcdctl", "compact", int(version) + 3)
            await api.watch(PODS, llama, version, print)  # it returns only after "410 Gone"
            with pytest.raises(KvbusError, match="refuses the selector"):
                await api.list(PODS, {"labelSelector": "app in llama"}, print)

    asyncio.run(scenario())


def test_two_routers_serve_the_pods_of_a_selector(cluster):
    workers = [{"engine": "vllm", "pods": "app in (llama,other),!old", "port": 8000}]
    with ExitStack() as stack:
        node = Node(stack, cluster)
        cluster.apply(stand_in_engines(2))
        cluster.helm(
            "install",
            "kvbus",
            "--set=router.enabled=true",
            f"--set-json=bridge.workers={json.dumps(workers)}",
        )
        until(
            lambda: len(node.ready("kvbus-router")) == len(node.ready("llama")) == 2, "Pods", START_PATIENCE
        )
        expected = {f"{pod.metadata.name}:8000": "live" for pod in node.ready("llama")}
        operator = {"X-Kvbus-Token": cluster.secret("kvbus-hash", "token")}
        client = {"Authorization": f"Bearer {cluster.secret('kvbus-hash', 'api-keys')}"}

        def states(url):
            return {
                name: each["state"] for name, each in fetch(f"{url}/workers", headers=operator).json.items()
            }

        for router in node.ready("kvbus-router"):
            url = f"http://{router.status.podIP}:8090"
            until(lambda url=url: states(url) == expected)
            assert fetch(f"{url}/v1/models", headers=client).json["data"]
            for path, headers in (("/v1/models", {}), ("/workers", {}), ("/workers", client)):
                with pytest.raises(HTTPError, match="401"):
                    fetch(url + path, headers=headers)
