"""Real clients through `kvbus router`, before two real servers of one engine: make live-vllm-clients

It runs in a network namespace of its own, as the engines publish their events on every interface.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count, product
from pathlib import Path

from conversations import MODEL, Chat, Messages, Responses, comparable
from processes import VLLM_VARIABLES, fetch, start, wait_for, wait_until_serving

BUILD, ROUTER = Path("build/live-clients").absolute(), "http://127.0.0.1:8090"
PORTS, TURNS = (8001, 8002), 4
_conversations = count()


def events_config(port):
    ports = {"endpoint": f"tcp://*:{port + 100}", "replay_endpoint": f"tcp://*:{port + 200}"}
    return ports | {"publisher": "zmq"}


def vllm_command(environment, port):
    flags = (
        "--dtype float32 --enforce-eager --block-size 32 --num-gpu-blocks-override 2048 "
        "--enable-prompt-tokens-details --enable-auto-tool-choice --reasoning-parser deepseek_r1"
    )
    flags += " --enable-scale-out" if port == PORTS[0] else ""  # the render routes
    events = json.dumps(events_config(port) | {"enable_kv_cache_events": True})
    command = [
        environment / "bin/vllm",
        "serve",
        BUILD / "model",
        *flags.split(),
        "--kv-events-config",
        events,
    ]
    return command, VLLM_VARIABLES | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}


def sglang_command(environment, port, model=BUILD / "model"):
    flags = (
        "--dtype float32 --device cpu --attention-backend torch_native --grammar-backend none --page-size 16 "
        "--max-total-tokens 32768 --max-running-requests 4 --sleep-on-idle --skip-server-warmup "
        "--disable-overlap-schedule --enable-cache-report"
    )
    command = [
        environment / "bin/python",
        "plugins/sglang/live/engine/serve.py",
        "--model-path",
        model,
    ]
    command += [*flags.split(), "--kv-events-config", json.dumps(events_config(port))]
    variables = dict.fromkeys(
        ("SGLANG_USE_CPU_ENGINE", "LIVE_SGLANG_FORK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"), "1"
    )
    return command, variables | {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}"}


def workers():
    return json.loads(fetch(f"{ROUTER}/workers"))


@contextmanager
def router(engine, ports):
    # This vLLM does not say where its events are.
    told = {port: f",events={port + 100},replay={port + 200}" if engine == "vllm" else "" for port in ports}
    command = [
        sys.executable,
        "-m",
        "kvbus",
        "router",
        *(f"{engine}=http://127.0.0.1:{p}{told[p]}" for p in ports),
    ]
    with ExitStack() as stack:
        start(stack, BUILD / f"{engine}.router.log", *command, "--tokenize-timeout", "60")
        wait_for(lambda: [each["state"] for each in workers().values()] == ["live"] * len(ports))
        yield


def converse(kind, stream):
    """Return whether each answer was as it is directly, and each later turn hit the cache just as predicted."""
    talk = kind(f"This is conversation {next(_conversations)}. " + "Use the tool for every word. " * 8)
    same, predicted, cached = 0, [], []
    for _ in range(TURNS):
        answer = talk.ask(ROUTER, stream)
        predicted.append(int(talk.headers.get("X-Kvbus-Predicted-Tokens", -1)))
        cached.append(talk.cached(answer))
        direct = talk.ask(f"http://{talk.headers['X-Kvbus-Worker']}", stream)
        if comparable(answer) == comparable(direct):
            same += 1
        else:
            print(f"through the router: {comparable(answer)}\ndirectly: {comparable(direct)}")
        talk.go_on(answer)
    name = f"{kind.__name__}, {'streamed' if stream else 'whole'}"
    print(f"  {name}: {same} of {TURNS} as directly; predicted {predicted}, and the engine had {cached}")
    return same == TURNS and predicted == cached and cached == sorted(set(cached))


def follow_stored_responses():
    client, reached = Responses("").openai(ROUTER), []
    for number in range(6):
        first = client.responses.with_raw_response.create(model=MODEL, input=f"{number} rivers", store=True)
        name = first.parse().id
        later = client.responses.with_raw_response.create(
            model=MODEL, input="More?", previous_response_id=name
        )
        again = client.responses.with_raw_response.retrieve(name)
        assert again.parse().output == first.parse().output
        reached.append({each.headers["X-Kvbus-Worker"] for each in (first, later, again)})
    print(f"  stored responses: the follow-ups of each reached {reached}")
    return all(len(each) == 1 for each in reached)


def bench_serve(environment):
    flags = f"--base-url {ROUTER} --dataset-name random --random-input-len 200 --random-output-len 8 --num-prompts 40"
    command = [environment / "bin/vllm", "bench", "serve", *flags.split()]
    done = subprocess.run(command, env=os.environ | VLLM_VARIABLES, capture_output=True, text=True)
    (BUILD / "bench-serve.log").write_text(done.stdout + done.stderr)
    served = re.search(r"Successful requests: +(\d+)", done.stdout)
    print(f"  vllm bench serve with no --model: {served and served[1]} of 40 requests succeeded")
    return bool(served) and served[1] == "40"


def avoid_a_frozen_core(server):
    """Stop the first server's engine core, and leave its HTTP server running."""
    children = ["pgrep", "--parent", str(server.pid), "EngineCor"]
    os.kill(core := int(subprocess.check_output(children)), signal.SIGSTOP)
    try:
        wait_for(lambda: workers()[f"127.0.0.1:{PORTS[0]}"]["state"] == "down", 60)
        fetch(f"http://127.0.0.1:{PORTS[0]}/health")
        talk, reached = Chat(""), set()
        for number in range(10):
            talk.system = f"{number} is frozen."
            talk.ask(ROUTER, stream=False)
            reached.add(talk.headers["X-Kvbus-Worker"])
    finally:
        os.kill(core, signal.SIGCONT)
    print(f"  with a frozen core at port {PORTS[0]}, whose /health answers, 10 chats reached {reached}")
    return reached == {f"127.0.0.1:{PORTS[1]}"}


def checks(engine, environment, servers):
    def conversations():
        return [converse(*each) for each in product((Chat, Responses, Messages), (False, True))]

    print(f"{engine}, two servers, tokens from {'the render routes' if engine == 'vllm' else '/tokenize'}")
    with router(engine, PORTS):
        yield from conversations()
        yield follow_stored_responses()
        if engine == "vllm":
            yield bench_serve(environment)
            yield avoid_a_frozen_core(servers[0])
    if engine == "vllm":
        print("vllm, one server, tokens from /tokenize")
        with router(engine, PORTS[1:]):
            yield from conversations()


def main(engine, environment):
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        servers = []
        for port in PORTS:
            command, variables = {"vllm": vllm_command, "sglang": sglang_command}[engine](environment, port)
            if engine == "sglang":
                command += ["--enable-response-store", "--reasoning-parser", "deepseek-r1"]
            command += f"--host 127.0.0.1 --port {port} --served-model-name {MODEL} --tool-call-parser hermes".split()
            servers.append(start(stack, BUILD / f"{engine}-{port}.log", *command, env=variables))
        for port, server in zip(PORTS, servers, strict=True):
            wait_until_serving(server, f"http://127.0.0.1:{port}")
        if failed := list(checks(engine, environment, servers)).count(False):
            sys.exit(f"{failed} checks failed; the logs are in {BUILD}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
