"""A real bridge process, which polls a local HTTP server or reads a ZMQ socket."""

import re
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from harness.ports import free_ports
from harness.waiting import caught_up, until, while_live
from support import sglang, vllm
from support.engines import ZmqEngine
from support.rig import MODEL
from support.trtllm import PROMPT, V1, V2, Manager, Numbering, TrtllmServer

KINDS = [(1, "v1_block_key"), (2, "v1_block_key"), (2, "v2_sha256"), (2, "v2_sha256_64")]
SCOPES = [(adapter, salt) for adapter in (None, "7", "8") for salt in (None, "tenant-a", "tenant-b")]


def match(index, tokens=PROMPT, **scope):
    return index.match(tokens, model=MODEL, **scope)


@pytest.mark.parametrize(("version", "algo"), KINDS)
def test_a_prompt_matches_in_its_own_scope_alone(processes, bus, index, version, algo):
    """Unscoped, under an adapter, under a salt by each rule, and under both."""
    cases = [(None, None, None), (7, None, None)]
    cases += [
        (adapter, "tenant-a", rule) for adapter in (None, 7) for rule in ("stdhash", "sha256", "blake3")
    ]
    with TrtllmServer(Manager(version, algo)) as server:
        processes.bridge(bus, server.worker(adapters={"7": 7, "8": 8}, salts=["tenant-b", "tenant-a"]))
        for adapter, salt, rule in cases:
            manager = Manager(version, algo, rule)
            server.send(manager.created(), manager.stored(PROMPT, adapter=adapter, salt=salt))
            status = caught_up(index, "w", server.ids[None])
            own = (adapter and str(adapter), salt)
            answers = {scope: match(index, adapter=scope[0], salt=scope[1]) for scope in SCOPES}
            assert answers == {scope: {"w": 28} if scope == own else {} for scope in SCOPES}
            assert status.accuracy == ("at_most" if version == 1 else "exact")
            server.send(manager.removed(*manager.hashes(PROMPT, adapter, salt)))


def test_four_engines_publish_the_same_canonical_hashes(processes, bus, index):
    """A consumer hashes a prompt once, so each prefix matches on all only if they all gave it that hash."""
    scope, keys = {"adapter": "sql", "salt": "tenant-a"}, [["sql", "tenant-a"], *[["sql"]] * 7]
    options = {"adapters": {"sql": 7}, "salts": ["tenant-a"]}
    with TrtllmServer(V1) as v1, TrtllmServer(V2) as v2, ZmqEngine() as first, ZmqEngine() as second:
        workers = [v1.worker("v1", **options), v2.worker("v2", **options)]
        workers += [vllm.worker(first, "vllm"), vllm.worker(second, "sglang") | {"engine": "sglang"}]
        processes.bridge(bus, *workers)
        v1.send(V1.stored(PROMPT, adapter=7, salt="tenant-a"))
        v2.send(V2.stored(PROMPT, adapter=7, salt="tenant-a"))
        for engine, event in [
            (first, vllm.stored(list(range(8)), PROMPT, block_size=4, lora_name="sql", extra_keys=keys)),
            (second, sglang.stored(PROMPT, 4, extra_key="a" * 32, lora_name="sql", cache_salt="tenant-a")),
        ]:
            engine.wait_for_subscriber()
            engine.publish(vllm.batch(event))
        names = ["v1", "v2", "vllm", "sglang"]
        for name in names:
            caught_up(index, name, 1)
        for end in range(4, 33, 4):
            assert match(index, [*PROMPT[:end], 0], **scope) == dict.fromkeys(names, end)
        assert match(index, **scope) == dict.fromkeys(names, 28)
        assert match(index) == match(index, adapter="sql") == match(index, salt="tenant-a") == {}


@pytest.mark.parametrize("models", [True, False])
def test_a_url_is_enough_and_so_is_a_server_with_two_routes(processes, bus, index, models):
    with TrtllmServer(models=models) as server:
        server.send(V1.stored(PROMPT, adapter=7, salt="tenant-a"))
        if models:
            processes.start("bridge", f"trtllm={server.url}", "--bus", bus)
        else:
            processes.bridge(bus, server.worker(name=None))
        assert until(lambda: match(index, adapter="7", salt="tenant-a")) == {server.name: 28}
        assert match(index) == match(index, adapter="7") == match(index, salt="tenant-a") == {}


def test_blocks_already_seen_are_named_when_the_file_changes(processes, bus, index, tmp_path):
    path = tmp_path / "scopes.toml"
    path.write_text("")
    with TrtllmServer(V2) as server:
        bridge = processes.bridge(bus, server.worker(scopes_file=str(path)))
        server.send(V2.created(), V2.stored(PROMPT, adapter=700, salt="tenant-a"))
        status = caught_up(index, "w", 2)
        assert (status.accuracy, status.counters["unscoped"]) == ("at_least", 8)

        path.write_text("salts = [tenant-a]")
        bridge.wait_for_log("is not valid TOML")
        path.write_text('salts = ["tenant-a"]\n[adapters]\nsql = 700\n')
        assert until(lambda: match(index, adapter="sql", salt="tenant-a")) == {"w": 28}
        until(lambda: index.workers()["w"].accuracy == "exact")
        assert "tenant-a" not in bridge.log


def test_ranks_gaps_and_a_restart(processes, bus, index):
    with TrtllmServer(V2) as server:
        processes.bridge(bus, server.worker())
        for rank, length in enumerate((32, 16)):
            server.send(V2.created(), V2.stored(PROMPT[:length]), rank=rank)
        assert [caught_up(index, f"w/{rank}", 2).rank for rank in (0, 1)] == [0, 1]
        assert match(index) == {"w/0": 28, "w/1": 16}

        server.ids[1] += 1
        server.send(V2.removed(), rank=1)
        [reason] = caught_up(index, "w/1", 3).reasons
        assert re.search("event_buffer_max_size.*second poller", reason)
        assert match(index) == {"w/0": 28}

        server.ids.clear()
        for rank in (0, 1):
            server.send(V2.created(), V2.stored(PROMPT[:8]), rank=rank)
        assert caught_up(index, "w/1", 5).accuracy == caught_up(index, "w/0", 4).accuracy == "exact"
        assert match(index) == {"w/0": 8, "w/1": 8}


def test_a_failed_poll_is_a_loss_as_it_may_have_drained_the_queue(processes, bus, index):
    with TrtllmServer(V2) as server:
        bridge = processes.bridge(bus, server.worker())
        server.send(V2.created(), V2.stored(PROMPT))
        caught_up(index, "w", 2)
        server.routes["/kv_cache_events"] = None
        bridge.wait_for_log("/kv_cache_events does not exist")
        until(lambda: index.workers()["w"].state == "down")

        server.routes["/kv_cache_events"] = server.drain
        assert caught_up(index, "w", 2).accuracy == "at_least"
        assert match(index) == {}
        longer = [*PROMPT, 33, 34, 35, 36, 37]
        server.send(V2.stored(longer, only=[8]))  # which proves the blocks before it
        caught_up(index, "w", 3)
        assert match(index, longer) == {"w": 36}


def test_an_answer_that_is_not_events_is_a_loss_and_is_not_asked_for_in_a_spin(processes, bus, index):
    times = []
    with TrtllmServer(V2) as server:
        processes.bridge(bus, server.worker())
        server.send(V2.created(), V2.stored(PROMPT))
        caught_up(index, "w", 2)
        server.routes["/kv_cache_events"] = lambda: (
            times.append(time.monotonic()) or "<html>a proxy's page</html>"
        )
        until(lambda: index.workers()["w"].counters["undecodable"] >= 6)
        assert match(index) == {}
        assert times[5] - times[0] > 0.05


def test_the_zmq_stream(processes, bus, index):
    manager = Manager(2, "v2_sha256_64")
    hashes = [h - (h >> 63 << 64) for h in manager.hashes(PROMPT, 7, "tenant-a")]
    assert min(hashes) < 0
    stored = {"type": "BlockStored", "block_size": 4, "lora_id": None, "medium": "GPU", "lora_name": None}
    events = [
        stored | {"block_hashes": hashes[:2], "parent_block_hash": None, "token_ids": PROMPT[:8]},
        stored | {"block_hashes": hashes[2:], "parent_block_hash": hashes[1], "token_ids": PROMPT[8:]},
        {"type": "BlockRemoved", "block_hashes": hashes[5:], "medium": "GPU"},
    ]
    with ZmqEngine() as engine:
        options = {"adapters": {"sql": 7}, "salts": ["tenant-a"]}
        processes.bridge(
            bus,
            {"name": "w", "engine": "trtllm", "model": MODEL, "events": engine.events, "options": options},
        )
        engine.wait_for_subscriber()
        for count, (event, expected) in enumerate(zip(events, (8, 28, 20), strict=True), 1):
            engine.publish(msgspec.msgpack.encode([float(count), [event], 0]))
            assert caught_up(index, "w", count).accuracy == "at_most"
            assert match(index, adapter="sql", salt="tenant-a") == {"w": expected}
            assert match(index) == {}


def test_the_manuals_lines_for_an_llm_object(processes, bus, index):
    manual = (Path(__file__).parents[3] / "docs/engines/trtllm.md").read_text()
    port, queue = free_ports(1), Numbering().number([V1.created(), V1.stored(PROMPT)])
    names = {"llm": SimpleNamespace(get_kv_cache_events=lambda timeout: [queue.pop(0)] if queue else [])}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1].replace("8100", str(port)), names)
    try:
        processes.bridge(
            bus, {"name": "w", "engine": "trtllm", "model": MODEL, "events": f"http://127.0.0.1:{port}"}
        )
        caught_up(index, "w", 2)
        assert while_live(index, "w", lambda: match(index)) == {"w": 28}
    finally:
        names["server"].shutdown()
        names["server"].server_close()
