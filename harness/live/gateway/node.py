"""Stands in for a scheduler, a kubelet and the cluster's DNS.

Each Pod's container runs as a process of this machine, with its own network and mount namespaces. It gets the
arguments, variables, ConfigMaps, Secrets and service account of its spec, and its readiness probe, preStop hook and
grace period are honoured. Its image, resources, security context and liveness probe are ignored.
"""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
import httpx2
from lightkube import ApiError
from lightkube.resources.core_v1 import ConfigMap, Pod, Secret
from lightkube.resources.discovery_v1 import EndpointSlice
from lightkube.types import PatchType

from harness import ROOT
from harness.client import fetch
from harness.live.gateway.cluster import NAMESPACE, run
from harness.network import OWN_ADDRESS, Host
from harness.processes import Processes

_INTERVAL = 0.25  # seconds between looks at the API server, and between probes
_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


class Node:
    """`on_pass` is called after each look at the Pods.

    Attributes:
        pods: The Pods as last listed.
        services: The addresses of each Service's ready endpoints.
        faults: What went wrong in any Pod, such as a process that ended by itself.
    """

    def __init__(self, stack, cluster, on_pass=lambda node: None):
        self.pods, self.services, self.faults = [], {}, []
        self._cluster, self._on_pass = cluster, on_pass
        self._running = {}
        self._stopping = threading.Event()
        cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
        self._hosts = cluster.folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        stack.callback(self._stop)

    def ready(self, app):
        """The Pods with this `app` label that are Ready and not terminating."""
        assert not self.faults, self.faults
        return [
            pod
            for pod in self.pods
            if pod.metadata.labels["app"] == app
            and not pod.metadata.deletionTimestamp
            and any((each.type, each.status) == ("Ready", "True") for each in pod.status.conditions or ())
        ]

    def _stop(self):
        self._stopping.set()
        self._thread.join()
        for each in self._running.values():
            each.join()

    def _run(self):
        while not self._stopping.wait(_INTERVAL):
            try:
                with suppress(httpx2.HTTPError):  # the API server may be down on purpose
                    self._look()
            except Exception as error:
                self.faults.append(repr(error))
                raise

    def _look(self):
        client = self._cluster.client
        self.pods = list(client.list(Pod))
        for pod in self.pods:
            if pod.metadata.uid not in self._running:
                running = _RunningPod(self._cluster, pod, len(self._running), self._stopping, self.faults)
                self._running[pod.metadata.uid] = running
                running.start()
            if pod.metadata.deletionTimestamp:
                self._running[pod.metadata.uid].terminating.set()
        services = {}
        for piece in client.list(EndpointSlice):
            ready = [each.addresses[0] for each in piece.endpoints or () if each.conditions.ready]
            services.setdefault(piece.metadata.labels["kubernetes.io/service-name"], []).extend(ready)
        if services != self.services:
            self.services = services
            lines = ["127.0.0.1 localhost", *(f"{ip} {name}" for name, ips in services.items() for ip in ips)]
            # Each Pod has this very file mounted, so it cannot be replaced, and it must never be seen empty.
            with self._hosts.open("r+") as file:
                file.write("\n".join(lines).ljust(4095) + "\n")
        self._on_pass(self)


class _RunningPod(threading.Thread):
    def __init__(self, cluster, pod, number, stopping, faults):
        super().__init__()
        self.terminating = threading.Event()
        self._cluster = cluster
        self._pod = pod
        self._stopping = stopping
        self._faults = faults
        self._pod_name = pod.metadata.name
        [self._container] = pod.spec.containers
        self._folder = cluster.folder / f"{number}-{self._pod_name}"

    def run(self):
        try:
            with Processes(self._folder) as processes:
                self._live(processes)
            if not self._stopping.is_set():
                self._cluster.client.delete(Pod, self._pod_name, grace_period=0)
        except Exception as error:
            self._faults.append(f"{self._pod_name}: {error!r}; see {self._folder}")

    def _live(self, processes):
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": self._pod_name},
            "target": {"name": "node"},
        }
        self._cluster.kubectl("create", "-f", "-", stdin=json.dumps(binding))
        host = Host(processes)
        self._ip = host.address
        self._mount_files(host)
        process = processes.launch("container", *host.prefix, *self._command())
        ready = None
        while not self.terminating.is_set():
            if self._stopping.wait(_INTERVAL):
                return
            assert process.poll() is None, "its process ended"
            if (now_ready := self._probe(self._container.readinessProbe)) != ready:
                with suppress(httpx2.TransportError, ApiError):
                    self._report(now_ready)
                    ready = now_ready
        deadline = time.monotonic() + self._pod.spec.terminationGracePeriodSeconds
        if self._container.lifecycle:
            run(*self._container.lifecycle.preStop.exec.command)
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        assert process.returncode == 0, f"after SIGTERM its status is {process.returncode}"

    def _mount_files(self, host):
        steps = [f"mount --bind {self._cluster.folder}/hosts /etc/hosts && mount -t tmpfs none /run"]
        if self._pod.spec.automountServiceAccountToken is not False:
            token = self._cluster.kubectl("create", "token", self._pod.spec.serviceAccountName)
            (self._folder / "token").write_text(token.strip())
            steps.append(f"mkdir -p {_ACCOUNT} && printf {NAMESPACE} > {_ACCOUNT}/namespace")
            steps.append(f"mv token {_ACCOUNT} && cp {self._cluster.ca_file} {_ACCOUNT}/ca.crt")
        host.run(" && ".join(steps))

    def _command(self):
        container, client = self._container, self._cluster.client
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": ROOT / "tests",
            "HOME": self._folder,
            "KUBERNETES_SERVICE_HOST": OWN_ADDRESS,
            "KUBERNETES_SERVICE_PORT": 6443,
        }
        for each in container.env or ():
            variables[each.name] = each.value
            if each.valueFrom:
                source = each.valueFrom.secretKeyRef
                variables[each.name] = base64.b64decode(
                    client.get(Secret, source.name).data[source.key]
                ).decode()
        words = [*(container.command or ["kvbus"]), *(container.args or ())]
        files = {volume.name: self._files_of(volume) for volume in self._pod.spec.volumes or ()}
        # A mount point would have to be made on this machine, so the arguments are given the Pod's folder.
        for mount in (each for each in container.volumeMounts or () if files.get(each.name)):
            for name, text in files[mount.name].items():
                (self._folder / name).write_text(text)
            words = [word.replace(mount.mountPath, str(self._folder)) for word in words]
        return ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), *words]

    def _files_of(self, volume):
        client = self._cluster.client
        if volume.secret:
            data = client.get(Secret, volume.secret.secretName).data
            return {item.path: base64.b64decode(data[item.key]).decode() for item in volume.secret.items}
        return client.get(ConfigMap, volume.configMap.name).data if volume.configMap else {}

    def _probe(self, probe):
        with suppress(OSError, grpc.RpcError):
            if probe.grpc:
                return _is_serving(f"{self._ip}:{probe.grpc.port}", probe.grpc.service)
            ports = {each.name: each.containerPort for each in self._container.ports or ()}
            fetch(
                f"http://{self._ip}:{ports.get(probe.httpGet.port, probe.httpGet.port)}{probe.httpGet.path}"
            )
            return True
        return False

    def _report(self, ready):
        status = {
            "phase": "Running",
            "podIP": self._ip,
            "podIPs": [{"ip": self._ip}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        self._cluster.client.patch(Pod.Status, self._pod_name, {"status": status}, patch_type=PatchType.MERGE)


def _is_serving(address, service):
    """grpc.health.v1 by hand: the request's first field is the service, and the reply's is 1 for SERVING."""
    with grpc.insecure_channel(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        return check(bytes([0x0A, len(service)]) + service.encode(), timeout=10) == b"\x08\x01"
