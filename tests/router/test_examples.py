import base64
import gzip
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvbus
from harness.ports import free_endpoint, free_ports
from harness.waiting import caught_up, listening, until
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, RECORDINGS, A, worker

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_embedded_router_sends_a_prompt_back_to_its_cache(processes, server):
    engines, bus, port = [server(), server()], free_endpoint(), free_ports(1)
    processes.bridge(bus, *({"engine": "vllm", "url": engine.url} for engine in engines))

    def cached():
        body = json.dumps({"model": MODEL, "prompt": A + END}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body) as reply:
            return json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with kvbus.connect(bus) as index:
        engines[1].ranks[0].wait_for_subscriber()
        engines[1].cache(A + END, {"model": MODEL}, 0)
        until(lambda: index.match(A + END, MODEL))
    with running(sys.executable, EXAMPLES / "embedded_router.py", bus, port):
        until(lambda: listening(port))
        assert [cached() for _ in range(3)] == [16] * 3
    assert not engines[0].seen


@needs_node
def test_the_node_consumer_gives_the_hash_vectors():
    script = f"""
        import {{ readFileSync }} from "node:fs";
        import {{ CanonicalHash }} from "{(EXAMPLES / "node/hash.mjs").as_uri()}";
        for (const vector of JSON.parse(readFileSync(0))) {{
          const hash = new CanonicalHash(vector.secret).prefixes(vector);
          for (const length in vector.hash_at_length) console.log(hash(length).toString());
        }}"""
    vectors = json.loads((EXAMPLES.parent / "schemas/hash-vectors.json").read_text())
    long = {"model": "m", "salt": "s" * 5000, "secret": "k" * 1025, "tokens": [1]}  # past one BLAKE3 chunk
    vectors.append(long | {"hash_at_length": {"1": f"{kvbus.block_hashes(block_size=1, **long)[0]:x}"}})
    command = ["node", "--input-type=module", "--eval", script]
    given = subprocess.run(
        command, input=json.dumps(vectors), capture_output=True, text=True, check=True
    ).stdout
    assert given.split() == [
        str(int(text, 16)) for each in vectors for text in each["hash_at_length"].values()
    ]


@needs_node
@pytest.mark.parametrize("recording", ["vllm-scopes", "vllm-swa"])
def test_the_node_consumer_joins_late_and_gives_the_engines_answers(processes, nats, recording):
    with gzip.open(RECORDINGS[recording]) as file:
        _, *lines = map(json.loads, file)
    secret = {"KVBUS_SECRET": "sesame"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | secret}
    early, late = lines[:100], lines[100:400]

    with ZmqEngine() as engine, kvbus.connect(nats.address, secret="sesame") as index:
        processes.bridge(nats.address, worker(engine), env=secret, heartbeat=0.1)
        engine.wait_for_subscriber()
        for line in early:
            if line["type"] == "message":
                engine.publish(base64.b64decode(line["frames"][2]))
        caught_up(index, "w", engine.sequence)

        with running("node", EXAMPLES / "node/consumer.mjs", nats.address, **pipes) as node:

            def ask(**prompt):
                print(json.dumps(prompt | {"model": MODEL}), file=node.stdin, flush=True)
                return json.loads(node.stdout.readline()).get("w", 0)

            hits = 0
            for line in late:
                if line["type"] == "message":
                    engine.publish(base64.b64decode(line["frames"][2]))
                else:
                    until(lambda line=line: ask(**line) == line["cached_tokens"])
                    hits += line["cached_tokens"] > 0
            assert hits > 20
