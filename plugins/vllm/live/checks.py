"""Each check starts its servers, and returns whether kvbus was right."""

import json

from recorder.layouts import PLAIN
from recorder.workload import Prompt

from harness.processes import KVBUS, kvbus
from harness.waiting import until
from live.comparison import Comparison
from live.routing import direct_traffic, replayed_trace
from live.servers import BUILD, MODEL, ROUTER, Processes, Server, call, workers

_REQUESTS = 120


def _doctor_says(words, *arguments):
    output = kvbus("doctor", *arguments).stdout
    print(output, end="")
    return words in output


def _layout(processes, model, about):
    server = Server(processes, model)
    processes.router(f"vllm={server.url}")
    comparison = Comparison([server]).run(_REQUESTS)
    comparison.save(model, about)
    return all([comparison.report(model), _doctor_says("faults: 0", f"vllm={server.url}", "--probe")])


def gemma4(processes):
    return _layout(
        processes, "gemma4", "A tiny Gemma 4, whose window's blocks are half as long as full attention's."
    )


def mistral(processes):
    return _layout(processes, "mistral", "A tiny Mistral, all of whose layers have a window of 64 tokens.")


def lmcache(processes):
    server = Server(processes, "llama", blocks=40, **processes.lmcache())
    processes.router(f"vllm={server.url}")
    comparison = Comparison([server], scopes=(PLAIN,)).run(_REQUESTS)
    kept = Prompt(tuple(range(1000, 1200)))
    comparison.send(kept)
    comparison.send(Prompt((1,)))  # LMCache's events come only while the engine takes steps
    call(f"{server.url}/reset_prefix_cache", {})
    comparison.send(Prompt((1,)))
    after_reset = comparison.send(kept)
    print(f"after a reset of the GPU's cache: predicted {after_reset[0]}, reported {after_reset[1]}")
    comparison.save(
        "lmcache", "A tiny Llama with LMCache's server, in chunks of 64, and a reset of the GPU's cache."
    )
    salted = Comparison([server], seed=2).run(_REQUESTS)
    passed = comparison.report("lmcache"), salted.report("lmcache with salts", exact=False)
    return all(passed) and after_reset == (192, 192)


def one_host(processes):
    """Two servers of a release that does not report its endpoints. The one on the default HTTP port has 5557."""
    first, second = Server(processes, "llama"), Server(processes, "llama", port=8001, events=5567)
    urls = f"vllm={first.url}", f"vllm={second.url}"
    passed = [_doctor_says("shared_endpoint", *urls, "--wait", 1)]
    with Processes(processes.name, None) as guessing:
        guessing.router(*urls, "--policy", "round_robin")
        until(lambda: len(workers()) == 2 and workers()[second.name]["state"] == "unheard")
        passed.append(Comparison([first]).run(30).report("given only URLs", exact=False))
        passed.append(workers()[first.name]["accuracy"] == "exact")  # its own requests have confirmed it
    with Processes(processes.name, None) as told:
        told.router(urls[0], f"{urls[1]},events=5567,replay=5568")
        until(lambda: [each["accuracy"] for each in workers().values()] == ["exact"] * 2)
        call(f"{second.url}/v1/completions", {"model": MODEL, "prompt": list(range(100)), "max_tokens": 1})
        comparison = Comparison([first, second], seed=2)
        passed.append(comparison.send(Prompt(tuple(range(100)))) == (96, 96))
        passed.append(comparison.run(_REQUESTS).report("given the ports"))
    return all(passed)


def _turn(url, messages):
    """Send a chat, and add a reply and a question to it. Return the predicted and the reported hit."""
    headers, answer = call(
        f"{url}/v1/chat/completions", {"model": MODEL, "messages": messages, "max_tokens": 1}
    )
    question = f"Question {len(messages)} of {id(messages)}: " + "and what then? " * 12
    messages += [{"role": "assistant", "content": "An answer. " * 12}, {"role": "user", "content": question}]
    cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return int(headers.get("X-Kvbus-Predicted-Tokens", 0)), cached


def late_start(processes):
    """The server cached a system prompt before kvbus started, and its replay no longer reaches that far."""
    server, system = (
        Server(processes, "llama", keep=2),
        {"role": "system", "content": "Be brief and kind. " * 50},
    )

    def new_chat(topic):
        return [system, {"role": "user", "content": f"Tell me about {topic}. " * 12}]

    _turn(server.url, new_chat("rivers"))
    for first in range(1000, 1004):
        call(f"{server.url}/v1/completions", {"model": MODEL, "prompt": [first] * 40, "max_tokens": 1})
    hot = BUILD / "hot.jsonl"
    hot.write_text(json.dumps({"messages": new_chat("anything")}))
    passed = []
    for topic, flags in ("lakes", []), ("hills", ["--prompts", hot]):
        with Processes(processes.name, None) as started:
            if flags:
                started.start("bridge", 7600, *KVBUS, "bridge", f"vllm={server.url}", *flags)
                until(lambda: "hot prompts are known" in (BUILD / f"{processes.name}.bridge.log").read_text())
            started.router(*([] if flags else [f"vllm={server.url}"]))
            chat, turns = new_chat(topic), []
            for _ in range(4):
                before = workers()[server.name]["counters"].get("gpu", 0)
                turns.append(_turn(ROUTER, chat))
                until(lambda before=before: workers()[server.name]["counters"].get("gpu", 0) > before)
        print(
            f"late start, {'a bridge with --prompts' if flags else 'a router'}: predicted and reported {turns}"
        )
        passed.append(turns[0][0] == 0 < turns[0][1] and all(ours == theirs for ours, theirs in turns[1:]))
    return all(passed)


CHECKS = {
    "gemma4": gemma4,
    "mistral": mistral,
    "lmcache": lmcache,
    "one-host": one_host,
    "late-start": late_start,
    "replayed-trace": replayed_trace,
    "direct-traffic": direct_traffic,
}
