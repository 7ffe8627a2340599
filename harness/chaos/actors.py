"""An engine or a consumer as a process. Each line of JSON on standard input gets one in answer."""

import json
import logging
import select
import sys
from random import Random

import kvbus
from support.cache_engine import CacheEngine, prompts
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import batch

DEPTH = 40
PROMPTS = prompts(300, DEPTH, Random(1))


def commands(wait):
    """Gives each command as it comes, and None whenever `wait` seconds pass with none."""
    while True:
        line = sys.stdin.readline() if select.select([sys.stdin], [], [], wait)[0] else None
        if line == "":
            return
        yield line and json.loads(line)[0]


def engine(events, replay):
    cache, rng, busy = CacheEngine(2000), Random(), True
    sockets = ZmqEngine(events, replay)
    for command in commands(0.005):
        if busy:
            sockets.publish(batch(*cache.serve(rng.choice(PROMPTS), rng.randint(1, DEPTH))))
        if command:
            busy = command == "work"
            print(json.dumps([] if busy else [cache.cached(prompt) for prompt in PROMPTS]), flush=True)


def consumer(address):
    logging.disable()
    rng = Random()
    with kvbus.connect(address) as index:
        for command in commands(0.01):
            index.match(rng.choice(PROMPTS), model=MODEL)
            if command:
                live = {name: w.accuracy for name, w in index.workers().items() if w.state == "live"}
                answers = (
                    [index.match(prompt, model=MODEL) for prompt in PROMPTS] if command == "answers" else []
                )
                print(json.dumps([live, answers]), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
