"""Today's cache layouts, against the answers of vLLM's scheduler and of real servers."""

import pytest

from support.recordings import score_of
from support.vllm import LAYOUTS

# The accuracy of those that cannot be exact, and words that their reason must have.
INEXACT = {
    "qwen3-next-unit": ("at_least", "parts of blocks"),
    "window-only-scopes": ("at_least", "`adapter_paths`"),
    "offload-gemma4": ("at_least", "different block sizes"),
    "full-report-window": ("estimate", "kv_cache_report_mode"),
}


def score_with(name, options):
    return score_of(LAYOUTS[name], options=options)


@pytest.mark.parametrize("name", sorted(LAYOUTS))
def test_each_layout_is_exact_or_says_why_not(name):
    score = score_of(LAYOUTS[name])
    accuracy, words = INEXACT.get(name, ("exact", ""))
    assert (score.accuracy, score.mislabelled) == (accuracy, [])
    assert words in " ".join(score.reasons)
    assert (score.exact == len(score.probes)) == (name not in INEXACT)


def test_with_its_salts_and_adapter_paths_a_window_alone_is_exact():
    options = {"salts": ["tenant-a", "tenant-b"], "adapter_paths": {"sql-lora": "adapters/sql-lora"}}
    score = score_with("window-only-scopes", options)
    assert (score.over, score.under, score.accuracy) == (0, 0, "exact")


def test_an_unknown_hash_seed_is_named_as_the_cause():
    score = score_with("mamba-only", {"hash_seed": "another"})
    assert (score.accuracy, score.mislabelled) == ("at_least", [])
    assert "PYTHONHASHSEED" in score.reasons[0]


def test_without_its_chunk_size_llama_4_finds_most_hits():
    score = score_with("llama4", {})
    assert (score.accuracy, score.mislabelled) == ("at_least", [])
    assert sum(score.answers) > sum(score.expected) / 2
