import json

import pytest

from kvbus.upstream.apis import Completions
from kvbus.upstream.responses import ResponseEnds


@pytest.mark.parametrize("step", [1, 7, 100_000])
def test_usage_is_found_however_the_response_is_cut(step):
    usage = {"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    parts = [{"text": "x" * 20_000, "usage": None}, {"usage": usage, "text": '"usage": {"é": 1}'}]
    data, tail = (
        "".join(f"data: {json.dumps(part)}\n\n" for part in parts).encode(),
        ResponseEnds(streamed=True),
    )
    for start in range(0, len(data), step):
        tail.add(data[start : start + step])
    assert Completions().usage(b"", tail.end) == usage
