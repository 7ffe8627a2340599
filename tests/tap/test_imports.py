import importlib
import sys

import pytest

from kvbus.tap.imports import when_imported


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of one that has not been imported."""
    (tmp_path / "some_engine.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "some_engine"
    sys.modules.pop("some_engine", None)


def test_a_module_is_changed_once_it_is_loaded_and_not_before(module):
    seen = []
    when_imported(module, lambda loaded: seen.append(loaded.value))
    when_imported(module, lambda loaded: seen.append(loaded.value + 1))
    assert not seen and module not in sys.modules
    importlib.import_module(module)
    when_imported(module, lambda loaded: seen.append(loaded.value + 2))
    assert seen == [1, 2, 3]


def test_a_change_that_fails_does_not_break_the_import(module, caplog):
    when_imported(module, lambda loaded: loaded.missing)
    assert importlib.import_module(module).value == 1
    assert "tap is off" in caplog.text
