import pytest

from harness.network import require_isolation
from harness.processes import unwind_on_sigterm

pytest.register_assert_rewrite(
    "harness.live.clients",
    "harness.live.rendering",
    "harness.live.taps",
    "harness.live.tenants",
    "harness.live.disaggregated.checks",
)


@pytest.fixture(scope="session", autouse=True)
def isolated():
    require_isolation()
    unwind_on_sigterm()
