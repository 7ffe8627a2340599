"""Two tenants before one server of the scripted model."""

import pytest

from harness.engines.sglang import Sglang
from harness.live import tenants


@pytest.fixture(scope="module", autouse=True)
def routers(shared_processes):
    flags = ["--page-size=16", "--max-total-tokens=32768", "--enable-response-store"]
    tenants.start_routers(shared_processes, Sglang(shared_processes, "scripted", flags=flags).wait())


@pytest.mark.parametrize("api", tenants.APIS)
def test_a_second_key_gets_no_hit_and_the_first_keeps_its_own(api):
    tenants.check_caches_are_apart(api)


def test_a_stored_response_is_its_tenants_alone():
    tenants.check_stored_responses_are_apart()
