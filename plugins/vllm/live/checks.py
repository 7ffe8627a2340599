"""Each check starts its servers, and returns whether kvbus was right."""

from recorder.layouts import PLAIN
from recorder.workload import Prompt

from live.comparison import Comparison
from live.servers import MODEL, Processes, Server, call, workers
from support.processes import kvbus
from support.waiting import until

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


CHECKS = {"gemma4": gemma4, "mistral": mistral, "lmcache": lmcache, "one-host": one_host}
