import pytest

from harness.network import require_isolation
from harness.processes import Processes, unwind_on_sigterm

pytest.register_assert_rewrite("harness.live.clients", "harness.live.disaggregated.checks")


@pytest.fixture(scope="session", autouse=True)
def isolated():
    require_isolation()
    unwind_on_sigterm()


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory, request):
    """For the servers that all the tests of a file use."""
    with Processes(tmp_path_factory.mktemp(request.path.stem)) as started:
        yield started
