"""Bridges, consumers and operators can each do their own part on the bus, and no other."""

import asyncio
import os

import pytest
from zmq.auth import create_certificates

import kvbus
from harness.nats import NatsServer
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import until, until_async
from kvbus import Access, bus
from kvbus.bus.nats_link import NatsConnection
from kvbus.consumer.control import reset
from kvbus.stream import codec
from kvbus.stream.messages import Drain, Heartbeat, Outcome, Reset
from support.manual import ROOT
from support.rig import MODEL
from support.vllm import END, A, worker


@pytest.fixture
def server(nats_program, monkeypatch):
    """With the permissions that the manual recommends."""
    for role in ("bridge", "consumer", "operator"):
        monkeypatch.setenv(f"{role.upper()}_PASSWORD", f"secret_of_{role}")
    with NatsServer(nats_program, "-c", ROOT / "deploy/nats/permissions.conf") as running:
        yield lambda role: running.address.replace("//", f"//{role}:secret_of_{role}@")


class Listener:
    models = None

    def __init__(self):
        self.latest = {}  # by the type of message

    def receive(self, peer, payload):
        self.peer = peer
        self.latest |= {type(message): message for message in codec.decode(payload)}

    def gone(self, peer):
        pass


async def reset_as_a_consumer(address, access):
    """`kvbus reset` uses the operators' subject, but the specification allows the consumers' too."""
    return await ask_as_a_consumer(address, access, Reset("w", 0, 0, wants_outcome=True))


async def ask_as_a_consumer(address, access, message):
    transport = bus.follow(address, listener := Listener(), access)
    try:
        await until_async(lambda: Heartbeat in listener.latest)
        listener.peer.ask(codec.encode_one(message))
        return await until_async(lambda: listener.latest.get(Outcome))
    finally:
        await transport.close()


def test_on_nats_a_consumer_cannot_advertise_a_worker(server, warm_engine, processes):
    with kvbus.connect(server("consumer")) as index:
        intruder = processes.bridge(server("consumer"), worker(warm_engine, "intruder", replay=True))
        genuine = processes.bridge(server("bridge"), worker(warm_engine, replay=True))
        intruder.wait_for_log('for publish to "kvbus.stream.')
        until(lambda: index.match(A + END, MODEL) == {"w": 16})
        assert list(index.workers()) == ["w"]
        assert "for publish to" not in genuine.log
        assert not asyncio.run(reset_as_a_consumer(server("consumer"), Access())).error
        until(lambda: not index.match(A + END, MODEL))


@pytest.mark.anyio
@pytest.mark.parametrize("subject", ["_INBOX.>", "_INBOX.*.*.*", "_INBOX.operator.>"])
async def test_on_nats_a_user_cannot_read_the_inboxes_of_another(server, subject):
    connection = NatsConnection(server("consumer"), Access(), {subject: print}, lambda connected: None)
    try:
        await until_async(lambda: connection.denied)
        assert f'subscription to "{subject.lower()}"' in connection.problem.lower()
    finally:
        await connection.close()


def test_on_nats_resets_can_be_kept_to_operators(server, warm_engine, processes):
    processes.bridge(server("bridge"), worker(warm_engine, replay=True), reset_by="operators")
    with kvbus.connect(server("consumer")) as index:
        until(lambda: index.match(A + END, MODEL))
        assert "only from operators" in asyncio.run(reset_as_a_consumer(server("consumer"), Access())).error
        with pytest.raises(kvbus.KvbusError, match=r'for publish to "kvbus\.operate\.'):
            asyncio.run(reset(server("consumer"), Access(), "w", None))
        assert index.match(A + END, MODEL)
        assert run_kvbus("reset", "w", "--bus", server("operator")).returncode == 0
        until(lambda: not index.match(A + END, MODEL))


def test_on_nats_only_operators_can_drain_although_anyone_can_reset(server, warm_engine, processes):
    processes.bridge(server("bridge"), worker(warm_engine, replay=True))
    with kvbus.connect(server("consumer")) as index:
        until(lambda: index.match(A + END, MODEL))
        outcome = asyncio.run(ask_as_a_consumer(server("consumer"), Access(), Drain("w", 0, 0, True)))
        assert "only from operators" in outcome.error
        refused = run_kvbus("drain", "w", "--bus", server("consumer"))
        assert (refused.returncode, 'for publish to "kvbus.operate.' in refused.stderr) == (2, True)
        assert not index.workers()["w"].drained
        assert run_kvbus("drain", "w", "--bus", server("operator")).returncode == 0
        until(lambda: index.workers()["w"].drained)


def test_on_zmq_an_operator_is_known_by_its_key(warm_engine, processes, tmp_path):
    for folder, name in (
        (tmp_path, "bridge"),
        (tmp_path / "consumers", "key"),
        (tmp_path / "operators", "key"),
    ):
        folder.mkdir(exist_ok=True)
        create_certificates(folder, name)
    address, public = free_endpoint(), f"{tmp_path}/bridge.key"
    folders = {f"curve_{role}": str(tmp_path / role) for role in ("consumers", "operators")}
    keys = {"curve_key": f"{tmp_path}/bridge.key_secret", **folders}
    processes.bridge(address, worker(warm_engine, replay=True), access=keys, reset_by="operators")

    def reset_by(role):
        env = {"KVBUS_CURVE_KEY": f"{tmp_path}/{role}/key.key_secret", "KVBUS_CURVE_BRIDGE": public}
        return run_kvbus("reset", "w", "--bus", address, env=os.environ | env)

    access = Access(curve_key=f"{tmp_path}/consumers/key.key_secret", curve_bridge=public)
    with kvbus.connect(address, access=access) as index:
        until(lambda: index.match(A + END, MODEL))
        refused = reset_by("consumers")
        assert (refused.returncode, "only from operators" in refused.stderr) == (2, True)
        assert index.match(A + END, MODEL)
        assert reset_by("operators").returncode == 0
        until(lambda: not index.match(A + END, MODEL))
