import json

import pytest

from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.usage_filter import UsageFilter
from kvbus.upstream.worker import EngineWorker

USAGE = {"usage": {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}}
TOKEN = {"choices": [{"delta": {"content": '"prompt_tokens" é'}, "finish_reason": None}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
MARK = {"system_fingerprint": "vllm-0.30.0-1a2b"}

# What an engine sends if it is asked for usage, and what it sends if it is not.
STREAMS = {
    "plain": ([TOKEN, FINISH, {"choices": []} | USAGE], [TOKEN, FINISH]),
    "the last chunk is marked": ([TOKEN, FINISH, {"choices": []} | USAGE | MARK], [TOKEN, FINISH | MARK]),
    "all are marked": ([TOKEN | MARK, FINISH | MARK, USAGE | MARK], [TOKEN | MARK, FINISH | MARK]),
    "usage is forced": ([TOKEN | USAGE, FINISH | USAGE, {"choices": []} | USAGE | MARK],) * 2,
    "it ignores the option": ([TOKEN, FINISH],) * 2,
    "it fails": ([TOKEN, {"error": {"message": "no"}} | USAGE],) * 2,
    "a huge event": ([{"x": "y" * 200_000}, FINISH, USAGE], [{"x": "y" * 200_000}, FINISH]),
}


def worker():
    return EngineWorker(name="w", url="http://w", engine="vllm", model="m")


def stream(events, line_end):
    lines = [": ping", *(f"data: {json.dumps(e, separators=(',', ':'))}" for e in events), "data: [DONE]"]
    return "".join(line + 2 * line_end for line in lines).encode()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_client_gets_the_bytes_that_it_would_have_had_however_they_are_cut(name, line_end):
    asked, unasked = (stream(events, line_end) for events in STREAMS[name])
    for step in (1, 7, 100, 10**6) if len(asked) < 1000 else (5000, 10**6):
        same_worker = worker()
        for _ in range(2):
            usage_filter = UsageFilter(same_worker)
            got = b"".join(usage_filter.feed(asked[at : at + step]) for at in range(0, len(asked), step))
            assert (got, usage_filter.flush()) == (unasked, b"")


def test_only_a_workers_first_stream_has_a_chunk_held_back_and_a_broken_one_loses_nothing():
    same_worker, finish = worker(), f"data: {json.dumps(FINISH)}\n\n".encode()
    first = UsageFilter(same_worker)
    assert (first.feed(finish + b"data: {"), first.flush()) == (b"", finish + b"data: {")
    UsageFilter(same_worker).feed(stream([FINISH, USAGE], "\n"))
    assert UsageFilter(same_worker).feed(finish) == finish


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({}, {"include_usage": True}),
        ({"stream_options": None}, {"include_usage": True}),
        ({"stream_options": {"include_usage": False, "more": 1}}, {"include_usage": True, "more": 1}),
        ({"stream_options": {"include_usage": "yes"}}, None),
        ({"stream_options": {"continuous_usage_stats": True}}, None),
        ({"stream_options": "wrong"}, None),
        ({"stream": False}, None),
    ],
)
def test_usage_is_asked_for_unless_that_would_change_more_than_one_chunk(given, sent):
    fields = {"model": "m", "prompt": "}", "stream": True} | given
    body = RequestBody.from_json(fields, worker())
    payload = body.for_worker(worker(), body.asking_for_usage(worker()))
    assert json.loads(b"".join(payload)) == fields | ({"stream_options": sent} if sent else {})
