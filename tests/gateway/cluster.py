"""A real Kubernetes control plane with RBAC and no node. It needs a network namespace of its own."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import yaml
from lightkube import Client, KubeConfig
from router.live.processes import start, wait_for

from support.manual import ROOT

HOST = "10.1.0.1"  # this namespace's address on the Pods' network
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
    """Its one namespace enforces the `restricted` Pod Security level. `folder` gets the state and the logs."""

    def __init__(self, stack, folder):
        assert not run("ip", "link", "show", "up"), (
            "this changes the network, so run it through its make target"
        )
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self._stack = folder, stack
        self.ca_file, self._token = folder / "certs/apiserver.crt", secrets.token_hex()
        for step in (
            "link set lo up",
            "link add pods type bridge",
            f"address add {HOST}/16 dev pods",
            "link set pods up",
        ):
            run("ip", *step.split())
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
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--cert-dir={folder}/certs",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
        )

        def is_ready():
            assert self.api_server.poll() is None, f"the API server ended; see {folder}"
            ask = [PROGRAMS / "kubectl", "get", "--raw", "/readyz"]
            return subprocess.run(ask, capture_output=True).returncode == 0

        wait_for(is_ready)

    def kubectl(self, *arguments, stdin=None):
        return run(PROGRAMS / "kubectl", f"--cache-dir={self.folder}/cache", *arguments, stdin=stdin)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def helm(self, verb, release, *options):
        chart = () if verb == "uninstall" else (ROOT / "deploy/helm/kvbus",)
        return run(ROOT / "build/helm/bin/helm", verb, release, *chart, *options)

    def _start(self, program, *arguments):
        return start(self._stack, self.folder / f"{program}.log", PROGRAMS / program, *arguments)

    def _write_kubeconfig(self):
        server = {"server": f"https://{HOST}:6443", "certificate-authority": str(self.ca_file)}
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
