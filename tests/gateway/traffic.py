"""Streamed conversations through Envoy."""

import itertools
import json
import random
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from urllib.error import HTTPError

from support.rig import MODEL

_WORDS = ["river", "stone", "lamp", "garden", "window", "paper", "engine", "winter", "bridge", "coffee"]
_numbers = itertools.count()


class Turn(NamedTuple):
    earlier_prompt: int  # tokens in the conversation's last prompt, or 0 in its first turn
    prompt: int
    cached: int  # as the engine reports it
    predicted: int | None


def converse(envoy, turns, words):
    """Hold a new conversation. A request that fails or a stream that is cut raises an error."""
    choose, messages, earlier = random.Random(next(_numbers)).choices, [], 0
    for _ in range(turns):
        messages.append({"role": "user", "content": " ".join(choose(_WORDS, k=words))})
        headers, chunks = _stream(envoy.port, messages)
        reply = "".join(
            each["choices"][0]["delta"].get("content") or "" for each in chunks if each["choices"]
        )
        messages.append({"role": "assistant", "content": reply})
        usage, predicted = chunks[-1]["usage"], headers["X-Kvbus-Predicted-Tokens"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        yield Turn(earlier, earlier := usage["prompt_tokens"], cached, predicted and int(predicted))


@contextmanager
def steady_traffic(envoys, clients=8):
    """Keep conversations going through each Envoy, and give the growing list of their turns. Any failure is raised."""
    turns, done = [], threading.Event()

    def client(envoy):
        while not done.is_set():
            for turn in converse(envoy, turns=3, words=300):
                turns.append(turn)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, envoy) for envoy in itertools.islice(itertools.cycle(envoys), clients)]
        try:
            yield turns
        finally:
            done.set()
        for each in running:
            each.result()


def _stream(port, messages):
    body = {"model": MODEL, "messages": messages, "max_tokens": 3, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=300
        ) as reply:
            *events, last = (
                each.removeprefix("data: ") for each in reply.read().decode().strip().split("\n\n")
            )
    except HTTPError as error:
        raise AssertionError(f"port {port} answered {error.code}: {error.read()}") from None
    assert last == "[DONE]", f"a stream on port {port} was cut after {len(events)} events"
    return reply.headers, [json.loads(each) for each in events]
