"""Every kind of index, and a consumer on one of them."""

import importlib
from array import array
from random import Random

import numpy as np
import pytest

import kvbus
from kvbus.base.hashing import canonical_hash
from kvbus.base.terms import LIVE
from kvbus.consumer.cuda.gpu import Gpu, open_gpu
from kvbus.consumer.cuda.index import DeviceIndex
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.native import _native
from kvbus.stream import codec
from kvbus.stream.messages import Description, Update
from support.cupy_stand_in import StandIn
from support.models import FIRST

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def cupy_for(name):
    if name == "stand-in":
        return StandIn()
    try:
        open_gpu("cuda")
    except kvbus.KvbusError as error:
        pytest.skip(str(error))
    return importlib.import_module("cupy")


@pytest.fixture(params=["stand-in", GPU])
def cupy(request):
    return cupy_for(request.param)


@pytest.fixture(params=["cpu", "stand-in", GPU])
def kind(request):
    """Makes empty indexes."""
    if request.param == "cpu":
        return lambda: _native.Index(canonical_hash().native)
    module = cupy_for(request.param)
    return lambda: device_index(module)


def device_index(cupy, max_memory=1 << 30):
    return DeviceIndex(canonical_hash(), Gpu(cupy, 0), max_memory)


def flat(prompts, dtype=np.uint32):
    return np.array([t for prompt in prompts for t in prompt], dtype), np.cumsum([0, *map(len, prompts)])


class Fleet:
    """A consumer that hears of workers which each hold one prompt."""

    name = "the fleet"

    def __init__(self, kind):
        index = kind()
        on_device = index if isinstance(index, DeviceIndex) else None
        self.follower = Follower(canonical_hash(), float, Random(0), on_device=on_device)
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
