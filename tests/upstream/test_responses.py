import json

import pytest

from kvbus.upstream.apis import Completions, Messages, Responses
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


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("tools", [10, 50_000, 9_000_000])
def test_usage_is_found_before_a_responses_tools_and_not_in_them(streamed, tools):
    # Only a parser can tell this example from the real thing, and the largest responses are not parsed.
    example = {"input_tokens": 1} if tools < 1_000_000 else {"type": "string"}
    response = {
        "usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}, "total_tokens": 10},
        "tools": [{"description": "x" * tools, "parameters": {"default": {"usage": example}}}],
    }
    events = [{"response": response | {"usage": None}}, {"delta": "x" * 9000}, {"response": response}]
    text = "".join(f"event: e\ndata: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n"
    data, ends = (text if streamed else json.dumps(response, indent=1)).encode(), ResponseEnds(streamed)
    for start in range(0, len(data), 4000):
        ends.add(data[start : start + 4000])
    usage = Responses().usage(b"", ends.end)
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (9, {"cached_tokens": 4})


def test_a_tool_calls_argument_is_not_taken_for_usage():
    message = {"usage": {"input_tokens": 7}, "content": [{"input": {"usage": {"input_tokens": 1}}}]}
    assert Messages().usage(b"", json.dumps(message).encode())["prompt_tokens"] == 7
