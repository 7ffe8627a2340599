"""Other weights under an adapter's old name. The hashes are vLLM's own, which cover the adapter's path."""

import pytest

from kvbus.plugin import Prompt
from kvbus_vllm import Options
from kvbus_vllm import Vllm as Plugin
from support.vllm import END, A, B, C, Vllm, stored


def store(tokens, path, lora_id=1, name="sql"):
    hashes = Plugin().native_hashes(Prompt(tokens, name), 16, Options(adapter_path=path))
    return stored(hashes, tokens, lora_id=lora_id, lora_name=name, extra_keys=[[name]] * len(hashes))


def hits(rig, *prompts, name="sql"):
    return [rig.match(prompt + END, adapter=name) for prompt in prompts]


@pytest.mark.parametrize("lora_id", [1, 2])
def test_a_known_first_block_under_another_hash_proves_a_reload(lora_id):
    rig = Vllm(store(C, "old"), store(A + B, "old"), stored([1], C), store(C, "x", 7, "other"))
    rig.send(store(A, "new", lora_id))
    assert (hits(rig, A + B, C), rig.status.accuracy) == ([16, 0], "exact")
    assert (rig.match(C + END), hits(rig, C, name="other")) == (16, [16])


def test_a_new_path_in_the_list_of_models_proves_a_reload():
    rig = Vllm(store(A + B, "old"), adapter_paths={"sql": "old"})
    rig.configure(adapter_paths={"sql": "new"})
    assert (hits(rig, A + B), rig.status.accuracy) == ([0], "exact")


def test_a_path_that_is_listed_late_keeps_the_new_blocks():
    rig = Vllm(store(A + B, "old"), adapter_paths={"sql": "old"})
    rig.send(store(C, "new", 2))
    rig.configure(adapter_paths={"sql": "new"})
    assert (hits(rig, A + B, C), rig.status.accuracy) == ([0, 16], "exact")


def test_a_new_id_alone_may_be_the_same_weights():
    whole = store(A + B + C, "same", 2)
    rig = Vllm(store(A + B, "same"), store(C, "same", 2))
    assert (hits(rig, A + B, C), rig.status.accuracy) == ([0, 16], "at_least")
    rig.send(stored(whole["block_hashes"][2:], C, whole["block_hashes"][1], lora_id=2, lora_name="sql"))
    assert hits(rig, A + B + C) == [48]


def test_a_request_that_still_runs_on_the_old_weights_adds_nothing():
    rig = Vllm(store(A, "old"), store(A, "new", 2), store(B, "old"))
    assert hits(rig, A, B) == [16, 0]


def test_before_the_path_was_hashed_a_reload_keeps_the_blocks():
    rig = Vllm(store(A, "any"), store(B, "any", 2), version="0.30.0", eagle=False)
    assert (hits(rig, A, B), rig.status.accuracy) == ([16, 16], "exact")


def test_resetting_one_adapter_leaves_every_other():
    names = [f"lora-{number}" for number in range(400)]
    rig = Vllm(*(store(A, name, number + 1, name) for number, name in enumerate(names)))
    rig.worker.clear("lora-151")
    rig.send()
    assert [name for name in names if hits(rig, A, name=name) != [16]] == ["lora-151"]
