from functools import partial

import pytest

from support.api_server import ApiServer
from support.certificates import self_signed
from support.router import Router
from support.serving import Server


@pytest.fixture
def server():
    """Starts stand-in engines."""
    started = []

    def start(kind=Server, **options):
        started.append(kind(**options))
        return started[-1]

    yield start
    for each in started:
        each.fault = each.tokenize = None
        each.stop()


@pytest.fixture
def front(processes):
    """Starts a router, with its own bridge, before stand-ins that it finds by their URLs."""

    def start(servers, *arguments, **options):
        router = Router(processes, *(f"vllm={each.url}" for each in servers), *arguments, **options)
        return router.wait_for(sum(len(each.ranks) for each in servers))

    return start


@pytest.fixture
def api_server(server):
    """Starts stand-in engines that have all of vLLM's routes."""
    return partial(server, ApiServer)


@pytest.fixture
def certificate(tmp_path):
    return self_signed(tmp_path, "DNS:localhost")
