"""Against the answers of a model of the engine, and the hashes of the engine's own code."""

import pytest

from kvbus.plugin import KvbusError, Media, Prompt
from kvbus.testing import Conformance
from kvbus_trtllm import Options, Trtllm, v1_hash, v2_hash
from kvbus_trtllm.salts import RULES, salt_id
from support.recordings import score_of
from support.trtllm import RECORDINGS, VECTORS


def named(vector):
    return vector["name"]


def native_hashes(vector, **options):
    items = vector.get("media", ())
    media = [Media(item["digest"], item["position"]) for item in items]
    adapter = None if vector["lora_id"] is None else str(vector["lora_id"])
    prompt = Prompt(vector["tokens"], adapter, vector["salt"], media, [item["length"] for item in items])
    options = Options(salt_rule=vector.get("salt_rule"), **options)
    return Trtllm().native_hashes(prompt, vector["block_size"], options)


class TestConformance(Conformance):
    engine = "trtllm"
    recordings = RECORDINGS.values()


@pytest.mark.parametrize("name", sorted(RECORDINGS))
def test_every_probe_is_exact(name):
    score = score_of(RECORDINGS[name])
    assert score.answers == [probe.cached_tokens for probe in score.probes]
    assert sum(score.answers) > 0


@pytest.mark.parametrize("vector", VECTORS["salt_ids"], ids=lambda vector: ascii(vector["salt"]))
def test_each_rule_turns_a_salt_into_the_engines_id(vector):
    assert {"salt": vector["salt"]} | {rule: salt_id(vector["salt"], rule) for rule in RULES} == vector


@pytest.mark.parametrize("vector", VECTORS["v1"], ids=named)
def test_the_v1_hash_equals_the_engines_own(vector):
    if extra := vector.get("token_extra_ids"):
        chain, tokens = [0], vector["tokens"]
        for at in range(0, len(tokens), 4):
            chain.append(v1_hash.block_hash(chain[-1], tokens[at : at + 4], extra_ids=extra[at : at + 4]))
        assert chain[1:] == vector["hashes"]
    else:
        assert native_hashes(vector) == vector["hashes"]


@pytest.mark.parametrize("vector", VECTORS["v2"], ids=named)
def test_the_v2_hash_equals_the_engines_own(vector):
    root = v2_hash.root(vector["lora_id"], vector.get("salt_id"))
    keys = list(v2_hash.keys(root, vector["tokens"], vector["block_size"], vector["token_bytes"]))
    assert root.hex() == vector["root"]
    assert [key.hex() for key in keys] == vector["v2_sha256"]
    assert [v2_hash.shorten(key) for key in keys] == vector["v2_sha256_64"]
    if mixed := vector.get("v1_block_key"):  # under that label, V2 changes its hash at the first media block
        assert [v1_hash.block_hash(0, vector["tokens"][:4]), *map(v2_hash.shorten, keys[1:])] == mixed
    for algo in () if "media" in vector else ("v2_sha256", "v2_sha256_64"):
        assert native_hashes(vector, hash_algo=algo, token_bytes=vector["token_bytes"]) == vector[algo]


@pytest.mark.parametrize(
    ("prompt", "options", "remedy"),
    [
        (Prompt([1], adapter="sql"), Options(), "an adapter's id"),
        (Prompt([1], media=[Media("cat", 0)], media_lengths=[1]), Options(), "64 hex digits"),
        (Prompt([1], media=[Media("cat", 0)], media_lengths=[1]), Options(hash_algo="v2_sha256"), "--media"),
    ],
)
def test_a_prompt_that_cannot_be_hashed_is_refused(prompt, options, remedy):
    with pytest.raises(KvbusError, match=remedy):
        Trtllm().native_hashes(prompt, 1, options)
