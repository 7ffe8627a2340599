"""Today's bridge takes up the checkpoints that a release's bridge wrote.

Replay has only the last batch that was saved. That proves the same engine life, but cannot rebuild the cache,
so the blocks come from the checkpoint or not at all.
"""

import shutil

from compatibility.folders import read
from compatibility.resuming import resume
from compatibility.traffic import probes_in, traffic_of

LOST = "{} lost its checkpoint's blocks. If its plugin has a new option, see the checkpoint's options digest"


def test_a_released_checkpoint_brings_the_answers_back(release, processes, tmp_path):
    traffic, released = traffic_of(release), read(release / "resumed.json")
    folder = shutil.copytree(release / "checkpoints", tmp_path / "checkpoints")
    today = resume(processes, traffic, folder)

    assert list(folder.glob("*.unusable")) == []
    for name, each in traffic.items():
        now, then = today[name], released[name]
        truth = [probe["cached_tokens"] for probe in probes_in(each["steps"][each["cut"] :])]
        if each["polled"]:
            # With no replay only the blocks' names survive, and prefixes come back as requests extend them.
            bounds = zip(then["later"], now["later"], truth, strict=True)
            assert all(least <= answer <= most for least, answer, most in bounds), LOST.format(name)
        else:
            assert now["earlier"] == then["earlier"], LOST.format(name)
            assert now["later"] == truth, name
        assert now["accuracy"] in (then["accuracy"], "exact"), name
