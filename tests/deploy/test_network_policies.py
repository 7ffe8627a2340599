"""Who the manifests' NetworkPolicies let in, by a naive reading of Kubernetes' rules."""

import pytest
import yaml

from support.manual import ROOT

ENGINE = {"app": "vllm", "kvbus/bridge": "true"}
BRIDGE = {"app": "kvbus-bridge"}
PICKER = {"app": "kvbus-picker"}
GATEWAY = {"gateway.networking.k8s.io/gateway-name": "inference"}
STRANGER = {"app": "other"}
EVENT_PORTS = [5557, 5558, 5564]
TRANSFER_PORTS = [
    5600,
    8998,
    40000,
]  # NIXL's side channel, SGLang's bootstrap server, and one that is picked at random


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] in ("Exists", "In") for each in expressions)
    has_keys = all(
        each["key"] in labels and (each["operator"] == "Exists" or labels[each["key"]] in each["values"])
        for each in expressions
    )
    return has_keys and selector.get("matchLabels", {}).items() <= labels.items()


def reached(manifest, source, target, ports):
    """Those of the TCP ports that a Pod of the same namespace can reach."""
    objects = yaml.safe_load_all((ROOT / f"deploy/kubernetes/{manifest}.yaml").read_text())
    specs = [each["spec"] for each in objects if each["kind"] == "NetworkPolicy"]
    [spec] = [each for each in specs if selects(each["podSelector"], target)]
    assert spec["policyTypes"] == ["Ingress"]
    ranges = [
        range(each["port"], each.get("endPort", each["port"]) + 1)
        for rule in spec["ingress"]
        if "from" not in rule or any(selects(peer["podSelector"], source) for peer in rule["from"])
        for each in rule.get("ports", [{"port": 1, "endPort": 65535}])
        if each.get("protocol", "TCP") == "TCP"
    ]
    return [port for port in ports if any(port in each for each in ranges)]


@pytest.mark.parametrize("manifest", ["picker", "sidecar"])
def test_the_event_ports_are_closed_and_the_engines_still_work(manifest):
    for source in (STRANGER, GATEWAY, PICKER, ENGINE):
        assert reached(manifest, source, ENGINE, [8000, *EVENT_PORTS]) == [8000]
    assert reached(manifest, ENGINE, ENGINE, TRANSFER_PORTS) == TRANSFER_PORTS


def test_the_bridge_reaches_the_events():
    assert reached("picker", BRIDGE, ENGINE, [8000, *EVENT_PORTS]) == [8000, *EVENT_PORTS]


def test_only_a_gateway_may_ask_the_picker():
    assert reached("picker", GATEWAY, PICKER, [9002]) == [9002]
    assert reached("picker", STRANGER, PICKER, [9002, 9003, 9090]) == [9003, 9090]


def test_the_port_of_a_polled_engine_is_closed_to_strangers():
    engine = {"app": "trtllm"}
    assert reached("central", STRANGER, engine, [8000, *EVENT_PORTS]) == []
    for source in (BRIDGE, {"app": "kvbus-router"}, PICKER, GATEWAY, engine):
        assert reached("central", source, engine, [8000]) == [8000]
