"""With no flag set, a bus that other machines can reach gives away no prompt, and obeys no stranger."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import nats
import pytest
from blake3 import blake3

import kvbus
from harness.nats import NatsServer
from harness.ports import free_ports
from harness.processes import kvbus as run_kvbus
from harness.waiting import until, until_async
from kvbus import Access, bus
from kvbus.base.hashing import canonical_hash
from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.daemon import Bridge
from kvbus.consumer.control import drain, reset
from kvbus.stream.messages import Verdict, Verdicts
from support.rig import MODEL
from support.vllm import END, A, worker

EVERY_INTERFACE = "--addr", "0.0.0.0"


def make_bridge(address, secret=b"", **keys):
    """It is not run, so nothing is bound or dialled."""
    return Bridge(BridgeConfig(address, (), secret=secret, access=Access(**keys)))


@pytest.mark.parametrize(
    ("address", "keys"),
    [
        *((f"tcp://{host}:7600", "curve_key") for host in ("*", "0.0.0.0", "[::]", "eth0", "127.example")),
        ("nats://nats.example:4222", "nats_credentials"),
        ("tls://nats.example:4222", "cert_file"),
        ("nats://me:hunter2@127.0.0.1:4222,nats://nats.example:4222", "nats_credentials"),
    ],
)
def test_beyond_loopback_a_bridge_needs_a_secret_or_keys(address, keys):
    with pytest.raises(kvbus.KvbusError, match="KVBUS_SECRET") as refusal:
        make_bridge(address, ca_file="proves nothing about a client")
    assert "hunter2" not in str(refusal.value)
    assert make_bridge(address, secret=b"pepper")
    assert make_bridge(address, **{keys: "a file"})


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.9:1", "tcp://[::1]:1", "nats://LocalHost", "nats://me:hunter2@nats.example"]
)
def test_loopback_or_a_login_in_the_address_is_enough(address):
    assert make_bridge(address)


@pytest.mark.parametrize("command", ["bridge", "router", "picker"])
def test_each_command_with_a_bridge_refuses_to_start(command):
    done = run_kvbus(command, "vllm=http://127.0.0.1:1", "--bus", f"tcp://0.0.0.0:{free_ports()}")
    assert (done.returncode, "neither a hash secret nor keys" in done.stderr) == (2, True)


def test_a_nats_server_that_admits_anyone_gets_no_stream_even_on_loopback(nats_program):
    with NatsServer(nats_program, *EVERY_INTERFACE) as server:
        bridge = make_bridge(server.address.replace("//", "//needless:login@"))
        with pytest.raises(kvbus.KvbusError, match="asks for no login"):
            asyncio.run(bridge.run())


@pytest.mark.anyio
async def test_on_such_a_server_a_consumer_believes_only_what_a_bridge_has_signed(nats_program):
    key = blake3(b"pepper", derive_key_context="kvbus canonical hash 1").digest(128)[96:]
    subject, received = "kvbus.stream.tag.bridge", []

    def signed(count, payload, subject=subject, key=key):
        signature = blake3(f"{subject} {count} ".encode() + payload, key=key).hexdigest()
        return {"Kvbus-Signature": f"{count} {signature}"}

    listener = SimpleNamespace(models=None, receive=lambda _, payload: received.append(payload), gone=print)
    with NatsServer(nats_program, *EVERY_INTERFACE) as server:
        consumer = bus.follow(
            server.address, listener, Access(), stream_key=canonical_hash("pepper").stream_key
        )
        async with await nats.connect(server.address) as client:
            await until_async(lambda: not consumer.waiting_for())
            await client.publish(subject, b"unsigned")
            await until_async(lambda: "the same secret" in (consumer.waiting_for() or ""))
            hellos = await client.subscribe("kvbus.hello")
            await client.publish(subject, b"recorded", headers=signed(1, b"recorded"))
            inbox = f"{(await hellos.next_msg(timeout=30)).reply}.bridge"
            await client.publish(inbox, b"greeting", headers=signed(10, b"greeting", subject=inbox))
            await until_async(lambda: received)
            for payload, headers in (
                (b"recorded", signed(1, b"recorded")),
                (b"first", signed(11, b"first")),
                (b"first", signed(11, b"first")),
                (b"changed", signed(12, b"second")),
                (b"moved", signed(13, b"moved", subject="kvbus.stream.tag.other")),
                (b"other secret", signed(14, b"other secret", key=bytes(32))),
                (b"last", signed(12, b"last")),
            ):
                await client.publish(subject, payload, headers=headers)
            await until_async(lambda: b"last" in received)
        await consumer.close()
    assert received == [b"greeting", b"first", b"last"]


def test_a_nats_login_is_proof_enough(nats_program, warm_engine, processes):
    with NatsServer(nats_program, *EVERY_INTERFACE, "--user", "me", "--pass", "hunter2") as server:
        address = server.address.replace("//", "//me:hunter2@")
        processes.bridge(address, worker(warm_engine, replay=True)).wait_for_log("connected to NATS")
        [outcome] = asyncio.run(drain(address, Access(), "w", drained=True))
    assert not outcome.error


@pytest.fixture(params=["zmq", "nats"])
def open_bus(request, nats_program):
    """The addresses for the bridge and for its consumers."""
    if request.param == "zmq":
        port = free_ports()
        yield f"tcp://0.0.0.0:{port}", f"tcp://127.0.0.1:{port}"
    else:
        with NatsServer(nats_program, *EVERY_INTERFACE) as server:
            yield server.address, server.address


def test_commands_and_reports_need_proof_of_the_secret(open_bus, warm_engine, processes):
    published, address = open_bus
    bridge = processes.bridge(published, worker(warm_engine, replay=True), env={"KVBUS_SECRET": "pepper"})
    with ExitStack() as stack:
        index, stranger = (stack.enter_context(kvbus.connect(address, secret=s)) for s in ("pepper", ""))
        until(lambda: index.match(A + END, MODEL))
        is_on_nats = address.startswith("nats")
        if (
            is_on_nats
        ):  # the bridge's signatures are of another secret, so its messages are taken for a stranger's
            env = os.environ | {"KVBUS_SECRET": "salt"}
            commands = (("drain", "w"), ("reset", "w"), ("top", "--once"), ("tail", "--count=1"))
            with ThreadPoolExecutor() as threads:
                for done in threads.map(lambda words: run_kvbus(*words, "--bus", address, env=env), commands):
                    assert (done.returncode, done.stdout, "the same secret" in done.stderr) == (2, "", True)
        for secret in (b"",) if is_on_nats else (b"", b"salt"):
            [drained] = asyncio.run(drain(address, Access(), "w", drained=True, secret=secret))
            [cleared] = asyncio.run(reset(address, Access(), "w", None, secret=secret))
            assert "set KVBUS_SECRET" in drained.error == cleared.error

        load = {"w": (1, 2, 3, ())}
        until(lambda: stranger.follower.send_bookings(1, load) or "refused a `booked`" in bridge.log)
        wrong = {"w": ([Verdict(17, 16, 0, 0)] * 8,)}
        until(lambda: stranger.follower.send_reports(Verdicts, wrong) or "refused a `verdicts`" in bridge.log)
        assert "keeps reporting" not in str(index.workers()["w"].reasons)
        until(
            lambda: (
                index.follower.send_reports(Verdicts, wrong)
                or "keeps reporting" in str(index.workers()["w"].reasons)
            )
        )
        until(lambda: index.follower.send_bookings(2, load) or index.follower.heard_bookings)
        assert {booked.router for booked, _ in list(index.follower.heard_bookings)} == {2}
        assert index.match(A + END, MODEL)
        assert not index.workers()["w"].drained

        for command in ("drain", "reset"):
            done = run_kvbus(command, "w", "--bus", address, env=os.environ | {"KVBUS_SECRET": "pepper"})
            assert done.returncode == 0
        until(lambda: index.workers()["w"].drained and not index.match(A + END, MODEL))
