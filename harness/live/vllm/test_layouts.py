"""Predictions for each cache layout, and for set-ups in which kvbus knows less. The models are tiny and random."""

import json

import pytest

from harness import BUILD
from harness.client import complete, fetch
from harness.comparison import Comparison
from harness.engines.vllm import CPU_VARIABLES, ENVIRONMENT, Vllm
from harness.processes import kvbus
from harness.recordings import write_recording
from harness.router import PATIENT, ROUTER, start_router, workers
from harness.traffic import MODEL, PLAIN, SALTED, TOKEN_IDS, Prompt, Traffic
from harness.waiting import until

BLOCKS = 96
LAYOUTS = {
    "gemma4": "A tiny Gemma 4, whose window's blocks are half as long as full attention's.",
    "mistral": "A tiny Mistral, all of whose layers have a window of 64 tokens.",
}
LMCACHE_PORT = 6555
LMCACHE_VARIABLES = {
    "PYTHONPATH": str(BUILD / "lmcache"),
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_MP_TRANSFER_MODE": "lmcache_driven",  # as on a GPU; in the CPU's own mode it announces nothing
}


def request_for(tokens):
    return {"model": MODEL, "prompt": list(tokens), "max_tokens": 4}


def compare(servers, *, requests=120, scopes=SALTED, seed=1):
    comparison = Comparison(servers, whole_blocks=True)
    traffic = Traffic(seed, TOKEN_IDS, unit=32, scopes=scopes)
    for _ in range(requests):
        prompt = traffic.next_prompt(variations=0.4)
        comparison.send(prompt.as_ids() | {"max_tokens": 4})
        traffic.finish(prompt, [])
    return comparison


def save(comparison, path, about):
    header = {
        "engine": "vllm",
        "version": "0.30.0",
        "model": MODEL,
        "about": about,
        "origin": "A real server on a CPU, one request at a time. `make live-vllm PART=layouts` records it.",
        # The router learned the salts from the requests, which a recording's bridge cannot.
        "options": {"version": "0.30.0", "eagle": False, "salts": ["tenant-a", "tenant-b"]},
    }
    write_recording(path, header, comparison.recording())


@pytest.mark.parametrize("model", LAYOUTS)
def test_a_model_with_windows_is_exact(processes, tmp_path, model):
    server = Vllm(processes, model, blocks=BLOCKS).wait()
    start_router(processes, f"vllm={server.url}", serving=1, quick_heartbeats=True)
    comparison = compare([server])
    save(comparison, tmp_path / f"live-{model}.jsonl.gz", LAYOUTS[model])
    comparison.check()
    assert "faults: 0" in kvbus("doctor", f"vllm={server.url}", "--probe").stdout


@pytest.fixture
def with_lmcache(processes):
    """A server with an LMCache server that is small enough to evict within a run."""
    flags = (
        f"--host 127.0.0.1 --port {LMCACHE_PORT} --http-port 6556 --prometheus-port 6557 --chunk-size 64 "
        "--l1-size-gb 0.003 --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode auto"
    )
    main = [ENVIRONMENT / "bin/python", "-c", "from lmcache.cli.main import main; main()"]
    lmcache = processes.launch(
        "lmcache", *main, "server", *flags.split(), env=CPU_VARIABLES | LMCACHE_VARIABLES
    )
    lmcache.wait_for_port(LMCACHE_PORT, timeout=900)
    transfer = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": LMCACHE_PORT},
    }
    attach = ["--kv-transfer-config", json.dumps(transfer)]
    return Vllm(processes, "llama", blocks=40, flags=attach, variables=LMCACHE_VARIABLES).wait()


def test_lmcache_is_followed_across_a_reset_of_the_gpus_cache(processes, tmp_path, with_lmcache):
    server = with_lmcache
    start_router(processes, f"vllm={server.url}", serving=1, quick_heartbeats=True)
    comparison = compare([server], scopes=[PLAIN])
    kept = request_for(range(1000, 1200))
    comparison.send(kept)
    comparison.send(request_for([1]))  # LMCache's events come only while the engine takes steps
    fetch(f"{server.url}/reset_prefix_cache", {})
    comparison.send(request_for([1]))
    after_reset = comparison.send(kept)
    about = "A tiny Llama with LMCache's server, in chunks of 64, and a reset of the GPU's cache."
    save(comparison, tmp_path / "live-lmcache.jsonl.gz", about)
    comparison.check()
    assert after_reset.predicted_tokens == after_reset.cached_tokens == 192
    compare([server], seed=2).check(exact=False)


def test_two_servers_on_one_host_are_exact_only_when_given_their_ports(processes):
    """This release does not report its endpoints. The server on the default HTTP port has the default ones."""
    started = [Vllm(processes, "llama", blocks=BLOCKS, number=number) for number in range(2)]
    first, second = (server.wait() for server in started)
    urls = [f"vllm={first.url}", f"vllm={second.url}"]
    assert "shared_endpoint" in kvbus("doctor", *urls, "--wait", 1).stdout

    with start_router(processes, *urls, "--policy", "round_robin", serving=1, quick_heartbeats=True):
        until(lambda: len(workers()) == 2 and workers()[second.name]["state"] == "unheard")
        compare([first], requests=30).check(exact=False)
        assert workers()[first.name]["accuracy"] == "exact"  # its own requests have confirmed it

    start_router(processes, urls[0], second.argument, serving=2, quick_heartbeats=True)
    until(lambda: [each["accuracy"] for each in workers().values()] == ["exact"] * 2)
    complete(second.url, request_for(range(100)))
    found = Comparison([first, second]).send(request_for(range(100)))
    assert found.predicted_tokens == found.cached_tokens == 96
    compare([first, second], seed=2).check()


def new_chat(topic):
    system = Prompt().plus("system", ["Be brief and kind."] * 50)
    return system.plus("user", [f"Tell me about {topic}."] * 12)


def check_later_turns(server, topic):
    def held_blocks():
        return workers()[server.name]["counters"].get("gpu", 0)

    chat = new_chat(topic)
    replies = []
    for number in range(4):
        before = held_blocks()
        replies.append(complete(ROUTER, chat.as_chat() | {"max_tokens": 1}))
        until(lambda before=before: held_blocks() > before)
        chat = chat.plus("assistant", ["An answer."] * 12)
        chat = chat.plus("user", [f"Question {number}:", *["and what then?"] * 12])
    first, *later = replies
    assert (first.predicted_tokens or 0) == 0 < first.cached_tokens
    assert [each.predicted_tokens for each in later] == [each.cached_tokens for each in later]


def test_a_system_prompt_from_before_kvbus_started_costs_only_the_first_turn(processes, tmp_path):
    server = Vllm(processes, "llama", blocks=BLOCKS, kept_batches=2).wait()
    complete(server.url, new_chat("rivers").as_chat() | {"max_tokens": 1})
    for token in range(1000, 1004):  # so that the replay no longer reaches back to the system prompt
        complete(server.url, request_for([token] * 40))

    with start_router(processes, f"vllm={server.url}", *PATIENT, serving=1, quick_heartbeats=True):
        check_later_turns(server, "lakes")

    hot = tmp_path / "hot.jsonl"
    hot.write_text(json.dumps({"messages": new_chat("anything").as_chat()["messages"]}))
    bridge = processes.start("bridge", f"vllm={server.url}", "--prompts", hot)
    bridge.wait_until(lambda: "hot prompts are known" in bridge.log)
    start_router(processes, *PATIENT, serving=1)
    check_later_turns(server, "hills")
