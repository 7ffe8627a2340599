"""A proof of the secret works once, for one request, at one bridge."""

import msgspec
import pytest
from blake3 import blake3

from kvbus.base.hashing import canonical_hash
from kvbus.stream import codec
from kvbus.stream.messages import Drain
from kvbus.stream.proofs import ProofChecker, Prover

KEY = canonical_hash(b"pepper").proof_key
DRAIN = Drain("w", 1, 2, True)


@pytest.fixture
def checker():
    return ProofChecker(KEY, lambda: 0.0)


def test_a_proof_made_from_the_specification_is_accepted(checker):
    key = blake3(b"pepper", derive_key_context="kvbus canonical hash 1").digest(96)[64:]
    message = {"drained": True, "type": "drain", "worker": "w", "epoch": 1, "sequence": 2, "later": 0}
    challenge, sender = checker.challenge(), b"s" * 16
    signed = challenge + sender + (7).to_bytes(8, "little") + msgspec.msgpack.encode(message)
    proof = {
        "challenge": challenge,
        "sender": sender,
        "count": 7,
        "signature": blake3(signed, key=key).digest(),
    }
    payload = msgspec.msgpack.encode({"proof": proof, "version": 1, "messages": [message]})
    assert checker.refusal(payload) is None
    assert codec.decode(payload) == [DRAIN]


def test_a_proof_works_once_and_at_one_bridge(checker):
    prover, other_bridge = Prover(KEY), ProofChecker(KEY, lambda: 0.0)
    other_bridge.challenge()
    first, second = (prover.encode(DRAIN, checker.challenge()) for _ in range(2))
    assert "too old" in other_bridge.refusal(first)
    assert [checker.refusal(first), checker.refusal(second)] == [None, None]
    assert all("used before" in checker.refusal(copy) for copy in (first, second))
    assert checker.refusal(Prover(KEY).encode(DRAIN, checker.challenge())) is None


def test_a_challenge_outlives_one_replacement():
    now = [0.0]
    checker, prover = ProofChecker(KEY, lambda: now[0]), Prover(KEY)
    used, late, too_late = (prover.encode(DRAIN, checker.challenge()) for _ in range(3))
    assert checker.refusal(used) is None
    now[0] += 30
    checker.challenge()
    assert checker.refusal(used)
    assert checker.refusal(late) is None
    now[0] += 30
    checker.challenge()
    assert all(map(checker.refusal, (used, late, too_late)))


def test_no_change_to_a_proven_request_is_accepted(checker):
    payload = Prover(KEY).encode(DRAIN, checker.challenge())
    for at in range(len(payload)):
        changed = payload[:at] + bytes([payload[at] ^ 1]) + payload[at + 1 :]
        if at != payload.index(b"version") + len("version"):  # another version is never decoded
            assert checker.refusal(changed), at
    outer = msgspec.msgpack.decode(payload)
    outer["messages"].append(outer["messages"][0] | {"worker": "other"})
    assert checker.refusal(msgspec.msgpack.encode(outer))
    assert checker.refusal(payload) is None
