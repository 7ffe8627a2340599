"""`kvbus reset` clears a worker of a real bridge, and says when that may not last."""

import shutil

import kvbus
from harness.processes import kvbus as run_kvbus
from harness.waiting import caught_up, until
from kvbus.bridge.checkpoints import file_format
from support.doctoring import StandIn
from support.engines import ZmqEngine
from support.rig import MODEL
from support.vllm import END, A, B, batch, stored, worker


def test_the_command_says_when_the_reset_may_not_last(processes, tmp_path, bus, warm_engine):
    folder = tmp_path / "state"
    with kvbus.connect(bus) as index:
        processes.bridge(bus, worker(warm_engine, replay=True), checkpoint=str(folder))
        until(lambda: index.match(A + END, MODEL))

        shutil.move(folder, tmp_path / "gone")
        done = run_kvbus("reset", "w", "--bus", bus)
        assert (done.returncode, done.stdout) == (2, "")
        assert "could not be written (No such file or directory)" in done.stderr
        until(lambda: not index.match(A + END, MODEL))
        assert index.workers()["w"].counters["resets"] == 0  # a rise would tell the operator that it worked

        folder.mkdir()
        assert run_kvbus("reset", "w", "--bus", bus).returncode == 0
        (path,) = folder.glob("*.checkpoint")
        assert file_format.decode(path.read_bytes()).ranks[0].resets.past


def test_the_command_points_out_an_adapter_that_the_engine_does_not_list(processes, bus):
    with StandIn() as engine:
        processes.start("bridge", engine.argument, "--bus", bus).wait_for_log(": live")
        right, wrong = (
            run_kvbus("reset", engine.name, "--adapter", name, "--bus", bus) for name in ("sql", "sqll")
        )
    assert (right.returncode, "does not list" in right.stderr) == (0, False)
    assert wrong.stderr == "kvbus: the engine does not list the adapter 'sqll'; did you mean `sql`?\n"


def test_an_operator_can_clear_an_adapter_or_a_worker(bus_address, processes):
    history = [batch(stored([1], A), stored([2], A, lora_name="sql"), stored([3], A, lora_name="chat"))]
    with (
        ZmqEngine(history=history) as a,
        ZmqEngine(history=history) as b,
        kvbus.connect(bus_address) as index,
    ):
        processes.bridge(bus_address, worker(a, "a", replay=True), worker(b, "b", replay=True))

        def holders():
            return [
                "".join(sorted(index.match(A + END, MODEL, adapter))) for adapter in (None, "sql", "chat")
            ]

        until(lambda: holders() == ["ab", "ab", "ab"])
        assert run_kvbus("reset", "a", "--adapter", "sql", "--bus", bus_address).returncode == 0
        a.publish(
            batch(stored([4], B, parent=2, lora_name="sql"))
        )  # must not bring the old weights' block back
        caught_up(index, "a", 2)
        assert holders() == ["ab", "b", "ab"]
        assert run_kvbus("reset", "b", "--bus", bus_address).stdout == "b: cleared\n"
        until(lambda: holders() == ["a", "", "a"])
        assert (
            "no worker is named 'c'; use one of: a, b" in run_kvbus("reset", "c", "--bus", bus_address).stderr
        )
