"""The engines' Deployment and their InferencePool, as an operator has them before kvbus."""

import json
import sys

from router.live.processes import VLLM_VARIABLES

from support.rig import MODEL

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
    return _deployment(replicas, [sys.executable, "-m", "gateway.engine"], {})


def vllm_engines(replicas, program, weights):
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events |= {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
    options = (
        f"--served-model-name {MODEL} --dtype float32 --enforce-eager --block-size 32 --max-model-len 1024 "
        "--num-gpu-blocks-override 64 --max-num-batched-tokens 1024 --enable-prompt-tokens-details"
    )
    command = [str(program), "serve", weights, *options.split(), "--kv-events-config", json.dumps(events)]
    return _deployment(replicas, command, VLLM_VARIABLES)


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
