"""The tap's own logic. `make record PART=sglang` runs it in the engine; those recordings are in test_recordings."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from kvbus_sglang import events, tap
from kvbus_sglang.tap.base import Tap
from kvbus_sglang.tap.report_event import report_event_type
from kvbus_sglang.tap.slots import HostSlotTracker, SlotTracker


@pytest.fixture(params=[False, True], ids=["maps", "arrays"])
def removal(request, monkeypatch):
    """The engine's type, as it declares it."""

    class BlockRemoved(msgspec.Struct, tag=True, array_like=request.param, omit_defaults=True):
        block_hashes: list[int]
        medium: str | None = None

    for name in ("sglang", "sglang.srt", "sglang.srt.disaggregation", "sglang.srt.disaggregation.kv_events"):
        monkeypatch.setitem(
            sys.modules, name, SimpleNamespace(BlockRemoved=BlockRemoved, __version__="7.0.0")
        )
    report_event_type.cache_clear()
    yield BlockRemoved
    report_event_type.cache_clear()


class Cache:
    def __init__(self, params=None):
        self.queue = []

    def insert(self, page):
        return f"stored {page}"

    def take_events(self):
        taken, self.queue = self.queue, []
        return taken


class PageTap(Tap):
    def attach(self):
        self.window, self.page = 32, 16
        self.watch(self.cache, "insert", before=lambda page: self.live.append(int(page)))


def published(cache):
    return events.decode(msgspec.msgpack.encode([0.0, cache.take_events(), 0])).events


def test_a_report_follows_the_stock_events_and_a_strict_consumer_reads_it(removal):
    cache = Cache()
    PageTap(cache).start(subclassed=False)
    assert published(cache).report == events.Report(32, 16)
    assert cache.take_events() == []
    cache.insert(5)
    cache.queue.append(removal([9], "GPU"))
    sent = msgspec.msgpack.encode([0.0, cache.take_events(), 0])
    strict = msgspec.msgpack.decode(sent, type=tuple[float, list[removal], int])
    assert strict[1] == [removal([9], "GPU"), removal([], "GPU")]
    assert events.decode(sent).events.report == events.Report(32, 16, live=[5])


def test_an_error_switches_the_tap_off_and_the_engine_goes_on(removal, caplog):
    cache = Cache()
    PageTap(cache).start(subclassed=False)
    assert cache.insert("a secret") == "stored a secret"
    cache.queue.append(removal([9]))
    batch = published(cache)
    assert (batch.engine_events[0].block_hashes, batch.report.off) == ([9], "it met an error (ValueError)")
    assert "tap is off" in caplog.text
    assert "a secret" not in caplog.text


def test_on_an_unknown_release_the_tap_says_that_it_is_off(removal, monkeypatch, caplog):
    kind = type("UnifiedRadixCache", (Cache,), {})
    module = SimpleNamespace(UnifiedRadixCache=kind)
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache.unified_radix_cache", module)
    tap.install.__wrapped__()
    assert "does not know SGLang 7.0.0" in caplog.text
    params = {"enable_kv_cache_events": True, "disable": False}
    assert "does not cover" in published(kind(SimpleNamespace(**params, sliding_window_size=64))).report.off
    assert kind(SimpleNamespace(**params, sliding_window_size=None)).take_events() == []


def test_slots_on_a_device_are_read_only_once_their_copy_is_done():
    event = Mock(**{"query.return_value": False})

    def on_device(slots):
        def to(device, non_blocking=False):
            assert non_blocking
            return SimpleNamespace(numpy=lambda: np.array(slots))

        return SimpleNamespace(slots=slots, numel=slots.__len__, is_cpu=False, device="gpu", to=to)

    torch = SimpleNamespace(
        cat=lambda tensors: on_device([slot for tensor in tensors for slot in tensor.slots]),
        get_device_module=lambda _: SimpleNamespace(Event=lambda: event),
    )
    slots = SlotTracker(2, torch)
    slots.filled(on_device([4, 5, 8, 9]), [101, 102])
    slots.freed(on_device([8, 9]))
    assert slots.take_freed() == []
    slots.filled(on_device([8, 9]), [103])
    slots.freed(on_device([8, 9]))
    event.query.return_value = True
    assert (slots.take_freed(), slots.count) == ([102, 103], 2)


def test_host_slots_may_be_freed_in_pieces_and_used_again():
    slots = HostSlotTracker(2)
    slots.filled(np.array([4, 5, 8, 9]), [101, 102])
    slots.freed(np.array([8, 9]))
    slots.filled(np.array([8, 9]), [103])
    assert (slots.take_changes(), slots.take_changes(), slots.count) == (
        ([101, 102, 103], [102]),
        ([], []),
        4,
    )


def test_the_tap_imports_nothing_but_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import kvbus_sglang.tap;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before if name[0] != '_'}"
        " - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["kvbus_sglang"]


def test_the_launcher_loads_the_tap_in_a_spawned_scheduler_too(tmp_path):
    package = tmp_path / "sglang"
    package.mkdir()
    (package / "__init__.py").write_text('__version__ = "7.0.0"')
    (package / "launch_server.py").write_text(
        "import multiprocessing, sys\n"
        "scheduler = multiprocessing.get_context('spawn').Process(target=print, args=sys.argv[1:])\n"
        "scheduler.start()\n"
        "scheduler.join()\n"
    )
    command = [sys.executable, "-m", "kvbus_sglang.launch", "--model-path", "m"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.count("does not know SGLang 7.0.0")) == ("--model-path m\n", 2)
