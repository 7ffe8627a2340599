"""Every engine's recordings through `match_batch`, on every kind of index."""

import pytest

from kvbus.tools import pipeline
from kvbus.tools.recordings.score import Score
from support.indexes import Fleet
from support.indexes import kind as kind
from support.recordings import recordings, score_of

RECORDINGS = recordings("*/*/*/*")


@pytest.mark.parametrize("path", RECORDINGS.values(), ids=RECORDINGS)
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
    score = score_of(path)
    assert answers == score.answers == score.expected
    assert sum(answers) > 0
