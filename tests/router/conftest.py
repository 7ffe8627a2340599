import pytest

from support.serving import Router, Server


@pytest.fixture
def server():
    """Starts stand-in engines."""
    started = []

    def start(**options):
        started.append(Server(**options))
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
