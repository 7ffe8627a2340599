"""A real Kubernetes control plane with RBAC and no node. It needs a network namespace of its own."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import yaml
from lightkube import Client, KubeConfig

from harness import ROOT
from harness.network import OWN_ADDRESS, open_network

NAMESPACE = "serving"
PROGRAMS = ROOT / "build/kubernetes/bin"
_CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,serviceaccount,garbagecollector,disruption"


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    # A workload that breaks the namespace's Pod Security level is only warned of; its Pods are what is refused.
    assert "PodSecurity" not in done.stderr, done.stderr
    return done.stdout


class Cluster:
    """Its one namespace enforces the `restricted` Pod Security level. Its state goes beside the logs."""

    def __init__(self, processes):
        open_network()
        self._processes = processes
        self.folder = folder = processes.folder
        self.ca_file, self._token = folder / "certs/apiserver.crt", secrets.token_hex()
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        os.environ["KUBECONFIG"] = str(self._write_kubeconfig())
        self._start("etcd", f"--data-dir={folder}/etcd")
        self.start_api_server()
        options = "--leader-elect=false", "--secure-port=0", f"--controllers={_CONTROLLERS}"
        self._start("kube-controller-manager", f"--kubeconfig={folder}/kubeconfig", *options)
        self.client = Client(KubeConfig.from_file(folder / "kubeconfig"))
        self.kubectl("create", "namespace", NAMESPACE)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", NAMESPACE, *levels)
        self.kubectl("apply", "-f", Path(__file__).with_name("pool-crd.yaml"))
        self.kubectl("wait", "--for=condition=established", "crd", "--all")

    def start_api_server(self):
        folder = self.folder
        self.api_server = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--watch-cache=false",  # it needs progress reports, which etcd 3.4 does not give
            f"--bind-address={OWN_ADDRESS}",
            f"--advertise-address={OWN_ADDRESS}",
            f"--cert-dir={folder}/certs",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
        )
        ask = [PROGRAMS / "kubectl", "get", "--raw", "/readyz"]
        self.api_server.wait_until(lambda: subprocess.run(ask, capture_output=True).returncode == 0, 900)

    def kubectl(self, *arguments, stdin=None):
        return run(PROGRAMS / "kubectl", f"--cache-dir={self.folder}/cache", *arguments, stdin=stdin)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def secret(self, name, key):
        """One value of a Secret, read as the docs say."""
        template = f'{{{{index .data "{key}" | base64decode}}}}'
        return self.kubectl("get", "secret", name, "-o", f"go-template={template}")

    def helm(self, verb, release, *options):
        chart = () if verb == "uninstall" else (ROOT / "deploy/helm/kvbus",)
        return run(ROOT / "build/helm/bin/helm", verb, release, *chart, *options)

    def _start(self, program, *arguments):
        return self._processes.launch(program, PROGRAMS / program, *arguments)

    def _write_kubeconfig(self):
        server = {"server": f"https://{OWN_ADDRESS}:6443", "certificate-authority": str(self.ca_file)}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": NAMESPACE}}
            ],
        }
        (path := self.folder / "kubeconfig").touch(0o600)
        path.write_text(json.dumps(config))
        return path
