"""A program written against kvbus 0.1.0. It stands for users' code, so it is never updated.

It follows the bus that its argument names, and answers each JSON line on stdin with one on stdout.
"""

import dataclasses
import json
import sys

import kvbus
from kvbus.selection import Request, Selector, Settings, Worker, make_policy


def package(index):
    return kvbus.__file__


def workers(index):
    return {name: dataclasses.asdict(status) for name, status in index.workers().items()}


def hashes(index):
    tokens, media = list(range(1000, 1050)), [kvbus.Media("cat", 20)]
    return {
        "plain": kvbus.block_hashes(tokens, 16, "org/model"),
        "scoped": kvbus.block_hashes(tokens, 16, "org/model", "sql", "tenant-a", media, secret=b"a secret"),
    }


def cached(index, worker, model, tokens, adapter, salt, media):
    index.wait_ready(timeout=30)
    media = [kvbus.Media(item["id"], item["offset"]) for item in media]
    nothing = kvbus.TierMatch(0, 0, 0, 0)
    status = index.workers()[worker]

    matches = index.match(tokens, model=model, adapter=adapter, salt=salt, media=media)
    tiers = index.match_by_tier(tokens, model, adapter, salt, media)
    gpu, cpu, disk, remote = tiers.get(worker, nothing)
    assert gpu <= cpu <= disk <= remote
    batch = index.match_batch([[], tokens], model, adapter, [None, salt], [[], media])
    why = index.explain(tokens, model, adapter=adapter, salt=salt, media=media)[worker]
    assert why.reason
    assert why.accuracy in ("exact", "at_least", "at_most", "estimate")
    size = status.block_size or 16
    blocks = kvbus.block_hashes(tokens, size, model, adapter=adapter, salt=salt, media=media)
    return {
        "match": matches.get(worker, 0),
        "match_by_tier": remote,
        "match_batch": int(batch.tokens[1, batch.workers.index(worker)]),
        "match_hashes": index.match_hashes(blocks, size, len(tokens)).get(worker, nothing).remote,
        "explain": why.tokens,
        "selection": select(worker, model, tokens, tiers),
    }


def select(worker, model, tokens, tiers):
    """Routes between the worker and a cold one, and gives the hit that the choice expects."""
    selector = Selector(make_policy("kv", {"overlap_credit": 8}), Settings(hash_tokens=16), seed=1)
    selector.set_workers([Worker("cold"), Worker(worker)])
    blocks = kvbus.block_hashes(tokens, selector.settings.hash_tokens, model=model)
    choice = selector.reserve(Request("r1", len(tokens), tiers, blocks), 0.0)
    assert selector.loads(0.0)[choice.worker].requests == 1
    assert selector.prefill_complete("r1", 1.0)
    assert selector.release("r1", 2.0)
    assert (selector.loads(2.0)[choice.worker].requests, selector.waiting, selector.expired) == (0, 0, 0)
    return choice.cached_tokens


if __name__ == "__main__":
    questions = {each.__name__: each for each in (package, workers, hashes, cached)}
    with kvbus.connect(sys.argv[1]) as connected:
        for line in sys.stdin:
            question, arguments = json.loads(line)
            print(json.dumps(questions[question](connected, **arguments)), flush=True)
