import os

import pytest

from harness.ports import free_endpoint
from harness.processes import kvbus
from support.vllm import worker


@pytest.mark.parametrize("command", [["bridge"], ["record", "--output", "unused"]])
def test_an_unknown_level_is_refused(command):
    done = kvbus(*command, "--log-level", "loud")
    assert done.returncode == 2
    assert "--log-level 'loud' is unknown; use debug, info, warning or error" in done.stderr


def test_an_error_names_the_variable_that_gave_the_value():
    env = os.environ | {"KVBUS_LOG_LEVEL": "loud"}
    assert "kvbus: KVBUS_LOG_LEVEL 'loud' is unknown" in kvbus("bridge", env=env).stderr
    assert "kvbus: --log-level 'quiet' is unknown" in kvbus("bridge", "--log-level=quiet", env=env).stderr


def test_debug_shows_replay_requests(processes, engine):
    table = worker(engine) | {"replay": engine.replay}
    bridge = processes.bridge(free_endpoint(), table, env={"KVBUS_LOG_LEVEL": "debug"})
    bridge.wait_for_log(f"DEBUG asking {engine.replay} to replay its batches from number 0")


def test_a_level_in_any_letter_case_hides_those_below_it(processes, engine):
    table = worker(engine) | {"replay": free_endpoint()}
    bridge = processes.bridge(free_endpoint(), table, env={"KVBUS_LOG_LEVEL": "Warning"})
    bridge.wait_for_log("WARNING")
    assert "INFO" not in bridge.log
