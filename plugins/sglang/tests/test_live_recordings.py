"""The live server's recordings are exact in test_recordings.py. These tests show that they are hard to get right."""

from collections import Counter

import msgspec
import pytest

from kvbus.tools.recordings.format import Probe, RecordedMessage, Recording
from kvbus_sglang import events, translator
from support.recordings import score_of
from support.sglang import RECORDINGS

TAPPED = sorted(name for name in RECORDINGS if name.startswith(("sglang-live-state", "sglang-live-window")))


def errors(name):
    """Return how far each answer is above the engine's, and the worker's accuracy."""
    score = score_of(RECORDINGS[name])
    pairs = zip(score.answers, score.probes, strict=True)
    return [answer - probe.cached_tokens for answer, probe in pairs], score.accuracy


@pytest.mark.parametrize("name", TAPPED)
def test_the_traffic_has_salted_hits_evictions_and_a_flush(name):
    seen = Counter()
    for record in Recording.open(RECORDINGS[name]):
        if isinstance(record, Probe):
            seen["probes"] += 1
            seen["salted hits"] += bool(record.salt and record.cached_tokens)
        elif isinstance(record, RecordedMessage):
            for event in events.decode(record.frames[-1]).events.engine_events:
                seen["flushes"] += isinstance(event, events.Cleared) and seen["probes"] > 0
                if isinstance(event, events.Removed):
                    seen[f"{event.medium} evictions"] += len(event.block_hashes)
    wanted = {"salted hits", "flushes", "GPU evictions"}
    wanted |= {"CPU_PINNED evictions"} if "hicache" in name else set()
    assert seen["probes"] >= 200
    assert wanted <= (+seen).keys()


@pytest.mark.parametrize("name", TAPPED)
def test_without_the_taps_reports_answers_are_too_high_and_say_so(name, monkeypatch):
    apply = translator.SglangTranslator.apply
    monkeypatch.setattr(
        translator.SglangTranslator,
        "apply",
        lambda self, batch: apply(self, msgspec.structs.replace(batch, report=None)),
    )
    excess, accuracy = errors(name)
    assert (min(excess), accuracy) == (0, "at_most")
    assert max(excess) > 0


def test_a_real_server_skipped_a_short_load_from_the_host(monkeypatch):
    monkeypatch.setattr(translator, "_LEAST_HOST_LOAD", 0)
    excess, _ = errors("sglang-live-hicache-short-load")
    assert 0 < max(excess) < 10
