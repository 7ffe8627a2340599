"""A release's replay specs and trace still load, and describe the same run."""

import pytest

from compatibility.folders import read
from compatibility.replaying import meaning_of
from compatibility.surface import breaks


@pytest.mark.parametrize("topology", ["aggregated", "disaggregated"])
def test_a_released_spec_means_the_same(release, topology, tmp_path):
    spec = release / f"replay/{topology}.toml"
    assert breaks(read(spec.with_suffix(".json")), meaning_of(spec, tmp_path)) == []
