"""Small recordings that were made up from the engine's source. Each header's `about` says what it shows."""

from pathlib import Path

import pytest

from kvbus.base.terms import MAY_BE_HIGH, MAY_BE_LOW
from kvbus.tools.recordings.format import Recording
from kvbus_trtllm import v1_hash
from support.recordings import score_of

CASES = Path(__file__).with_name("cases")
EXPECTED = {
    "control-v2-hybrid-announced": ("estimate", [16, 16, 0]),
    "real-early-2025-hash": ("at_most", [32]),
    "v1-hybrid-negative-window-later-poll": ("at_most", [16, 16, 16]),
    "v1-hybrid-negative-window": ("at_most", [32, 16, 12]),
    "v1-media-split-runs": ("estimate", [4, 4]),
    "v1-null-event": ("at_most", [32]),
    "v2-backoff": ("at_most", [16]),
    "v2-hybrid-short-snapshot": ("at_most", [28]),
    "v2-hybrid-silent-snapshot": ("at_most", [32, 16, 12]),
    "v2-private-group": ("at_most", [32]),
    "v2-sliding-only-unannounced-parents": ("estimate", [0]),
    "zmq-hybrid": ("at_most", [32]),
    "zmq-media": ("estimate", [8, 32]),
}


@pytest.mark.parametrize("path", sorted(CASES.glob("*.jsonl")), ids=lambda path: path.stem)
def test_the_label_is_true(path):
    score = score_of(path)
    assert not score.over or score.accuracy in MAY_BE_HIGH
    assert not score.under or score.accuracy in MAY_BE_LOW
    assert (score.accuracy, score.answers) == EXPECTED[path.stem]


def test_with_its_hidden_rules_ruled_out_a_hybrid_model_is_exact():
    options = {"reuse_match_backoff": 0, "optional_groups": [], "short_snapshots": False}
    score = score_of(CASES / "control-v2-hybrid-announced.jsonl", options=options)
    assert (score.accuracy, score.answers) == ("exact", [16, 16, 0])


def test_the_hash_that_a_real_engine_printed():
    """It is in the engine's example llm_inference_kv_events.py."""
    *_, probe = Recording.open(CASES / "real-early-2025-hash.jsonl")
    assert v1_hash.finish_early(v1_hash.block_hash(0, probe.tokens[:32])) == 4203099703668305365
