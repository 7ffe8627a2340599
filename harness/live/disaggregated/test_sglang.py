"""The router before SGLang's prefill and decode workers, with NIXL over TCP between them."""

import pytest

from harness.engines.server import NIXL_VARIABLES
from harness.engines.sglang import Sglang
from harness.live.disaggregated import checks


def start_worker(processes, role, number):
    flags = "--page-size 16 --max-total-tokens 32768"
    if role != "aggregated":
        flags += f" --disaggregation-mode {role} --disaggregation-transfer-backend nixl"
        flags += " --disaggregation-bootstrap-port 9123"
    return Sglang(processes, "smol", number=number, flags=flags.split(), variables=NIXL_VARIABLES)


@pytest.fixture(scope="module")
def servers(shared_processes):
    started = {role: start_worker(shared_processes, role, n) for n, role in enumerate(checks.ROLES, 1)}
    for server in started.values():
        server.wait()
    checks.route_to_pair(shared_processes, started)
    return started


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", checks.APIS)
def test_the_text_is_that_of_an_aggregated_worker(servers, api, stream):
    checks.check_text(servers, api, checks.request_for(api, checks.new_question(), stream))


def test_the_prefill_workers_hits_are_predicted_exactly(servers):
    checks.check_predictions(servers, chats=4)


def test_the_doctor_probes_the_hand_off(servers):
    checks.check_doctors_probe(servers)
