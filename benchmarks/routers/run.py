"""One router, one new fleet and one workload. This runs in a network namespace of its own."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.routers import client, workloads
from benchmarks.routers.setups import Setup
from benchmarks.routers.shape import HTTP_PORT, ROUTER_PORT, WORKERS
from harness.client import fetch
from harness.network import require_isolation
from harness.processes import Processes, unwind_on_sigterm

_START_PATIENCE = 240  # seconds, as several runs start at once
_SUBSCRIBING = 3  # seconds for which the peers are left to subscribe to events, which nothing shows
_GREETING = workloads.Turn(wait=0, session="greeting", pieces=(-1,), tokens=8, output=2)
_DYNAMO_VARIABLES = {
    "DYN_LOG": "error,request_span=error",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_RUNTIME_NUM_WORKER_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def _workers_in_use(setup: Setup) -> int:
    listing = fetch(f"http://127.0.0.1:{ROUTER_PORT}/{'health' if setup.is_dynamo else 'workers'}").json
    if setup.is_dynamo:
        return sum(each["endpoint"] == "generate" for each in listing.get("instances", ()))
    if setup.is_kvbus:
        return sum(worker["state"] == "live" for worker in listing.values())
    return sum(worker["is_healthy"] for worker in listing["workers"])


def _answers(setup: Setup) -> bool:
    return "end" in asyncio.run(client.play([[_GREETING]], seconds=1, sends_ids=setup.is_dynamo))[0]


def _write_model(folder: Path) -> None:
    """Dynamo needs a tokenizer to turn the engines' random tokens into text."""
    words = {"type": "WordLevel", "vocab": {f"t{n}": n for n in range(4096)}, "unk_token": "t0"}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 131072}
    files = {
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": words,
        },
        "config": config | {"eos_token_id": 1, "bos_token_id": 2, "vocab_size": 4096},
        "tokenizer_config": {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def main(run: dict, folder: Path, scratch: Path) -> None:
    """Write the run, with its records, to `records.json` in the folder."""
    require_isolation()
    unwind_on_sigterm()
    setup = Setup(run["router"])
    clients = workloads.clients(run["workload"], run["load"], run["seed"], run["seconds"], run["trace"])
    own_folders = dict.fromkeys(("HF_HOME", "XDG_STATE_HOME"), str(scratch))
    variables = _DYNAMO_VARIABLES | own_folders | {"DYN_FILE_KV": str(scratch / "discovery")}
    _write_model(scratch / "model")
    with Processes(folder) as processes:
        fleet = processes.launch("fleet", *setup.fleet_command(scratch / "model"), env=variables)
        if not setup.is_dynamo:
            fleet.wait_for_port(HTTP_PORT + WORKERS - 1, _START_PATIENCE)
        router = processes.launch("router", *setup.router_command(), env=variables)
        router.wait_until(lambda: _workers_in_use(setup) == WORKERS and _answers(setup), _START_PATIENCE)
        time.sleep(_SUBSCRIBING)
        run["records"] = asyncio.run(client.play(clients, run["seconds"], sends_ids=setup.is_dynamo))
        if setup.is_kvbus:
            (folder / "metrics.txt").write_text(fetch(f"http://127.0.0.1:{ROUTER_PORT}/metrics").raw)
    (folder / "records.json").write_text(json.dumps(run))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main(json.loads(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
