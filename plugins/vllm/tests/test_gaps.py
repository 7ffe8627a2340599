from kvbus.tools.recordings.format import RecordedMessage, Recording
from support.vllm import RECORDINGS, Vllm


def survivors(recording):
    """Cut out the batches at a quarter, a half and three quarters. Gives the tokens found, and those cached."""
    records = list(recording)
    count = sum(isinstance(record, RecordedMessage) for record in records)
    cut = {count * quarter // 4 for quarter in (1, 2, 3)}
    rig, sequence, found, cached = Vllm(), -1, 0, 0
    for record in records:
        if isinstance(record, RecordedMessage):
            sequence += 1
            if sequence not in cut:
                rig.publish(record.frames[2], sequence)
        elif sequence not in cut:  # until the next batch, nothing can show the gap
            answer = rig.match(record.tokens, adapter=record.adapter, salt=record.salt, media=record.media)
            assert answer <= record.cached_tokens
            found, cached = found + answer, cached + record.cached_tokens
    return found, cached


def test_after_three_gaps_nothing_is_over_claimed_and_most_hits_survive():
    found, cached = map(
        sum, zip(*(survivors(Recording.open(path)) for path in RECORDINGS.values()), strict=True)
    )
    print(f"{found / cached:.1%} of cached tokens survive")
    assert found >= 0.75 * cached
