"""Messages that are taken as a run have the effect that they would have one by one."""

from itertools import islice
from random import Random

import pytest

from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.tools.pipeline import Pipeline
from kvbus.tools.recordings.format import RecordedMessage, Recording
from kvbus.tools.recordings.verify import profile_of
from support.ledgers import entries
from support.rig import feed_for
from support.vllm import CLEARED, LAYOUTS, RECORDINGS, batch, removed, stored


def state_of(feed):
    return [(w.state, w.counters, entries(w.ledger), w.ledger.caveats(), s.last) for w, s in feed.ranks.all]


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
        assert (state_of(together), requests[0]) == (state_of(apart), requests[1])
        is_reset = rng.random() < 0.02
        for feed in feeds:
            feed.on_replay_frames([b"", b"\xff" * 8, b""], 0.0)
            if is_reset:
                feed.reset(feed.ranks.first, None, 0.0)


@pytest.mark.parametrize("name", sorted(RECORDINGS | LAYOUTS))
def test_a_recording_of_vllm_gives_the_same_entries_in_runs(name):
    recording = Recording.open((RECORDINGS | LAYOUTS)[name])
    left = [record.frames for record in islice(recording, 300) if isinstance(record, RecordedMessage)]
    together, apart = (
        Feed(Pipeline().publisher, profile_of(recording, "w"), RankIdentity("w"), one_rank=True)
        for _ in range(2)
    )
    while left:
        run, left = left[:8], left[8:]
        together.on_run(run, 0.0)
        for frames in run:
            apart.on_frames(frames, 0.0)
        assert state_of(together) == state_of(apart)
