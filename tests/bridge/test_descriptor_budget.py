"""A bridge that runs out of descriptors survives, or explains how many it needs."""

import resource

from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.processes import toml
from harness.waiting import until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, batch, stored, worker


def test_a_bridge_that_is_out_of_descriptors_reaches_its_engine_afterwards(processes, bus, index):
    with ZmqEngine() as old:
        bridge = processes.bridge(bus, worker(old, replay=True))
        until(lambda: [each.state for each in index.workers().values()] == ["live"])
        limits = resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    bridge.wait_for_log("may open only 3")
    with ZmqEngine(old.events, old.replay, history=[batch(stored([1], A))]):
        resource.prlimit(bridge.pid, resource.RLIMIT_NOFILE, limits)
        until(lambda: index.match(A + END, MODEL))


def test_a_bridge_says_how_many_descriptors_it_needs(tmp_path):
    tables = [
        {"name": f"w{n}", "engine": "vllm", "model": MODEL, "events": f"ipc://{tmp_path}/{n}"}
        for n in range(50)
    ]
    (path := tmp_path / "kvbus.toml").write_text(toml({"bus": free_endpoint()}, tables))
    done = run_kvbus(
        "bridge", "--config", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    )
    assert done.returncode == 2
    assert "needs 282 file descriptors for its 50 engines" in done.stderr
