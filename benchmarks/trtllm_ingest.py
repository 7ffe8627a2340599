"""TensorRT-LLM ingest beside a typed decode of the same JSON: python -m benchmarks.trtllm_ingest"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

import msgspec

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.plugin import Prompt
from kvbus_trtllm import Options, Trtllm

BLOCK, BLOCKS, CAPACITY, EVENTS_IN_A_POLL, ROUNDS = 32, 30_000, 8192, 16, 5
ADAPTERS = {f"adapter-{number}": number for number in range(1, 9)}
SALTS = tuple(f"tenant-{number}" for number in range(8))


class Load(NamedTuple):
    name: str
    manager: int
    algo: Any = "v1_block_key"
    scoped: bool = False  # every request has an adapter and a salt
    first_id: int = 0
    lengths: tuple[int, int] = (256, 4096)  # of prompts, in tokens


LOADS = [
    Load("V1, unscoped", 1),
    Load("V1, scoped", 1, scoped=True),
    Load("V2 v1_block_key, unscoped", 2),
    Load("V2 v1_block_key, scoped", 2, scoped=True),
    Load("V2 v2_sha256, unscoped", 2, "v2_sha256"),
    Load("V2 v2_sha256, scoped", 2, "v2_sha256", scoped=True),
    Load("V1, scoped, short prompts", 1, scoped=True, lengths=(128, 512)),
    Load("V1, scoped, after a loss", 1, scoped=True, first_id=1),
]


class Token(msgspec.Struct, gc=False):
    token_id: int
    token_extra_id: int


class Block(msgspec.Struct, gc=False):
    block_hash: int | str
    tokens: list[Token]
    cache_salt: str | None
    cache_level: int
    priority: int
    mm_keys: list[Any]


class Data(msgspec.Struct, gc=False):
    type: str
    parent_hash: int | str | None = None
    blocks: list[Block] = []
    block_hashes: list[int | str] = []


class Event(msgspec.Struct, gc=False):
    event_id: int
    data: Data


def traffic(load: Load) -> Iterator[dict[str, Any]]:
    """Prompts that share nothing, so that every store needs its scope worked out. The oldest are evicted."""
    random, cached, held, stored = Random(0), deque[Any](), 0, 0
    rule: Any = "stdhash" if load.manager == 1 else "sha256"
    options = Options(adapters=ADAPTERS, hash_algo=load.algo, salt_rule=rule)
    yield {"type": "created", "num_blocks_per_cache_level": [CAPACITY, 0]}
    while stored < BLOCKS:
        tokens = random.choices(range(150_000), k=random.randint(*load.lengths))
        adapter, salt = (random.choice([*ADAPTERS]), random.choice(SALTS)) if load.scoped else (None, None)
        hashes = Trtllm().native_hashes(Prompt(tokens, adapter, salt), BLOCK, options)
        cached.append(hashes)
        held, stored = held + len(hashes), stored + len(hashes)
        while held > CAPACITY:
            held -= len(cached[0])
            yield {"type": "removed", "block_hashes": cached.popleft()[::-1]}
        blocks = [
            {
                "type": "stored_block",
                "block_hash": block,
                "tokens": [
                    {"type": "unique_token", "token_id": token, "token_extra_id": 0}
                    for token in tokens[number * BLOCK : (number + 1) * BLOCK]
                ],
                "cache_salt": salt if load.manager == 1 else None,
                "cache_level": 0,
                "priority": 35,
                "mm_keys": [],
            }
            for number, block in enumerate(hashes)
        ]
        yield {"type": "stored", "parent_hash": None, "blocks": blocks}


def bodies_of(load: Load) -> list[bytes]:
    envelope = {"window_size": 8192} | (
        {"hash_algo": load.algo, "layer_group_id": 0} if load.manager == 2 else {}
    )
    events = [
        msgspec.json.encode({"event_id": number, "data": data} | envelope)
        for number, data in enumerate(traffic(load), load.first_id)
    ]
    polls = range(0, len(events), EVENTS_IN_A_POLL)
    return [b"[" + b",".join(events[at : at + EVENTS_IN_A_POLL]) + b"]" for at in polls]


def decode(bodies: list[bytes]) -> None:
    decoder = msgspec.json.Decoder(list[Event])
    for body in bodies:
        decoder.decode(body)


def ingest(bodies: list[bytes]) -> None:
    """From an HTTP body to the encoded stream."""
    publisher = Publisher(
        canonical_hash(b""), first_epoch=1, heartbeat=1.0, clock=float, send=lambda *_: None
    )
    options = Options(adapters=ADAPTERS, salts=SALTS, tokens_per_block=BLOCK)
    feed = Feed(publisher, Profile("w", Trtllm(), options, "m"), RankIdentity("w"))
    for body in bodies:
        feed.on_message(None, body, 0.0)
        publisher.flush(1 << 20)
    counters = feed.workers[0].ledger.counters()
    assert counters["gpu"] == counters["held"] > CAPACITY // 2, counters


def cpu_seconds(work: Callable[[list[bytes]], None], bodies: list[bytes]) -> float:
    start = time.process_time()
    work(bodies)
    return time.process_time() - start


def main() -> None:
    print(f"{'load':28} {'MB':>4} {'kvbus blocks/s':>15} {'msgspec blocks/s':>17} {'time ratio':>11}")
    for load in LOADS:
        bodies = bodies_of(load)
        blocks = sum(body.count(b"stored_block") for body in bodies)
        rounds = [(cpu_seconds(ingest, bodies), cpu_seconds(decode, bodies)) for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        size = sum(map(len, bodies)) / 1e6
        rates = f"{blocks / ours:15,.0f} {blocks / theirs:17,.0f}"
        print(f"{load.name:28} {size:4.0f} {rates} {ours / theirs:11.2f}")


if __name__ == "__main__":
    main()
