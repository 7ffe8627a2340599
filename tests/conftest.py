import pytest

from support.engines import ZmqEngine
from support.vllm import A, batch, stored


@pytest.fixture
def engine():
    """An engine's ZMQ sockets, with nothing published yet."""
    with ZmqEngine() as running:
        yield running


@pytest.fixture
def warm_engine():
    """An engine that has stored the block A, which only its replay socket can still tell."""
    with ZmqEngine(history=[batch(stored([1], A))]) as running:
        yield running
