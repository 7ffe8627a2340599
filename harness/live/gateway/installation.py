"""An InferencePool that runs, and then the steps of docs/guides/gateway.md that make kvbus its picker."""

import json

import kvbus
from harness.live.gateway.cluster import Cluster
from harness.live.gateway.gateways import Gateways
from harness.live.gateway.node import Node
from harness.live.gateway.workloads import POOL
from harness.waiting import until


class Installation:
    def __init__(self, stack, processes, engines):
        self.cluster = cluster = Cluster(processes)
        gateways = Gateways(stack, processes.folder)
        self.envoys = gateways.envoys
        self.node = Node(stack, cluster, gateways.follow)
        cluster.apply(engines, POOL)
        until(lambda: len(self.node.ready("llama")) == engines["spec"]["replicas"], timeout=900)

        cluster.helm("install", "kvbus", "--set", "pool.name=llama", "--set", "picker.enabled=true")
        self._wait_for_rollout("deployment/kvbus-picker")
        patch = {"spec": {"endpointPickerRef": {"name": "kvbus-picker", "port": {"number": 9002}}}}
        cluster.kubectl("patch", "inferencepool", "llama", "--type", "merge", "--patch", json.dumps(patch))
        self.wait_until_settled()

    def roll(self, workload):
        """Replace each Pod of a Deployment or StatefulSet, and wait until the old ones have ended."""
        app = workload.partition("/")[2]
        old = {pod.metadata.uid for pod in self.node.ready(app)}
        assert old
        self.cluster.kubectl("rollout", "restart", workload)
        self._wait_for_rollout(workload)
        until(lambda: self.node.faults or not old & {pod.metadata.uid for pod in self.node.pods}, timeout=900)
        self.wait_until_settled()

    def wait_until_settled(self):
        """Until Envoy has both pickers, and the bus has just the Pods that are Ready, each of them live."""
        for envoy in self.envoys.values():
            envoy.wait_for_pickers(2)
        until(lambda: self.node.ready("kvbus-bridge"), timeout=60)
        [bridge] = self.node.ready("kvbus-bridge")
        secret = self.cluster.secret("kvbus-hash", "secret")
        expected = {f"{pod.metadata.name}:8000": "live" for pod in self.node.ready("llama")}
        with kvbus.connect(f"tcp://{bridge.status.podIP}:7600", secret=secret.encode()) as index:
            until(
                lambda: {name: each.state for name, each in index.workers().items()} == expected, timeout=60
            )

    def _wait_for_rollout(self, workload):
        self.cluster.kubectl("rollout", "status", workload, "--timeout=300s")
