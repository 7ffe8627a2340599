import pytest

from scripts import reference
from support.manual import ROOT

GENERATED = ROOT / "docs/reference/generated"


def test_the_generated_reference_is_current():
    written = {path.name: path.read_text() for path in GENERATED.iterdir()}
    assert written == reference.pages(), "run `make generate`"


def test_a_setting_with_no_description_is_refused(monkeypatch):
    monkeypatch.setattr(reference.Kv, "__doc__", "A policy.")
    with pytest.raises(ValueError, match="`overlap_credit` has no description"):
        reference.pages()
