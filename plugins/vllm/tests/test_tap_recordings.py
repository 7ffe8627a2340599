"""What the tap sent from inside real vLLM, from a late start, against that engine's own answers."""

import pytest

from kvbus.testing import Conformance
from support.recordings import recordings, score_of

TAPPED = recordings("vllm/tests/recordings/tap/*")
# Words in the reason of each layout that cannot be exact.
AT_LEAST = {"tap-dflash": "drafter", "tap-offload-llama4": "ends exactly where a cached window does"}


class TestConformance(Conformance):
    engine = "vllm"
    recordings = (TAPPED["tap-live-gemma4"],)


@pytest.mark.parametrize("name", sorted(TAPPED))
def test_with_no_option_each_layout_is_exact_or_says_why_not(name):
    score = score_of(TAPPED[name])
    assert score.recording.header.options == {"tap": True}
    assert (score.accuracy, score.mislabelled) == ("at_least" if name in AT_LEAST else "exact", [])
    assert AT_LEAST.get(name, "") in " ".join(score.reasons)
    assert bool(score.under) == (name == "tap-dflash")
    assert sum(score.answers) > 0
