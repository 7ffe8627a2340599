"""`kvbus router` before real prefill and decode workers on the CPU: make live-disaggregated

It runs in a network namespace of its own, as the engines publish their events on every interface.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from urllib.request import Request, urlopen

from clients import events_config, sglang_command
from processes import VLLM_VARIABLES, fetch, start, stop, wait_for, wait_until_serving

BUILD, ROUTER, MODEL = Path("build/live-disaggregated").absolute(), "http://127.0.0.1:8090", "smol"
PORTS = {"prefill": 8001, "decode": 8002, "aggregated": 8003}
URLS = {role: f"http://127.0.0.1:{port}" for role, port in PORTS.items()}
KVBUS, LEASE_SECONDS = [sys.executable, "-m", "kvbus"], 30
NIXL_VARIABLES = {"PYTHONPATH": str(BUILD / "nixl"), "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
WORDS = ["river", "stone", "lamp", "garden", "window", "paper"]
APIS = ("completions", "chat/completions", "responses", "messages")
_random = random.Random(0)


def new_question():
    return " ".join(_random.choices(WORDS, k=100)) + ". What is the capital of France?"


def request_for(api, text, stream=False):
    body = {"model": MODEL, "temperature": 0, "stream": stream}
    if api == "responses":
        return body | {"input": text, "max_output_tokens": 8}
    if api == "completions":
        return body | {"prompt": text, "max_tokens": 8, "min_tokens": 8}  # or it ends at once
    return body | {"messages": [{"role": "user", "content": text}], "max_tokens": 8}


def post(url, api, body):
    """Return the response's headers, and its JSON or that of each of its events."""
    request = Request(f"{url}/v1/{api}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=300) as response:
        text = response.read().decode()
    events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if body.get("stream") else [text]
    return response.headers, list(map(json.loads, events))


def text_of(events):
    def pieces(event):
        for choice in event.get("choices", ()):
            yield choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content")
        delta = event.get("delta")
        yield delta.get("text") if isinstance(delta, dict) else delta
        for item in (event, *event.get("output", ())):
            yield from (part.get("text") for part in item.get("content") or ())

    return "".join(piece or "" for event in events for piece in pieces(event))


def said(url, api, body):
    return text_of(post(url, api, body)[1])


def metric(url, name, **labels):
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    lines = [line for line in fetch(f"{url}/metrics").splitlines() if line.startswith(name + "{")]
    return sum(float(line.split()[-1]) for line in lines if all(label in line for label in wanted))


def check(passed, words):
    print(f"  {'ok    ' if passed else 'FAILED'} {words}")
    return bool(passed)


@contextmanager
def router(arguments, *flags):
    """The arguments name no role, so the engines have to."""

    def is_ready():
        workers = json.loads(fetch(f"{ROUTER}/workers")).values()
        return sorted(each["role"] for each in workers if each["state"] == "live") == ["decode", "prefill"]

    with ExitStack() as stack:
        start(stack, BUILD / "router.log", *KVBUS, "router", *arguments, "--tokenize-timeout", "20", *flags)
        wait_for(is_ready, 120)
        yield


def probe(arguments):
    done = subprocess.run(
        [*KVBUS, "doctor", *arguments, "--probe", "--wait", "20"], capture_output=True, text=True
    )
    (BUILD / "doctor.log").write_text(done.stdout + done.stderr)
    found = re.search(r"ok +hand_off: .*", done.stdout)
    return check(found and not done.returncode, f"doctor --probe: {found and found[0]}")


def converse(chats, turns):
    """Return how many requests there were, and how many of them had their hit predicted exactly."""
    exact = 0
    for _ in range(chats):
        body = request_for("chat/completions", new_question())
        for _ in range(turns):
            headers, (answer,) = post(ROUTER, "chat/completions", body)
            own_hit = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            hit = int(headers.get("X-Kvbus-Prefill-Cached-Tokens", own_hit))
            exact += int(headers["X-Kvbus-Predicted-Tokens"]) == hit
            more = " ".join(_random.choices(WORDS, k=_random.randint(5, 40)))
            body["messages"] += (
                {"role": "assistant", "content": text_of([answer])},
                {"role": "user", "content": more},
            )
            time.sleep(0.5)  # as a user would; events trail the cache
    return chats * turns, exact


def vllm_command(environment, weights, role):
    flags = (
        "--dtype float32 --enforce-eager --block-size 32 --max-model-len 1024 --num-gpu-blocks-override 64 "
        "--max-num-batched-tokens 1024 --enable-prompt-tokens-details"
    )
    events = json.dumps(events_config(PORTS[role]) | {"enable_kv_cache_events": True})
    command = [environment / "bin/vllm", "serve", weights, *flags.split(), "--kv-events-config", events]
    if role != "aggregated":
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        command += ["--kv-transfer-config", json.dumps(transfer)]
    channel = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(PORTS[role] + 300),
    }
    return command, VLLM_VARIABLES | channel | NIXL_VARIABLES


def tokens_of(question):
    chat = {"model": MODEL, "messages": [{"role": "user", "content": question}]}
    url, headers = f"{URLS['aggregated']}/tokenize", {"Content-Type": "application/json"}
    return json.loads(fetch(Request(url, json.dumps(chat).encode(), headers)))["tokens"]


def outlast_the_lease(frozen_ids, what):
    """Freeze these processes of the decode worker until the prefill worker has given the blocks to others."""
    api, prefill = "completions", URLS["prefill"]
    # The prompts are token ids, as the router might otherwise ask the frozen worker to tokenize them.
    *bodies, unguarded = (
        request_for(api, tokens_of(new_question()), stream) for stream in (False, True, False)
    )
    right = [said(URLS["aggregated"], api, body) for body in (*bodies, unguarded)]
    hand_off = {"max_tokens": 1, "min_tokens": 0, "kv_transfer_params": {"do_remote_decode": True}}
    unguarded["kv_transfer_params"] = post(prefill, api, unguarded | hand_off)[1][0]["kv_transfer_params"]
    with ThreadPoolExecutor() as threads:
        try:
            for each in frozen_ids:
                os.kill(each, signal.SIGSTOP)
            prefills = metric(ROUTER, "kvbus_router_proxied_total", outcome="answered")
            answers = [threads.submit(said, ROUTER, api, body) for body in bodies]
            wait_for(lambda: metric(ROUTER, "kvbus_router_proxied_total", outcome="answered") >= prefills + 2)
            time.sleep(LEASE_SECONDS + 5)
            for first in (1000, 3000, 5000, 7000):
                other = {"model": MODEL, "prompt": list(range(first, first + 600)), "max_tokens": 1}
                post(prefill, "completions", other | {"cache_salt": what})
        finally:
            for each in frozen_ids:
                os.kill(each, signal.SIGCONT)
        texts = [answer.result() for answer in answers]
    cached = [said(URLS["decode"], api, body) for body in bodies]
    yield check(
        texts == cached == right[:2], f"with {what} frozen past the lease, the text is right: {texts}"
    )
    wrong = said(URLS["decode"], api, unguarded)
    yield check(wrong != right[2], f"a hand-off of the same age, sent with no router, gives {wrong!r}")


def vllm_checks(servers):
    arguments = [
        f"vllm={URLS[r]},events={PORTS[r] + 100},replay={PORTS[r] + 200}" for r in ("prefill", "decode")
    ]

    def computed():
        return metric(URLS["decode"], "vllm:prompt_tokens_by_source_total", source="local_compute")

    with router(arguments, "--set", "decode_tail_tokens=0"):
        before = computed()
        for api, stream in product(APIS, (False, True)):
            body = request_for(api, new_question(), stream)
            headers, events = post(ROUTER, api, body)
            text, is_split = text_of(events), "X-Kvbus-Prefill-Worker" in headers
            is_same = text and text == said(URLS["aggregated"], api, body)
            yield check(
                is_split and is_same, f"{api}, stream={stream}: {text!r}, as on the aggregated worker"
            )
        count, exact = converse(chats=6, turns=4)
        yield check(exact == count, f"{exact} of {count} of the prefill worker's hits were predicted exactly")
        pulled = metric(URLS["decode"], "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        own = computed() - before
        yield check(
            pulled and not own, f"the decode worker computed {own:g} prompt tokens, and pulled {pulled:g}"
        )

        batch = request_for("completions", [new_question(), "One, two, three, " * 20])
        is_same = said(ROUTER, "completions", batch) == said(URLS["aggregated"], "completions", batch)
        yield check(is_same, "a batch of prompts, which is not split, has the right text")
        core = int(subprocess.check_output(["pgrep", "--parent", str(servers["decode"].pid), "EngineCor"]))
        yield from outlast_the_lease([servers["decode"].pid, core], "the decode worker")
        yield from outlast_the_lease([core], "its engine core alone")

    for role in ("prefill", "decode"):  # so that a new bridge has no blocks to catch up on
        fetch(f"{URLS[role]}/reset_prefix_cache", b"")
    with router(arguments):
        count, exact = converse(chats=4, turns=4)
        skipped = metric(ROUTER, "kvbus_router_hand_offs_total", result="cached")
        yield check(
            skipped and exact == count, f"{skipped:g} of {count} turns skipped the hand-off; {exact} exact"
        )
        yield probe(arguments)
        stop(servers["prefill"])
        body = request_for("chat/completions", new_question())
        is_same = said(ROUTER, "chat/completions", body) == said(URLS["aggregated"], "chat/completions", body)
        yield check(is_same, "with the prefill worker killed, the decode worker serves alone")


def sglang_pair_command(environment, weights, role):
    command, variables = sglang_command(environment, PORTS[role], weights)
    if role != "aggregated":
        command += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"]
        command += ["--disaggregation-bootstrap-port", "9123"]
    return command, variables | NIXL_VARIABLES | {"SGLANG_HOST_IP": "127.0.0.1"}


def sglang_checks(servers):
    arguments = [f"sglang={URLS[role]}" for role in ("prefill", "decode")]
    with router(arguments):
        for api, stream in product(APIS, (False, True)):
            body = request_for(api, new_question(), stream)
            text = said(ROUTER, api, body)
            is_same = text and text == said(URLS["aggregated"], api, body)
            yield check(is_same, f"{api}, stream={stream}: {text!r}, as on the aggregated worker")
        count, exact = converse(chats=4, turns=4)
        yield check(exact == count, f"{exact} of {count} of the prefill worker's hits were predicted exactly")
        yield probe(arguments)


def main(engine, environment, weights):
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    command_for, checks = {
        "vllm": (vllm_command, vllm_checks),
        "sglang": (sglang_pair_command, sglang_checks),
    }[engine]
    with ExitStack() as stack:
        servers = {}
        for role, port in PORTS.items():
            command, variables = command_for(environment, weights, role)
            command += f"--host 127.0.0.1 --port {port} --served-model-name {MODEL}".split()
            servers[role] = start(stack, BUILD / f"{engine}-{role}.log", *command, env=variables)
        for role, server in servers.items():
            wait_until_serving(server, URLS[role])
        if failed := list(checks(servers)).count(False):
            sys.exit(f"{failed} checks failed; the logs are in {BUILD}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute(), sys.argv[3])
