"""Mutated input to everything that parses. `make fuzz` runs far more of it, under the sanitizers."""

import os
from array import array
from contextlib import suppress
from itertools import islice
from pathlib import Path
from random import Random
from unittest.mock import Mock

import msgspec
import pytest

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.native import _native
from kvbus.plugin import Tokens
from kvbus.stream import codec
from kvbus.stream.messages import Fetch, Ping, Reset
from kvbus.tools.pipeline import Pipeline
from kvbus.tools.recordings.format import Probe, RecordedMessage, Recording
from kvbus.tools.recordings.verify import profile_of
from kvbus.upstream.parsing import U32
from support.models import apply_changes
from support.rig import answers_to, checkpoint_of

ROUNDS = int(os.environ.get("ROUNDS", "10"))
RECORDINGS = sorted(Path(__file__).parents[2].glob("plugins/**/*.jsonl.gz"))
EXTREMES = [
    0,
    1,
    -1,
    2,
    16,
    2**16,
    2**31,
    2**32,
    2**63 - 1,
    2**64 - 1,
    None,
    "",
    b"",
    [],
    {},
    [[]],
    1.5,
    True,
]

pytestmark = pytest.mark.timeout(max(120, ROUNDS))


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other, size = (
            rng.randrange(len(data) + 1),
            rng.randrange(len(data) + 1),
            rng.choice([1, 1, 4, 8, 33]),
        )
        new = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), data[other : other + size]])
        data[at : at + rng.choice([size, size, size, 0, 9999])] = new
    return bytes(data)


def mutate_value(value, rng):
    """Keeps the encoding valid, so that the change reaches the code behind the decoder."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        siblings = list(value.values()) if isinstance(value, dict) else value
        value[key] = rng.choice(siblings) if rng.random() < 0.1 else mutate_value(value[key], rng)
        return value
    return (
        mutate_bytes(value, rng) if isinstance(value, bytes) and rng.random() < 0.9 else rng.choice(EXTREMES)
    )


def mutate(data, rng):
    for encoding in (msgspec.msgpack, msgspec.json) if rng.random() < 0.7 else ():
        with suppress(ValueError, RecursionError):
            return encoding.encode(mutate_value(encoding.decode(data), rng))
    return mutate_bytes(data, rng)


class Case:
    def __init__(self, path):
        self.recording = Recording.open(path)
        records = list(islice(self.recording, 150))
        self.messages = [record.frames for record in records if isinstance(record, RecordedMessage)][:40]
        self.prompts = [record.tokens for record in records if isinstance(record, Probe)][:3]

    def feed(self):
        pipeline = Pipeline()
        return pipeline, Feed(
            pipeline.publisher, profile_of(self.recording, "w"), RankIdentity("w"), one_rank=True
        )

    def play(self, pipeline, feed, change=lambda payload: payload):
        for *head, payload in self.messages:
            feed.on_message(int.from_bytes(head[1]) if head else None, change(payload), 0)
            pipeline.settle(heartbeats=False)
        native = feed.workers[0].ledger.native
        entries = apply_changes({}, *native.snapshot())
        assert native.count == len(entries)
        assert native.digest == sum(value * (2 * (mark & 7) + 1) for value, mark in entries.items()) % 2**64


@pytest.fixture(scope="module", params=RECORDINGS, ids=lambda path: path.name.split(".")[0])
def case(request):
    return Case(request.param)


def test_the_token_parsers_agree_with_msgspec_on_damaged_input():
    rng, parsed = Random(0), 0
    for _ in range(ROUNDS * 500):
        tokens = [rng.randrange(2 ** rng.choice([6, 15, 17, 17, 62])) for _ in range(rng.randrange(20))]
        for parse, data in (
            (Tokens.from_msgpack, msgspec.msgpack.encode(rng.choice([tokens, [[1, 2], [2, 3]]]))),
            (
                lambda raw: Tokens.from_json([raw], "id")[0],
                msgspec.json.encode([{"a": "\\", "id": t} for t in tokens]),
            ),
        ):
            with suppress(ValueError):
                # With no terminator after it, so that a read past the end is seen.
                assert all(
                    0 <= token < 2**63 for token in parse(array("B", mutate_bytes(data, rng))).tolist()
                )
                parsed += 1
        Tokens.pack_msgpack(array("B", mutate_bytes(msgspec.msgpack.encode({"id": tokens * 4}), rng)), "id")
        events = [{"type": "R", "h": [token], "m": [None]} for token in tokens] + [
            {"h": tokens * 4, "n": [None] * 20}
        ]
        message = array("B", mutate_bytes(msgspec.msgpack.encode([0, events]), rng))
        Tokens.pack_msgpack(message, "id", hashes="h", nils="n", removal="R")
        ids = [t % 10 ** rng.randint(1, 9) for t in tokens * 4]
        text = mutate_bytes(msgspec.json.encode({"a": '\\"', "id": ids}), rng)
        packed, start, stop = _native.lift_json(array("B", text), "id")
        assert not stop or array("I", packed).tolist() == msgspec.json.decode(b"[%s]" % text[start:stop])
    assert parsed > ROUNDS


def test_a_long_array_is_lifted_exactly_when_msgspec_reads_it_as_token_ids():
    rng = Random(0)
    for _ in range(ROUNDS * 200):
        digits = rng.choice([1, 5, 6, 6, 7, 8])
        ids = [rng.randrange(10 ** rng.randint(1, digits)) for _ in range(rng.choice([30, 100, 100, 1500]))]
        items = bytearray(rng.choice([",", ", "]).join(map(str, ids)).encode())
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(items))
            items[at : at + rng.randrange(2)] = rng.choice(b"00,,  9/:-.e\n\xb0").to_bytes()
        packed, _, stop = _native.lift_json(array("B", b'{"":[%b]}' % items), "")
        try:
            expected = msgspec.json.decode(b"[%b]" % items, type=list[U32])
        except msgspec.DecodeError:
            assert not stop
        else:
            assert array("I", packed).tolist() == expected or b"-0" in items


def test_damaged_engine_events_crash_nothing(case):
    for seed in range(ROUNDS):
        rng = Random(seed)
        case.play(
            *case.feed(), lambda payload, rng=rng: mutate(payload, rng) if rng.random() < 0.3 else payload
        )


def test_a_damaged_checkpoint_crashes_nothing(case):
    pipeline, feed = case.feed()
    case.play(pipeline, feed)
    body, rng = b"".join(checkpoint_of(feed)[1:]), Random(0)
    for _ in range(ROUNDS):
        saved = msgspec.msgpack.decode(body)
        ledger = saved["ranks"][0]["ledger"]
        ledger["native"] = mutate_bytes(ledger["native"], rng)
        pipeline, feed = case.feed()
        spoilt = rng.choice([msgspec.msgpack.encode(saved), mutate(body, rng)])
        with suppress(ValueError):
            feed_state.resume(feed, file_format.decode(b"".join(file_format.with_header(spoilt))))
        case.play(pipeline, feed)


def test_damaged_payloads_and_requests_crash_nothing():
    case, rng, sent = Case(RECORDINGS[-1]), Random(0), []
    pipeline, feed = case.feed()
    for *head, payload in case.messages:
        feed.on_message(int.from_bytes(head[1]), payload, 0)
        sent += codec.encode([*feed.workers[0].updates(50), feed.workers[0].heartbeat(3)], 0)
    requests = [codec.encode_one(message) for message in (Fetch("w", 1, 0, 0), Fetch("w", 1, 0, 50))]
    sent += [page for request in requests for page in answers_to(request, pipeline.publisher, feed, 450)]
    requests += map(codec.encode_one, (Reset("w", 1, 0, "x"), Ping("w", 1, 0, 7)))
    sent += answers_to(requests[-1], pipeline.publisher, feed, 450)
    peer = Mock(name="peer", relayed=False)
    for _ in range(ROUNDS * 10):
        follower = Follower(canonical_hash(), float, rng, max_memory=1 << 24)
        for payload in sent:
            follower.receive(peer, mutate(payload, rng) if rng.random() < 0.1 else payload)
        for prompt in case.prompts:
            assert all(
                why.tokens <= len(prompt)
                for why in View(follower).explain(prompt, feed.profile.model).values()
            )
        answers_to(mutate(rng.choice(requests), rng), pipeline.publisher, feed, 450)
        peer.reset_mock()
