"""The makers' own clients through the router, before two servers of the scripted model."""

import pytest

from harness.engines.sglang import Sglang
from harness.live.clients import APIS, check_conversation, check_stored_responses
from harness.router import PATIENT, start_router

FLAGS = (
    "--page-size 16 --max-total-tokens 32768 --enable-response-store "
    "--tool-call-parser hermes --reasoning-parser deepseek-r1"
)


@pytest.fixture(scope="module", autouse=True)
def router(shared_processes):
    servers = [Sglang(shared_processes, "scripted", number=number, flags=FLAGS.split()) for number in (1, 2)]
    start_router(shared_processes, *(server.wait().argument for server in servers), *PATIENT, serving=2)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_conversation(api, stream):
    check_conversation(api, stream)


def test_a_stored_response_is_followed_to_its_worker():
    check_stored_responses()
