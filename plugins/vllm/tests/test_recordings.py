"""Against vLLM's own answers and hashes."""

import json
from pathlib import Path

import pytest

from kvbus.plugin import Media, Prompt
from kvbus.testing import Conformance
from kvbus_vllm import Options, Vllm, native_hash
from support.recordings import score_of
from support.vllm import LAYOUTS, RECORDINGS

VECTORS = json.loads(Path(__file__).with_name("hash-vectors.json").read_text())["vectors"]


class TestConformance(Conformance):
    engine = "vllm"
    recordings = (RECORDINGS | LAYOUTS).values()


@pytest.mark.parametrize("name", sorted(RECORDINGS))
def test_every_probe_is_exact(name):
    score = score_of(RECORDINGS[name])
    assert score.answers == [probe.cached_tokens for probe in score.probes]
    assert sum(score.answers) > 0


@pytest.mark.parametrize("vector", VECTORS, ids=lambda v: f"{v['name']}-{v['algo']}-{v['PYTHONHASHSEED']}")
def test_the_native_hash_equals_vllms_own(vector):
    media = [Media(item["id"], item["offset"]) for item in vector["media"]]
    lengths = [item["length"] for item in vector["media"]]
    prompt = Prompt(vector["tokens"], vector["adapter"], vector["salt"], media, lengths)
    options = Options(
        hash_algo=vector["algo"],
        hash_seed=vector["PYTHONHASHSEED"],
        adapter_path=vector["adapter_path"],
        lookahead=vector["lookahead"],
    )
    digests = native_hash.digests(prompt, vector["block_size"], options)
    assert [digest.hex() for digest in digests] == vector["hashes_hex"]
    assert Vllm().native_hashes(prompt, vector["block_size"], options) == vector["hashes_int"]
