import pytest

from support.engines import ZmqEngine
from support.ports import free_endpoint
from support.processes import kvbus
from support.vllm import worker


@pytest.mark.parametrize("command", [["bridge"], ["record", "--output", "unused"]])
def test_an_unknown_level_is_refused(command):
    done = kvbus(*command, "--log-level", "loud")
    assert done.returncode == 2
    assert "--log-level 'loud' is unknown; use debug, info, warning or error" in done.stderr


def test_a_level_in_any_letter_case_hides_those_below_it(processes):
    with ZmqEngine() as engine:
        table = worker(engine) | {"replay": free_endpoint()}
        bridge = processes.bridge(free_endpoint(), table, env={"KVBUS_LOG_LEVEL": "Warning"})
        bridge.wait_for_log("WARNING")
    assert "INFO" not in bridge.log
