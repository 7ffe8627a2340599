"""What is particular to an index on a GPU. The conformance suite is tests/native/test_index.py."""

import sys

import numpy as np
import pytest

import kvbus
from harness.ports import free_endpoint
from harness.waiting import caught_up
from support.cupy_stand_in import CUDARuntimeError, StandIn
from support.engines import ZmqEngine
from support.indexes import Fleet, cupy_for, device_index, flat
from support.indexes import cupy as cupy
from support.rig import MODEL
from support.vllm import END, A, B, batch, stored, worker

TRUNK = list(range(5000))
LENGTHS = [4999, 0, 17, 16, 1000, 3] * 30
PROMPTS = [TRUNK[:length] for length in LENGTHS]
ANSWERS = [[max(length - 1, 0) // 16 * 16] for length in LENGTHS]


def holding_the_trunk(cupy, max_memory=1 << 30):
    fleet = Fleet(lambda: device_index(cupy, max_memory))
    fleet.add("w", TRUNK, 16)
    return fleet


def test_connect_loads_a_snapshot_and_follows_updates(cupy, processes, monkeypatch, bus):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with ZmqEngine() as engine, kvbus.connect(bus, secret="s") as on_cpu:
        processes.bridge(bus, worker(engine), env={"KVBUS_SECRET": "s"})
        engine.wait_for_subscriber()
        engine.publish(batch(stored([1], A)))
        caught_up(on_cpu, "w", 1)
        with kvbus.connect(bus, secret="s", device="cuda") as index:
            index.wait_ready(timeout=30)
            assert index.match(A + B + END, MODEL) == {"w": 16}
            engine.publish(batch(stored([1, 2], A + B)))
            caught_up(index, "w", 2)
            tokens, offsets = flat([A + B + END, B + END])
            assert index.match_batch(cupy.asarray(tokens), MODEL, offsets=offsets).tokens.get().tolist() == [
                [32],
                [0],
            ]
        assert index.match(A + B + END, MODEL) == {}
    assert getattr(cupy, "used", 0) == 0


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("max_memory", [1 << 30, 1 << 17], ids=["whole", "in pieces"])
def test_tokens_on_the_device_give_answers_there(cupy, dtype, max_memory):
    view, (tokens, offsets) = holding_the_trunk(cupy, max_memory).view, flat(PROMPTS, dtype)
    unaligned = cupy.asarray(np.concatenate([tokens[:1], tokens]))[1:]
    for given in (cupy.asarray(tokens), unaligned):
        assert view.match_batch(given, "m", offsets=offsets).tokens.get().tolist() == ANSWERS
    assert view.match_batch(tokens, "m", offsets=offsets).tokens.tolist() == ANSWERS
    assert getattr(cupy, "peak", 0) <= max_memory


def test_bad_tokens_on_the_device_are_refused(cupy):
    view, tokens = holding_the_trunk(cupy).view, cupy.asarray(np.arange(-1, 7))
    for given, offsets, error, words in [
        (tokens, [0, 8], ValueError, "outside 0 to"),
        (tokens, None, TypeError, "pass offsets="),
        ([tokens], None, TypeError, "pass offsets="),
        (tokens[::2], [0, 4], TypeError, "contiguous"),
        (tokens, cupy.asarray(np.array([0, 8])), TypeError, "offsets must be in host memory"),
        (cupy.asarray(np.zeros(8, np.float32)), [0, 8], TypeError, "not float32"),
    ]:
        with pytest.raises(error, match=words):
            view.match_batch(given, "m", offsets=offsets)
    with pytest.raises(TypeError, match='connect with device="cuda"'):
        Fleet(lambda: None).view.match_batch(tokens, "m", offsets=[0, 8])


def test_past_the_cap_a_worker_is_shed_and_a_prompt_is_refused(cupy):
    fleet = holding_the_trunk(cupy, max_memory=1 << 17)
    fleet.add("large", TRUNK, 1)
    assert {name: status.state for name, status in fleet.view.workers().items()} == {
        "w": "live",
        "large": "shed",
    }
    with pytest.raises(kvbus.KvbusError, match="raise max_memory"):
        fleet.view.match(TRUNK * 10, "m")
    assert fleet.view.match(TRUNK, "m") == {"w": 4992}


def test_when_the_engine_takes_the_memory_only_new_tables_suffer():
    cupy = StandIn()
    fleet = holding_the_trunk(cupy)
    assert fleet.view.match(TRUNK, "m") == {"w": 4992}
    cupy.memory = cupy.used
    fleet.add("late", TRUNK, 16)
    assert (fleet.view.workers()["late"].state, fleet.view.match(TRUNK, "m")) == ("shed", {"w": 4992})


def failing(status):
    def count():
        raise CUDARuntimeError(status)

    cupy = StandIn()
    cupy.cuda.runtime.getDeviceCount = count
    return cupy


def full():
    cupy = StandIn()
    cupy.memory = 0
    return cupy


@pytest.mark.parametrize(
    ("module", "device", "error", "words"),
    [
        (None, "cuda", kvbus.KvbusError, r"needs CuPy, which the extra kvbus\[cuda\]"),
        (failing(35), "cuda", kvbus.KvbusError, "needs an NVIDIA driver"),
        (failing(100), "cuda", kvbus.KvbusError, "needs a GPU; check"),
        (StandIn(gpus=2), "cuda:2", kvbus.KvbusError, "there are 2"),
        (full(), "cuda", kvbus.KvbusError, "needs free GPU memory"),
        (StandIn(), "gpu", ValueError, 'must be "cpu", "cuda"'),
    ],
)
def test_what_is_missing_is_named_at_once(monkeypatch, module, device, error, words):
    monkeypatch.setitem(sys.modules, "cupy", module)
    with pytest.raises(error, match=words):
        kvbus.connect(free_endpoint(), device=device)


@pytest.mark.gpu
def test_torch_tensors_and_the_cuda_array_interface():
    cupy = cupy_for("gpu")
    torch = pytest.importorskip("torch")
    view, (tokens, offsets) = holding_the_trunk(cupy).view, flat(PROMPTS, np.int64)
    pinned = torch.from_numpy(tokens).pin_memory()
    assert view.match_batch(pinned, "m", offsets=offsets).tokens.tolist() == ANSWERS
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # so the tokens are not there yet
        result = view.match_batch(pinned.to("cuda", non_blocking=True), "m", offsets=offsets)
    assert torch.from_dlpack(result.tokens).tolist() == ANSWERS

    held = cupy.asarray(tokens)
    plain = type("Plain", (), {"__cuda_array_interface__": held.__cuda_array_interface__})()
    assert view.match_batch(plain, "m", offsets=offsets).tokens.tolist() == ANSWERS


@pytest.mark.gpu
def test_the_index_does_not_wait_for_another_streams_work():
    cupy = cupy_for("gpu")
    fleet = holding_the_trunk(cupy)
    fleet.add("warm", TRUNK * 2, 1)
    fleet.view.match_batch(PROMPTS, "m")
    code = 'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 10000000000;); }'
    with cupy.cuda.Stream(non_blocking=True) as engine:
        cupy.RawKernel(code, "spin")((1,), (1,), ())
    fleet.add("new", TRUNK, 1)
    assert fleet.view.match_batch(PROMPTS, "m").tokens[0].tolist() == [4998, 4992, 4998]
    assert not engine.done
    engine.synchronize()
