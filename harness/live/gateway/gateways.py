"""Real Envoy in both of the ways that gateways wire it, with this module as its control plane."""

import json

from support.envoy import Envoy, config

WIRINGS = ("original_dst", "override_host")


class Gateways:
    """Give `follow` to the Node, so that Envoy learns of the pool's Pods and the picker's endpoints.

    Attributes:
        envoys: The Envoy of each wiring.
    """

    def __init__(self, stack, folder):
        self._folder, self._sent = folder, {}
        for name in ("picker", "engines"):
            self._send_endpoints(name, [], 0)
        # As in llm-d, the first sends response bodies to the picker. The second leaves them off.
        by_header = config([], response_body_mode="FULL_DUPLEX_STREAMED")
        self._make_dynamic(by_header, "picker")
        by_policy = config([], pool=["127.0.0.1:1"])
        # With no health checks, only Kubernetes says that a picker is leaving. A retry would hide a wrong pick.
        del self._make_dynamic(by_policy, "picker")["health_checks"]
        self._make_dynamic(by_policy, "engines")
        [listener] = by_policy["static_resources"]["listeners"]
        routes = listener["filter_chains"][0]["filters"][0]["typed_config"]["route_config"]
        del routes["virtual_hosts"][0]["routes"][0]["route"]["retry_policy"]
        self.envoys = {}
        for wiring, whole in zip(WIRINGS, (by_header, by_policy), strict=True):
            self.envoys[wiring] = Envoy(whole | {"node": {"id": wiring, "cluster": "gateway"}}, folder)
            stack.push(self.envoys[wiring])

    def follow(self, node):
        self._send_endpoints("picker", node.services.get("kvbus-picker", []), 9002)
        self._send_endpoints("engines", [pod.status.podIP for pod in node.ready("llama")], 8000)

    def _make_dynamic(self, whole, name):
        [cluster] = [each for each in whole["static_resources"]["clusters"] if each["name"] == name]
        del cluster["load_assignment"]
        source = {"path_config_source": {"path": str(self._folder / f"{name}.json")}}
        cluster |= {"type": "EDS", "eds_cluster_config": {"eds_config": source}}
        return cluster

    def _send_endpoints(self, cluster, ips, port):
        if self._sent.get(cluster) == ips:
            return
        self._sent[cluster] = ips
        members = [
            {"endpoint": {"address": {"socket_address": {"address": ip, "port_value": port}}}} for ip in ips
        ]
        assignment = {
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": cluster,
            "endpoints": [{"lb_endpoints": members}],
        }
        (new := self._folder / "endpoints.new").write_text(json.dumps({"resources": [assignment]}))
        new.rename(self._folder / f"{cluster}.json")  # Envoy notices only a move
