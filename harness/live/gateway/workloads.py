"""The engines' Deployment and their InferencePool, as an operator has them before kvbus."""

import sys

from harness.engines.vllm import CPU_VARIABLES, serve_command

POOL = {
    "apiVersion": "inference.networking.k8s.io/v1",
    "kind": "InferencePool",
    "metadata": {"name": "llama"},
    "spec": {
        "selector": {"matchLabels": {"app": "llama"}},
        "targetPorts": [{"number": 8000}],
        "endpointPickerRef": {"name": "another-picker", "port": {"number": 9002}},
    },
}


def stand_in_engines(replicas):
    return _deployment(replicas, [sys.executable, "-m", "harness.live.gateway.engine"], {})


def vllm_engines(replicas):
    return _deployment(replicas, serve_command("smol", blocks=64), CPU_VARIABLES)


def _deployment(replicas, command, variables):
    container = {
        "name": "engine",
        "image": "engine",
        "command": command,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "3"]}}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    labels = {"app": "llama", "llm-d.ai/role": "prefill-decode"}
    pod = {
        "metadata": {"labels": labels},
        "spec": {"automountServiceAccountToken": False, "containers": [container]},
    }
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "llama"}}, "template": pod}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llama"}, "spec": spec}
