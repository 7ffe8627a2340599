"""The requests and the checks that both engines' hand-offs get."""

import re
from random import Random

from harness.client import STREAMED, fetch
from harness.comparison import Comparison
from harness.processes import kvbus
from harness.router import ROUTER, start_router, workers
from harness.traffic import MODEL, Prompt, words
from harness.waiting import until

ROLES = ("prefill", "decode", "aggregated")
APIS = ("completions", "chat/completions", "responses", "messages")
_random = Random(0)


def new_question():
    return " ".join(words(_random, 100)) + ". What is the capital of France?"


def request_for(api, text, stream=False):
    body = {"model": MODEL, "temperature": 0, "stream": stream}
    if api == "responses":
        return body | {"input": text, "max_output_tokens": 8}
    if api == "completions":
        return body | {"prompt": text, "max_tokens": 8, "min_tokens": 8}  # or it ends at once
    return body | {"messages": [{"role": "user", "content": text}], "max_tokens": 8}


def pair(servers):
    return [servers["prefill"], servers["decode"]]


def route_to_pair(processes, servers, *flags):
    """The arguments name no role, so the engines have to."""
    arguments = [server.argument for server in pair(servers)]
    start_router(processes, *arguments, "--tokenize-timeout", 20, *flags, serving=2)
    until(lambda: sorted(each["role"] for each in workers().values()) == ["decode", "prefill"], workers, 120)


def check_text(servers, api, body):
    """The router's reply, which is returned, must say what the aggregated worker says."""
    reply = fetch(f"{ROUTER}/v1/{api}", body)
    assert reply.text
    assert reply.text == fetch(f"{servers['aggregated'].url}/v1/{api}", body).text
    return reply


def check_predictions(servers, *, chats):
    comparison = Comparison(pair(servers))
    for _ in range(chats):
        chat = Prompt().plus("user", [new_question()])
        for _ in range(4):
            reply = comparison.send(chat.as_chat() | {"max_tokens": 8, "temperature": 0} | STREAMED)
            chat = chat.plus("assistant", [reply.text]).plus("user", words(_random, _random.randint(5, 40)))
    comparison.check()


def check_doctors_probe(servers):
    done = kvbus("doctor", *(server.argument for server in pair(servers)), "--probe", "--wait", 20)
    assert re.search(r"ok +hand_off: ", done.stdout), done.stdout
    assert done.returncode == 0, done.stdout
