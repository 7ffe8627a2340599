"""Streamed conversations through Envoy."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

from harness.client import STREAMED, complete
from harness.traffic import Prompt, words

_seeds = itertools.count()


class Turn(NamedTuple):
    earlier_prompt: int  # tokens in the conversation's last prompt, or 0 in its first turn
    cached: int  # as the engine reports it
    predicted: int | None


def converse(envoy, turns, length):
    """Hold a new conversation, with `length` words in each question. A failure or a cut stream raises an error."""
    random = Random(next(_seeds))
    chat = Prompt()
    earlier = 0
    for _ in range(turns):
        chat = chat.plus("user", words(random, length))
        reply = complete(envoy.url, chat.as_chat() | STREAMED | {"max_tokens": 3, "temperature": 0})
        assert reply.raw.endswith("data: [DONE]\n\n"), f"a stream from {envoy.url} was cut"
        yield Turn(earlier, reply.cached_tokens, reply.predicted_tokens)
        chat = chat.plus("assistant", [reply.text])
        earlier = reply.prompt_tokens


@contextmanager
def steady_traffic(envoys, clients=8):
    """Keep conversations going through each Envoy, and give the growing list of their turns. Any failure is raised."""
    turns, done = [], threading.Event()

    def client(envoy):
        while not done.is_set():
            for turn in converse(envoy, turns=3, length=300):
                turns.append(turn)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, envoy) for envoy in itertools.islice(itertools.cycle(envoys), clients)]
        try:
            yield turns
        finally:
            done.set()
        for each in running:
            each.result()
