import logging
import os
from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

import kvbus
from harness.nats import NatsServer, find_nats_server
from harness.ports import free_endpoint
from harness.processes import Processes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def log_level():
    """A command that runs in this process sets it."""
    logging.getLogger("kvbus").setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    """For the bridges of fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_home(monkeypatch):
    """Where bridges keep drains and resets. Tests reuse ports and workers' names, so each needs its own."""
    folder = Path(os.environ["XDG_STATE_HOME"], uuid4().hex)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def nats_program():
    return find_nats_server()


@pytest.fixture
def nats(nats_program):
    with NatsServer(nats_program) as server:
        yield server


@pytest.fixture(params=["zmq", "nats"])
def bus_address(request):
    return request.getfixturevalue("nats").address if request.param == "nats" else free_endpoint()


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory, request):
    """For the servers that all the tests of a file use."""
    with Processes(tmp_path_factory.mktemp(request.path.stem)) as started:
        yield started


@pytest.fixture
def bus():
    """The address for a ZMQ bus."""
    return free_endpoint()


@pytest.fixture
def index(bus):
    """A consumer of `bus`, which is there before any bridge."""
    with kvbus.connect(bus) as connected:
        yield connected
