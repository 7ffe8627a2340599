"""What a token costs at each of SGLang's page sizes, in the bridge, on the bus and in the consumer."""

import random
import time

import msgspec

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus_sglang import native_hash

PROMPT, PROMPTS, HELD = 2048, 768, 512  # the cache holds a million tokens
LARGEST = 1 << 20


def messages(prompts: list[list[int]], page: int) -> list[list[bytes]]:
    """Each stores a prompt, and evicts the oldest one once the cache is full."""
    chains = [native_hash.on_the_wire(native_hash.digests(prompt, page)) for prompt in prompts]
    made = []
    for number, (prompt, hashes) in enumerate(zip(prompts, chains, strict=True)):
        events = [{"type": "BlockRemoved", "block_hashes": chains[number - HELD]}] if number >= HELD else []
        store = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": prompt, "block_size": page}
        events.append({"type": "BlockStored", **store})
        made.append([b"", number.to_bytes(8), msgspec.msgpack.encode([0.0, events, 0])])
    return made


class Link:
    name, relayed = "the benchmark", False

    def ask(self, request: bytes) -> None:
        raise RuntimeError("the consumer asked for a snapshot, so it lost its place")


def measure(prompts: list[list[int]], page: int) -> tuple[float, ...]:
    frames, canonical, engine = messages(prompts, page), canonical_hash(b""), installed().engine("sglang")
    payloads: list[bytes] = []
    publisher = Publisher(
        canonical, first_epoch=1, heartbeat=1.0, clock=float, send=lambda _, sent: payloads.append(sent)
    )
    feed = Feed(publisher, Profile("w", engine, engine.options(), "m"), RankIdentity("w"))
    feed.on_connection(True, 0.0)
    follower, link = Follower(canonical, clock=float, random=random.Random(0)), Link()

    start = time.process_time()
    for message in frames:
        feed.on_frames(message, 0.0)
        publisher.flush(LARGEST)
    bridged = time.process_time()
    for payload in payloads:
        follower.receive(link, payload)
    consumed = time.process_time()

    view = View(follower)
    assert view.match([*prompts[-1], 0], "m") == {"w": PROMPT}
    assert view.match([*prompts[0], 0], "m") == {}
    (worker,) = publisher.workers.values()
    stored, held = PROMPT * PROMPTS, PROMPT * HELD
    return (
        (bridged - start) * 1e9 / stored,
        worker.ledger.native.bytes / held,
        sum(len(message[2]) for message in frames) / stored,
        sum(map(len, payloads)) / stored,
        (consumed - bridged) * 1e9 / stored,
        follower.index.bytes(0) / held,  # the only worker
    )


def main() -> None:
    rng = random.Random(1)
    prompts = [rng.choices(range(128_000), k=PROMPT) for _ in range(PROMPTS)]
    print("For each token: time and traffic for one stored, memory for one held. Traffic is simulated.")
    titles = ("page", "bridge ns", "bridge B", "engine B", "bus B", "consumer ns", "consumer B")
    print(*(f"{title:>12}" for title in titles))
    for page in (1, 16, 64):
        print(f"{page:>12}", *(f"{figure:>12.1f}" for figure in measure(prompts, page)))


if __name__ == "__main__":
    main()
