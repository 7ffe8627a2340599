"""An event with a salt or a name that is over its limit costs only its own blocks."""

import pytest

from kvbus.base.hashing import LONGEST_NAME, LONGEST_SALT
from support import sglang, vllm
from support.vllm import END, A, B

SALT, NAME = "s" * (LONGEST_SALT + 1), "n" * (LONGEST_NAME + 1)


@pytest.mark.parametrize(
    ("make_rig", "plain", "too_long"),
    [
        (vllm.Vllm, vllm.stored([1], A), vllm.stored([2], B, extra_keys=[[SALT]])),
        (vllm.Vllm, vllm.stored([1], A), vllm.stored([2], B, lora_name=NAME, extra_keys=[[NAME]])),
        (sglang.Sglang, sglang.stored(A), sglang.stored(B, cache_salt=SALT)),
    ],
    ids=["vllm salt", "vllm adapter", "sglang salt"],
)
def test_such_an_event_is_skipped(make_rig, plain, too_long):
    rig = make_rig()
    rig.send(plain, too_long)
    assert (rig.match(A + END), rig.match(B + END)) == (16, 0)
    assert (rig.status.counters["skipped"], rig.status.counters["losses"]) == (1, 0)
    assert rig.status.accuracy == "at_least"
