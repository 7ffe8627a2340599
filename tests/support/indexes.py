"""Every kind of index, and a consumer on one of them."""

from array import array
from random import Random

import numpy as np
import pytest

import kvbus
from kvbus import _native
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.hashing import canonical_hash
from kvbus.stream import codec
from kvbus.stream.messages import LIVE, Description, Update
from support.models import FIRST


@pytest.fixture(params=["cpu"])
def kind(request):
    return lambda: _native.Index(canonical_hash().native)


def flat(prompts, dtype=np.uint32):
    return np.array([t for prompt in prompts for t in prompt], dtype), np.cumsum([0, *map(len, prompts)])


class Fleet:
    """A consumer that hears of workers which each hold one prompt."""

    name = "the fleet"

    def __init__(self, kind):
        self.follower = Follower(canonical_hash(), float, Random(0))
        self.follower.index = kind()
        self.view = View(self.follower)

    def add(self, name, prompt, block_size, model="m", aliases=(), **scope):
        hashes = kvbus.block_hashes(prompt, block_size, model, **scope)
        description = Description(
            engine="any",
            model=model,
            aliases=aliases,
            fingerprint=canonical_hash().fingerprint,
            state=LIVE,
            accuracy="exact",
            block_size=block_size,
        )
        marks = bytes([1 + FIRST] + [1] * (len(hashes) - 1))
        update = Update(name, 1, 1, array("Q", hashes).tobytes(), marks, description)
        self.follower.receive(self, codec.encode_one(update))
