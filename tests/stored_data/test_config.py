"""A release's bridge configs still load, and each key still does what it did."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from string import Template
from urllib.request import urlopen

import pytest

import kvbus
from harness.nats import NatsServer
from harness.ports import free_ports
from harness.processes import kvbus as run_kvbus
from harness.waiting import PATIENCE, caught_up, until
from stored_data.folders import FIRST, HOME
from support import sglang, trtllm
from support.certificates import self_signed, server_context
from support.engines import CannedServer, ZmqEngine
from support.kubernetes import KubernetesServer, pod, pool
from support.vllm import END, A, B, C, batch, stored


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Those that the configs name. They are made afresh, so that no key is kept in the repository."""
    monkeypatch.chdir(tmp_path)
    texts = {"secret": "a secret\n", "api-key": "a key\n", "login": "user:password"}
    for name, text in (texts | {"scopes.toml": 'salts = ["tenant-b"]'}).items():
        Path(name).write_text(text)
    self_signed(tmp_path, "IP:127.0.0.1")


def start_until_ready(processes, template, **words):
    port = free_ports()
    Path("kvbus.toml").write_text(Template(template.read_text()).substitute(words, metrics=port))
    bridge = processes.start("bridge", "--config", "kvbus.toml")
    bridge.wait_until(lambda: urlopen(f"http://127.0.0.1:{port}/ready", timeout=PATIENCE).status == 200)
    return bridge


def test_a_released_zmq_config_means_the_same(processes, bus):
    for name in ("bridge", "consumers/router"):
        assert run_kvbus("keygen", name).returncode == 0
    access = kvbus.Access(curve_key="consumers/router.key_secret", curve_bridge="bridge.key")
    tls = server_context("certificate.pem", "key.pem")
    first = free_ports(4)
    ports = [f"tcp://127.0.0.1:{first + step}" for step in range(4)]

    with ExitStack() as stack:
        enter = stack.enter_context
        found = enter(ZmqEngine(history=[batch(stored([1], A))]))
        source = {"endpoint": found.events.replace("127.0.0.1", "*"), "replay_endpoint": found.replay}
        routes = {
            "/v1/models": {"data": [{"id": "own-name"}]},
            "/version": {"version": "0.35.0"},
            "/kv_event_sources": {"0": source},
        }
        server = enter(CannedServer(routes, api_key="a key", tls=tls))
        # Both ranks spoke before the bridge started, so only replay can give their blocks.
        enter(ZmqEngine(ports[0], ports[2], history=[batch(stored([1, 2, 3], A + B + C))]))
        enter(ZmqEngine(ports[1], ports[3], history=[batch(["BlockStored", [1], None, A, 16, 3], rank=1)]))
        bound = enter(ZmqEngine(connect=True, topic=b"kv"))
        polled = enter(trtllm.TrtllmServer(trtllm.V2))
        polled.send(trtllm.V2.created(), trtllm.V2.stored(B, adapter=7, salt="tenant-b"))
        bridge = start_until_ready(
            processes,
            FIRST / "bridge-zmq.toml",
            bus=bus,
            url=server.url,
            ranked_events=ports[0],
            ranked_replay=ports[2],
            bound_events=bound.events,
            polled_port=polled.port,
        )
        bound.wait_for_subscriber()
        bound.send([b"kv-of-another", bytes(8), batch(sglang.stored(A))])
        bound.publish(batch(sglang.stored(C)))

        index = enter(kvbus.connect(bus, secret="a secret", access=access))
        batches = {"discovered": 1, "ranked/0": 1, "ranked/1": 1, "bound": 1, "pool@127.0.0.1": 2}
        status = {name: caught_up(index, name, count) for name, count in batches.items()}
        assert index.workers().keys() == batches.keys()
        one = status["discovered"]
        assert (one.url, one.role, one.instance_id) == ("http://engine.invalid:8000", "prefill", 7)
        assert (one.model, one.aliases) == ("org/model", ("own-name",))
        assert (status["bound"].role, status["bound"].accuracy) == ("decode", "at_most")  # for its window

        # `max_blocks` leaves rank 0 with two of its three blocks.
        assert index.match(A + B + C + END, "org/model") == {"discovered": 16, "ranked/0": 32}
        assert index.match(A + END, "org/model", adapter="sql") == {"ranked/1": 16}
        assert [index.match(tokens + END, "org/other") for tokens in (A, C)] == [{}, {"bound": 16}]
        assert index.match(B + END, "org/other", adapter="sql", salt="tenant-b") == {"pool@127.0.0.1": 16}
        bridge.terminate()
        assert bridge.wait(PATIENCE) == 0
    assert len(list(Path("state").glob("*.checkpoint"))) == len(batches)


def test_a_released_nats_config_logs_in_with_a_password_and_a_certificate(processes, nats_program):
    flags = "--user user --pass password --tlsverify"
    flags += " --tlscert certificate.pem --tlskey key.pem --tlscacert certificate.pem"
    with NatsServer(nats_program, *flags.split()) as server:
        # A bridge is ready only while its NATS server admits it.
        bridge = start_until_ready(processes, FIRST / "bridge-nats.toml", bus=server.address)
        bridge.terminate()
        assert bridge.wait(PATIENCE) == 0


def test_the_keys_that_455d372_added_and_its_prompts_file_mean_the_same(
    processes, tmp_path, monkeypatch, bus
):
    for name in ("bridge", "consumers/router", "operators/ana"):
        assert run_kvbus("keygen", name).returncode == 0
    shutil.copy(HOME / "455d372/prompts.jsonl", ".")
    access = kvbus.Access(curve_key="consumers/router.key_secret", curve_bridge="bridge.key")

    with ExitStack() as stack:
        enter = stack.enter_context
        ranks = [enter(ZmqEngine(history=[batch(stored([1], A), rank=rank)])) for rank in range(2)]
        late = enter(ZmqEngine(history=[batch(), batch()], keep=1))
        in_pod = enter(ZmqEngine(history=[batch(stored([1], B))]))
        server = enter(
            CannedServer({"/v1/models": {"data": [{"id": "org/pods"}]}, "/version": {"version": "0.35.0"}})
        )
        port = server.port
        cluster = enter(KubernetesServer(tmp_path))
        monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
        cluster.put(pod("one", labels={"app": "llm", "stage": "prefill"}))
        cluster.put(pool("empty", [port], app="absent"))
        bridge = start_until_ready(
            processes,
            HOME / "455d372/bridge.toml",
            bus=bus,
            events=[rank.events for rank in ranks],
            replay=[rank.replay for rank in ranks],
            late_events=late.events,
            late_replay=late.replay,
            pod_port=port,
            pod_events=in_pod.events.rpartition(":")[2],
            pod_replay=in_pod.replay.rpartition(":")[2],
        )
        index = enter(kvbus.connect(bus, access=access))
        assert caught_up(index, f"one.serving:{port}", 1).role == "prefill"
        until(lambda: index.match(A + END, "org/model") == {"ranked/0": 16, "ranked/1": 16})

        # The bridge missed the store of A and B, which it can place only because the prompts file has them.
        bridge.wait_for_log("late: 1 hot prompts are known")
        late.publish(batch(sglang.stored(A + B + C, start=2)))
        until(lambda: index.match(A + B + C + END, "org/late") == {"late": 48})

        def reset_as(role):
            keys = {"KVBUS_CURVE_KEY": f"{role}.key_secret", "KVBUS_CURVE_BRIDGE": "bridge.key"}
            return run_kvbus("reset", "ranked", "--bus", bus, env=os.environ | keys).returncode

        assert (reset_as("consumers/router"), reset_as("operators/ana")) == (2, 0)
