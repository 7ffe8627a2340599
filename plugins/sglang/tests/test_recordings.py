"""Against SGLang's own answers and hashes."""

import json
from pathlib import Path

import pytest

from kvbus.plugin import Prompt
from kvbus.testing import Conformance
from kvbus_sglang import native_hash
from kvbus_sglang.engine import Sglang as Engine
from kvbus_sglang.options import Options
from support.recordings import recordings, score_of
from support.sglang import RECORDINGS, Sglang

VECTORS = json.loads(Path(__file__).with_name("hash-vectors.json").read_text())["vectors"]
each_vector = pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])


class TestConformance(Conformance):
    engine = "sglang"
    recordings = RECORDINGS.values()


@pytest.mark.parametrize("name", sorted(RECORDINGS.keys() - {"sglang-swa"}))
def test_every_probe_is_exact(name):
    score = score_of(RECORDINGS[name])
    assert score.answers == [probe.cached_tokens for probe in score.probes]
    assert sum(score.answers) > 0
    hides_salts = name == "sglang-old" or "0.5.15" in name
    assert score.accuracy == ("estimate" if hides_salts else "exact")


def test_without_the_tap_a_window_model_gives_the_upper_bound_and_says_so():
    score = score_of(RECORDINGS["sglang-swa"])
    assert score.answers == [probe.full_attention_tokens for probe in score.probes]
    assert (score.accuracy, score.against) == ("at_most", "full_attention_tokens")


@each_vector
def test_the_native_hash_equals_sglangs_own(vector):
    tokens, page, salt = vector["tokens"], vector["page_size"], vector["event"].get("cache_salt")
    digests = native_hash.digests(tokens, page, native_hash.seed(salt), paired=vector["bigram"])
    assert [digest.hex() for digest in digests] == vector["chain_sha256"]
    options = Options(
        format=vector["format"],
        eagle=vector["bigram"],
        adapter_id=vector["adapter"] and vector["extra_key"][-32:],
        extra_key=vector["caller_extra_key"],
    )
    prompt = Prompt(tokens, vector["adapter"], salt)
    assert Engine().native_hashes(prompt, page, options) == vector["block_hashes"]


@each_vector
def test_a_published_event_lands_in_its_own_scope_alone(vector):
    event = vector["event"]
    sglang, prompt = Sglang(event), [token % 2**32 for token in vector["tokens"]] + [7]
    hidden = vector["name"] == "caller extra_key, dynamo" or vector["name"].startswith("wide pad")
    for adapter in (None, "sql-lora"):
        for salt in (None, "tenant-a", "sél-盐"):
            own = (adapter, salt) == (vector["adapter"], vector["salt"]) and not hidden
            expected = len(event["block_hashes"]) * vector["page_size"] if own else 0
            assert sglang.match(prompt, adapter=adapter, salt=salt) == expected
    assert sglang.status.accuracy == ("at_least" if hidden else "exact")


@pytest.mark.parametrize(
    ("name", "accuracy"), [("sglang-swa", "at_most"), ("sglang-tap-1.0.1-rust", "exact")]
)
def test_with_no_settings_only_the_tap_rules_out_a_window(name, accuracy):
    score = score_of(recordings("sglang/kvbus_sglang/demo/*")[name], config={})
    assert (score.accuracy, score.mislabelled) == (accuracy, [])
