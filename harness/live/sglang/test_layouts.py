"""Predictions for each configuration of the server's cache. The router is told nothing but the server's URL."""

import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from harness.client import STREAMED, complete, fetch
from harness.comparison import Comparison
from harness.engines.server import MODELS
from harness.engines.sglang import Sglang
from harness.live.sglang.configurations import CONFIGURATIONS
from harness.live.taps import is_exact
from harness.recordings import write_recording
from harness.router import PATIENT, ROUTER, start_router, workers
from harness.traffic import MODEL, SALTED, TOKEN_IDS, WORDS, Prompt, Scope, Traffic
from harness.waiting import until

SEED = int(os.environ.get("SEED", 1))
BURST = 5  # requests that are sent at once, and not compared
BURST_EVERY = 20
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
# The parts of /server_info that decide the plugin's options, for a recording's header.
SETTINGS = ("page_size", "enable_lora", "enable_hierarchical_cache", "hicache_write_policy")
SCHEDULER_SETTINGS = ("max_mamba_cache_size", "mamba_radix_cache_strategy")


def as_chat_with_tools(prompt):
    return prompt.as_chat() | {"tools": [TOOL]}


def as_chat_with_ids(prompt):
    chat = Prompt(scope=prompt.scope).plus("user", ["The ids replace this."])
    return chat.as_chat() | {"input_ids": list(prompt.tokens)}


# Each way to give a prompt, with its vocabulary and its share of the requests.
FORMS = {
    Prompt.as_chat: (WORDS, 35),
    as_chat_with_tools: (WORDS, 10),
    as_chat_with_ids: (TOKEN_IDS, 5),
    Prompt.as_text: (WORDS, 30),
    Prompt.as_ids: (TOKEN_IDS, 20),
}


class Users:
    """Chats in each of the `FORMS`, some of them salted and some streamed."""

    def __init__(self, adapters):
        self._random = Random(SEED)
        scopes = [Scope(adapter, each.salt) for adapter in (None, *adapters) for each in SALTED]
        self._traffic = {
            form: Traffic(SEED, vocabulary, unit=12, scopes=scopes) for form, (vocabulary, _) in FORMS.items()
        }

    def send(self, count, send_all):
        """Give `count` requests to `send_all`, which returns their replies."""
        forms = self._random.choices(list(FORMS), [share for _, share in FORMS.values()], k=count)
        prompts = [(form, self._traffic[form].next_prompt(variations=0.25)) for form in forms]
        replies = send_all([form(prompt) | self._options() for form, prompt in prompts])
        for (form, prompt), reply in zip(prompts, replies, strict=True):
            vocabulary, _ = FORMS[form]
            self._traffic[form].finish(prompt, [reply.text.strip() or "ok"] if vocabulary is WORDS else [])

    def _options(self):
        options = {"max_tokens": self._random.choice([1, 4, 12, 20]), "temperature": 0}
        return options | (STREAMED if self._random.random() < 0.3 else {})


def send_at_once(bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: complete(ROUTER, body), bodies))


def load_adapter(server, name):
    server.administer("/load_lora_adapter", {"lora_name": name, "lora_path": str(MODELS / "adapter")})
    until(lambda: all(name in each["adapters"] for each in workers().values()), "the new adapter", 60)


def reload_adapter(server, comparison, name):
    """Load an adapter again between two rounds of discovery, so that it never leaves the list of models."""
    prompt = Prompt(scope=Scope(adapter=name)).plus("user", range(2000, 2097))
    body = prompt.as_ids() | {"max_tokens": 1}

    def matches():
        query = {"model": MODEL, "lora_name": name, "token_ids": prompt.tokens}
        return any(each["tokens"] for each in fetch(f"{ROUTER}/match", query).json.values())

    complete(ROUTER, body)
    server.wait_for_router()
    assert matches()
    server.administer("/unload_lora_adapter", {"lora_name": name})
    load_adapter(server, name)
    until(lambda: not matches(), "the blocks of the adapter's earlier load to be dropped", 60)
    until(is_exact)
    server.follow()  # the tap has made its readers start again
    comparison.send(body)


def compare(server, configuration):
    """Send the configuration's traffic, with a flush two thirds of the way through."""
    adapters = ["first"] if configuration.adapters else []
    # SGLang cannot load an adapter at run time if it has several replicas.
    reloads = configuration.adapters and configuration.ranks == 1
    if reloads:
        load_adapter(server, "second")
        adapters.append("second")
    comparison = Comparison([server])
    users = Users(adapters)
    for number in range(configuration.requests):
        if number == 2 * configuration.requests // 3:
            server.wait_for_router()  # SGLang refuses a flush unless it is idle
            server.administer("/flush_cache", {})
        if number == configuration.requests // 3 and reloads:
            reload_adapter(server, comparison, "second")
        if number % BURST_EVERY == BURST_EVERY // 2:
            users.send(BURST, send_at_once)
        users.send(1, lambda bodies: map(comparison.send, bodies))
    return comparison


def header(server, configuration):
    info = fetch(f"{server.url}/server_info").json
    scheduler = info["internal_states"][0]
    pools = {key: size for key, size in scheduler["memory_usage"].items() if key.startswith("token_capacity")}
    state = {key: scheduler[key] for key in SCHEDULER_SETTINGS} | {"memory_usage": pools}
    return {
        "engine": "sglang",
        "version": info["version"],
        "model": MODEL,
        "block_size": info["page_size"],
        "about": f"{configuration.about}; with salts, bursts of concurrent requests and a flush.",
        "origin": f"A real server on a CPU, with the model {configuration.model} and stand-ins for some kernels. "
        "Each answer is a response's cached_tokens. `make live-sglang` records it.",
        "config": {key: info[key] for key in SETTINGS} | {"internal_states": [state]},
    } | ({"options": {"tap": True}} if configuration.serves_snapshots else {})


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_predictions(processes, tmp_path, name):
    configuration = CONFIGURATIONS[name]
    flags = ["--max-total-tokens=3072", "--context-length=2560", *configuration.flags.split()]
    if configuration.adapters:
        flags += ["--lora-paths", f"first={MODELS / 'adapter'}"]
    server = Sglang(
        processes,
        configuration.model,
        flags=flags,
        ranks=configuration.ranks,
        tap=configuration.tap,
        fork=configuration.fork,
        overlap=configuration.overlap,
        own_events=bool(configuration.events) or not configuration.serves_snapshots,
        events=configuration.events,
        variables={} if configuration.socket else {"KVBUS_TAP_PORT": "none"},
    ).wait()
    start_router(processes, server.argument, *PATIENT, serving=configuration.ranks, quick_heartbeats=True)
    if configuration.serves_snapshots:
        server.follow()
    comparison = compare(server, configuration)
    if configuration.can_be_recorded:
        path = tmp_path / f"sglang-live-{name}.jsonl.gz"
        write_recording(path, header(server, configuration), comparison.recording())

    comparison.check(exact=configuration.accuracy == "exact")
    assert comparison.accuracies == {configuration.accuracy}
    # The multimodal model is there for its second start token, and no other may have one.
    longer = [each.reply.prompt_tokens != len(server.tokens_of(each.body)) for each in comparison.outcomes]
    assert any(longer) == configuration.multimodal
