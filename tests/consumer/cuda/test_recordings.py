"""Every engine's recordings through `match_batch`, on every kind of index."""

from pathlib import Path

import pytest

from kvbus.tools import pipeline
from kvbus.tools.recordings import verify
from kvbus.tools.recordings.format import Recording
from kvbus.tools.recordings.score import Score
from support.indexes import Fleet
from support.indexes import kind as kind

RECORDINGS = sorted((Path(__file__).parents[3] / "plugins").glob("*/*/*/*.jsonl.gz"))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name.split(".")[0])
def test_a_batch_gives_the_engines_answers(kind, path, monkeypatch):
    answers, ask = [], Score.ask

    def ask_in_a_batch_too(score, view, worker, probe):
        ask(score, view, worker, probe)
        probes = score.probes[-3:]  # the earlier ones put this one anywhere in the batch's tokens
        result = view.match_batch(
            [each.tokens for each in probes],
            score.recording.header.model,
            [each.adapter for each in probes],
            [each.salt for each in probes],
            [each.media for each in probes],
        )
        answers.append(result.tokens[-1, result.workers.index(worker)])

    monkeypatch.setattr(Score, "ask", ask_in_a_batch_too)
    monkeypatch.setattr(pipeline, "Follower", lambda *_, **__: Fleet(kind).follower)
    score = verify.verify(Recording.open(path))
    assert answers == score.answers == score.expected
    assert sum(answers) > 0
