"""Proves that a request to a bridge comes from a holder of the hash secret, without showing the secret.

The bridge puts a random challenge in its heartbeats. A sender signs the challenge together with its request, its
own random id and a count that rises with each request. The bridge takes each count of a sender once, and forgets
the counts only when it retires their challenge. So a copy of a request is of no use, at this bridge or any other,
and no two clocks are compared. schemas/README.md specifies the bytes.
"""

import hmac
import itertools
import secrets
from collections.abc import Callable

from blake3 import blake3

from kvbus.stream import codec
from kvbus.stream.codec import TOKEN_BYTES, Proof
from kvbus.stream.messages import Message

_CHALLENGE_SECONDS = 30.0  # for which one is published, at least; it is accepted until the next is replaced

_NO_PROOF = (
    "the bus reaches beyond the bridge's machine, so the bridge needs proof of its hash secret; "
    "set KVBUS_SECRET or KVBUS_SECRET_FILE as for the bridge, and upgrade kvbus if it is older than the bridge's"
)
_WRONG_SECRET = (
    "the proof is not of the bridge's hash secret; set KVBUS_SECRET or KVBUS_SECRET_FILE as for the bridge"
)
_USED = "the proof is too old, or has been used before; send the request again"


class Prover:
    """A sender's side. Its requests must reach each bridge in the order in which they were encoded."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._sender = secrets.token_bytes(TOKEN_BYTES)
        self._counts = itertools.count(1)

    def encode(self, request: Message, challenge: bytes) -> bytes:
        """The payload for a request. `challenge` is from the bridge's latest heartbeat, which may have none."""
        if len(challenge) != TOKEN_BYTES:
            return codec.encode_one(request)
        count = next(self._counts)

        def prove(encoded: bytes) -> Proof:
            signature = _signature(self._key, challenge, self._sender, count, encoded)
            return Proof(challenge=challenge, sender=self._sender, count=count, signature=signature)

        return codec.encode_proven(request, prove)


class ProofChecker:
    """A bridge's side. `clock` gives steady time in seconds."""

    def __init__(self, key: bytes, clock: Callable[[], float]) -> None:
        self._key = key
        self._clock = clock
        self._counts: dict[bytes, dict[bytes, int]] = {}  # each sender's highest, by challenge
        self._challenge = b""
        self._replace_at = -float("inf")

    def challenge(self) -> bytes:
        """The challenge to publish now."""
        if (now := self._clock()) >= self._replace_at:
            previous = self._challenge
            self._challenge = secrets.token_bytes(TOKEN_BYTES)
            self._counts = {previous: self._counts.get(previous, {}), self._challenge: {}}
            self._replace_at = now + _CHALLENGE_SECONDS
        return self._challenge

    def refusal(self, payload: bytes) -> str | None:
        """Why the payload's message is not proven, with the remedy. Otherwise its proof is used up."""
        if not (found := codec.decode_proof(payload)):
            return _NO_PROOF
        proof, encoded = found
        expected = _signature(self._key, proof.challenge, proof.sender, proof.count, encoded)
        if not hmac.compare_digest(proof.signature, expected):
            return _WRONG_SECRET
        counts = self._counts.get(proof.challenge)
        if counts is None or proof.count <= counts.get(proof.sender, 0):
            return _USED
        counts[proof.sender] = proof.count
        return None


def _signature(key: bytes, challenge: bytes, sender: bytes, count: int, encoded: bytes) -> bytes:
    return blake3(challenge + sender + count.to_bytes(8, "little") + encoded, key=key).digest()
