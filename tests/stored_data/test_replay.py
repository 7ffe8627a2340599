"""A release's replay specs and traces still load, and describe the same run."""

import pytest

from stored_data.folders import HOME, read
from stored_data.replaying import meaning_of


@pytest.mark.parametrize("spec", sorted(HOME.glob("*/replay/*.toml")), ids=lambda spec: spec.stem)
def test_a_released_spec_means_the_same(spec, tmp_path):
    assert meaning_of(spec, tmp_path).items() >= read(spec.with_suffix(".json")).items()
