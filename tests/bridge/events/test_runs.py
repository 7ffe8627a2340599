"""Messages that are taken as a run have the effect that they would have one by one."""

from random import Random

import pytest

from kvbus.tools.pipeline import Pipeline
from support.ledgers import entries
from support.rig import feed_for
from support.vllm import CLEARED, batch, removed, stored


def messages(rng):
    """A decoding engine's, with a fault now and then."""
    sent, number = [], 0
    for block in range(1, 400):
        event = stored([block], [block] * 16, parent=block - 1 if block % 7 != 1 else None)
        frames = [b"", number.to_bytes(8), batch(event, removed(rng.randrange(400)))]
        number += 1
        match rng.randrange(150):
            case 0:  # a gap
                continue
            case 1:  # a restart
                number = 0
            case 2:  # a repeat
                sent += sent[-1:]
            case 3:
                frames[2] = frames[2][:-5]
            case 4:
                frames = rng.choice([frames[1:], [*frames, b""], [b"", frames[1][1:], frames[2]]])
            case 5:
                frames[2] = batch(CLEARED)
            case 6 if block > 300:
                frames[2] = batch(event, rank=1)
        sent.append(frames)
    return sent


@pytest.mark.parametrize("has_replay", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_run_has_the_effect_of_its_messages(seed, has_replay):
    rng, requests = Random(seed), ([], [])
    together, apart = feeds = [
        feed_for(Pipeline().publisher, "vllm", request_replay=asked.append if has_replay else None)
        for asked in requests
    ]
    left = messages(rng)
    while left:
        run, left = left[: (length := rng.randint(1, 12))], left[length:]
        together.on_run(run, 0.0)
        for frames in run:
            apart.on_frames(frames, 0.0)
        mine, theirs = (
            [(w.state, w.counters, w.ledger.caveats(), entries(w.ledger), s.last) for w, s in feed.ranks.all]
            for feed in feeds
        )
        assert (mine, requests[0]) == (theirs, requests[1])
        is_reset = rng.random() < 0.02
        for feed in feeds:
            feed.on_replay_frames([b"", b"\xff" * 8, b""], 0.0)
            if is_reset:
                feed.reset(feed.ranks.first, None, 0.0)
