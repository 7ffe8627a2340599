"""The makers' own clients through the router, before two servers of the scripted model."""

import os
import re
import signal
import subprocess

import pytest

from harness.client import fetch
from harness.engines.vllm import CPU_VARIABLES, ENVIRONMENT, Vllm
from harness.live.clients import APIS, Chat, check_conversation, check_stored_responses
from harness.router import PATIENT, ROUTER, start_router, workers
from harness.waiting import until

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=deepseek_r1"]


@pytest.fixture(scope="module")
def servers(shared_processes):
    """Only the first has the render routes."""
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    started = [
        Vllm(shared_processes, "scripted", blocks=2048, number=number, flags=flags, variables=variables)
        for number, flags in enumerate([[*FLAGS, "--enable-scale-out"], FLAGS], 1)
    ]
    return [server.wait() for server in started]


@pytest.fixture
def router(processes, servers):
    start_router(processes, *(server.argument for server in servers), *PATIENT, serving=2)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_conversation_with_tokens_from_the_render_routes(router, api, stream):
    check_conversation(api, stream)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_conversation_with_tokens_from_the_tokenize_route(processes, servers, api, stream):
    start_router(processes, servers[1].argument, *PATIENT, serving=1)
    check_conversation(api, stream)


def test_a_stored_response_is_followed_to_its_worker(router):
    check_stored_responses()


def test_vllms_benchmark_finds_the_model_by_itself(router):
    flags = "--dataset-name random --random-input-len 200 --random-output-len 8 --num-prompts 40"
    command = [ENVIRONMENT / "bin/vllm", "bench", "serve", "--base-url", ROUTER, *flags.split()]
    output = subprocess.check_output(command, env=os.environ | CPU_VARIABLES, text=True)
    assert re.search(r"Successful requests: +40\b", output), output


def test_a_server_whose_core_is_frozen_is_avoided(router, servers):
    frozen, other = servers
    core = frozen.core_pid()
    os.kill(core, signal.SIGSTOP)
    try:
        until(lambda: workers()[frozen.name]["state"] == "down", timeout=60)
        fetch(f"{frozen.url}/health")  # its HTTP server still answers
        for number in range(10):
            talk = Chat(f"{number} is frozen.")
            talk.ask(ROUTER, stream=False)
            assert talk.headers["X-Kvbus-Worker"] == other.name
    finally:
        os.kill(core, signal.SIGCONT)
