"""`kvbus router` in front of two real vLLM servers on the CPU: make live-vllm

This vLLM does not say where its events are, so each server needs the default ports. Each therefore gets a
network namespace, inside the one that the make target gives this script.
"""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from openai import OpenAI
from processes import VLLM_VARIABLES, fetch, start, stop, wait_for, wait_until_serving

VLLM, WEIGHTS = Path(sys.argv[1]).absolute(), sys.argv[2]
ROUTER, LOGS = "http://127.0.0.1:8090", Path("build/live-vllm")
CONVERSATIONS, AT_ONCE, TURNS = 48, 6, 5
WORDS = ["river", "stone", "lamp", "garden", "window", "paper", "engine", "winter", "bridge", "coffee"]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}


class Server:
    def __init__(self, stack, number):
        self.name, self.url = f"10.0.{number}.2:8000", f"http://10.0.{number}.2:8000"
        self._stack, self._number = stack, number
        holder = start(stack, LOGS / "namespace.log", "unshare", "--net", "sleep", "infinity").pid
        wait_for(lambda: os.readlink(f"/proc/{holder}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._inside = inside = f"nsenter --target {holder} --net"
        for command in (
            f"ip link add to{number} type veth peer name eth0 netns {holder}",
            f"ip address add 10.0.{number}.1/24 dev to{number}",
            f"ip link set to{number} up",
            f"{inside} ip address add 10.0.{number}.2/24 dev eth0",
            f"{inside} ip link set eth0 up",
            f"{inside} ip link set lo up",
        ):
            subprocess.run(command.split(), check=True)
        self.start()

    def start(self):
        options = (
            "--served-model-name smol --dtype float32 --enforce-eager --block-size 32 --max-model-len 1024 "
            "--num-gpu-blocks-override 64 --max-num-batched-tokens 1024 --enable-prompt-tokens-details"
        )
        command = [*self._inside.split(), VLLM / "bin/vllm", "serve", WEIGHTS, *options.split()]
        command += ["--kv-events-config", json.dumps(EVENTS | {"publisher": "zmq"})]
        self._process = start(self._stack, LOGS / f"vllm-{self._number}.log", *command, env=VLLM_VARIABLES)

    def restart(self):
        stop(self._process)
        self.start()
        self.wait()

    def wait(self):
        wait_until_serving(self._process, self.url)

    def clear(self):
        fetch(f"{self.url}/reset_prefix_cache", b"")
        # An idle vLLM announces the reset only with its next step.
        OpenAI(base_url=f"{self.url}/v1", api_key="none").completions.create(
            model="smol", prompt="a", max_tokens=1
        )


def all_live():
    workers = json.loads(fetch(f"{ROUTER}/workers")).values()
    return len(workers) == 2 and all(each["state"] == "live" and each["healthy"] for each in workers)


def conversation(number):
    """Yields requests, and is sent each reply."""
    words = random.Random(number)
    messages = [{"role": "system", "content": " ".join(random.Random(-1 - number % 3).choices(WORDS, k=40))}]
    salt = {"cache_salt": f"tenant-{number % 8}"} if number % 4 == 0 else {}
    tools = {"tools": TOOLS, "tool_choice": "none"} if number % 5 == 0 else {}
    for _ in range(TURNS):
        messages.append({"role": "user", "content": " ".join(words.choices(WORDS, k=words.randint(8, 40)))})
        reply = yield {"messages": messages, "extra_body": salt, **tools}
        messages.append({"role": "assistant", "content": reply})


def ask(client, request, stream):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = client.chat.completions.with_raw_response.create(
        model="smol", max_tokens=3, temperature=0, **request, **streaming
    )
    if stream:
        chunks = list(raw.parse())
        text, usage = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices), chunks[-1].usage
    else:
        text, usage = raw.parse().choices[0].message.content, raw.parse().usage
    predicted = int(raw.headers["X-Kvbus-Predicted-Tokens"])
    return text, (usage.prompt_tokens, predicted, usage.prompt_tokens_details.cached_tokens)


def drive(policy, servers, halfway):
    """Gives the number of wrong predictions."""
    rows, order = [], random.Random(0)
    with ExitStack() as stack:
        urls = [f"vllm={server.url}" for server in servers]
        start(
            stack,
            LOGS / f"{policy}.log",
            sys.executable,
            "-m",
            "kvbus",
            "router",
            *urls,
            "--policy",
            policy,
            "--seed",
            "0",
        )
        wait_for(all_live)
        client = OpenAI(base_url=f"{ROUTER}/v1", api_key="none", max_retries=0)
        waiting, talking = [conversation(number) for number in range(CONVERSATIONS)], {}
        while waiting or talking:
            while waiting and len(talking) < AT_ONCE:
                talk = waiting.pop()
                talking[talk] = next(talk)
            if len(rows) == CONVERSATIONS * TURNS // 2:
                halfway()
                wait_for(all_live)
            talk = order.choice(list(talking))
            reply, row = ask(client, talking[talk], stream=len(rows) % 3 == 0)
            rows.append(row)
            if row[1] != row[2]:
                print(f"request {len(rows)}: predicted {row[1]}, and the engine says {row[2]}", flush=True)
            try:
                talking[talk] = talk.send(reply)
            except StopIteration:
                del talking[talk]
        (LOGS / f"{policy}.metrics").write_text(fetch(f"{ROUTER}/metrics"))
    right = sum(predicted == cached for _, predicted, cached in rows)
    rate = sum(row[2] for row in rows) / sum(row[0] for row in rows)
    print(f"{policy}: {right} of {len(rows)} predictions right; {rate:.1%} of tokens cached", flush=True)
    return len(rows) - right


def main():
    LOGS.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        servers = [Server(stack, number) for number in (1, 2)]
        for server in servers:
            server.wait()
        wrong = drive("kv", servers, halfway=servers[0].restart)
        for server in servers:
            server.clear()
        wrong += drive("round_robin", servers, halfway=servers[0].clear)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
