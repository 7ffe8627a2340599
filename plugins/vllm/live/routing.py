"""Checks the router's choices before two real servers."""

import json
import threading
from contextlib import contextmanager
from random import Random

from harness.processes import KVBUS, kvbus
from harness.waiting import until
from live.servers import BUILD, MODEL, ROUTER, Processes, Server, call, workers

_BLOCKS, _ROOMY_BLOCKS, _BLOCK_SIZE = 96, 2048, 32


def _chat(url, messages, tokens=1):
    """Return the worker, the usage and the answer."""
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    headers, answer = call(f"{url}/v1/chat/completions", body)
    return headers.get("X-Kvbus-Worker"), answer["usage"], answer["choices"][0]["message"]["content"]


def _user(text):
    return {"role": "user", "content": text}


def _new_chats(numbers):
    """Return the worker that each went to."""
    return [_chat(ROUTER, [_user(f"{n} starts a new chat. " * 8)])[0] for n in numbers]


def _avoids_direct_traffic(busy, idle):
    done = threading.Event()

    def send(number):
        while not done.is_set():
            _chat(busy.url, [_user(f"Direct {number}")], tokens=300)

    clients = [threading.Thread(target=send, args=(number,)) for number in range(4)]
    for client in clients:
        client.start()
    until(lambda: (workers()[busy.name]["engine_load"] or {}).get("running", 0) >= 3)
    print(f"under direct traffic the engine reports {workers()[busy.name]['engine_load']}")
    chosen = _new_chats(range(10, 20))
    done.set()
    for client in clients:
        client.join()
    print(f"new chats that went to the other server: {chosen.count(idle.name)} of {len(chosen)}")
    return chosen == [idle.name] * len(chosen)


def _replays_to_the_same_reuse(trace):
    random, system = Random(1), {"role": "system", "content": "Be brief and kind. " * 20}
    chats, cached, asked = [[system] for _ in range(14)], 0, 0
    order = [chat for chat in chats for _ in range(6)]
    random.shuffle(order)
    for chat in order:
        chat.append(_user(f"{random.random()} and what then? " * 3))
        _, usage, answer = _chat(ROUTER, chat, tokens=8)
        chat.append({"role": "assistant", "content": answer})
        cached += (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        asked += usage["prompt_tokens"]
    until(lambda: len(trace.read_text().splitlines()) == len(order))
    flags = (
        "--workers",
        2,
        "--blocks",
        _BLOCKS - 1,
        "--block-size",
        _BLOCK_SIZE,
        "--policy",
        "kv",
        "--seed",
        1,
    )
    replayed = json.loads(kvbus("replay", trace, *flags, "--json").stdout)["kv"]["reuse"]
    print(f"reuse on {len(order)} requests: measured {cached / asked:.1%}, replayed {replayed:.1%}")
    return abs(replayed - cached / asked) <= 0.03


@contextmanager
def _behind_a_router(processes, blocks, *flags):
    first = Server(processes, "llama", blocks=blocks)
    second = Server(processes, "llama", port=8001, events=5567, blocks=blocks)
    engines = f"vllm={first.url}", f"vllm={second.url},events=5567,replay=5568"
    processes.start("bridge", 7600, *KVBUS, "bridge", *engines)
    with Processes(processes.name, None) as started:
        started.router(flags=flags)
        until(lambda: [bool(each["engine_load"]) for each in workers().values()] == [True, True])
        yield first, second


def replayed_trace(processes):
    (trace := BUILD / "trace.jsonl").unlink(missing_ok=True)
    with _behind_a_router(processes, _BLOCKS, "--trace", trace):
        return _replays_to_the_same_reuse(trace)


def direct_traffic(processes):
    # If the new chats filled much of a cache, the price of its space would send the last ones to the busy server.
    with _behind_a_router(processes, _ROOMY_BLOCKS) as (first, second):
        before = _new_chats(range(10)).count(second.name)
        print(f"with both servers idle, new chats that went to the second: {before} of 10")
        return 0 < before < 10 and _avoids_direct_traffic(first, second)
