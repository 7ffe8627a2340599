import json

import pytest

from kvbus.upstream.apis import Chat, Messages, Responses
from kvbus.upstream.stream_events import StreamStart, error_at_end


def data(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def named(name, **fields):
    return f"event: {name}\n{data(type=name, **fields)}"


ROLE = data(choices=[{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
TEXT = data(choices=[{"delta": {"content": 'data: {"error": {"code": 500}}'}}])
OPENING = named("response.created", response={"error": None, "instructions": "x" * 9000}) + named(
    "response.in_progress"
)
DONE = "data: [DONE]\n\n"
STREAMS = [
    (Chat(), ": keep-alive\n\n", False, None),
    (Chat(), ROLE, True, None),
    (Chat(), ROLE + TEXT + DONE, True, 200),
    (Chat(), data(error={"code": 503}) + DONE, False, 503),
    (Chat(), (ROLE + data(error={"code": "500"}) + DONE).replace("\n", "\r\n"), True, 500),
    (Chat(), data(object="error", code=400), False, 400),
    (Chat(), data(error="it failed"), False, 500),
    (Chat(), "data: not JSON\n\n", True, 200),
    (Chat(), '{"choices": ', True, 200),
    (Responses(), OPENING, False, None),
    (Responses(), data(type="response.created"), False, None),
    (Responses(), OPENING + named("response.completed", response={"error": None}), True, 200),
    (
        Responses(),
        OPENING + named("response.failed", response={"error": {"code": "server_error"}}),
        False,
        500,
    ),
    (Responses(), OPENING + named("error", code="rate_limit_exceeded"), False, 429),
    (Messages(), named("message_start") + named("ping"), False, None),
    (Messages(), named("message_start") + named("content_block_start"), True, 200),
    (Messages(), named("message_start") + named("error", error={"type": "overloaded_error"}), False, 503),
]


@pytest.mark.parametrize(("api", "stream", "has_token", "status"), STREAMS, ids=range(len(STREAMS)))
def test_a_streams_start_and_end_are_read_however_it_is_cut(api, stream, has_token, status):
    whole = stream.encode()
    for step in (1, 7, len(whole)):
        start = StreamStart(api)
        for at in range(0, len(whole), step):
            start.add(whole[at : at + step])
        assert (start.has_token, start.status) == (has_token, status)
    assert error_at_end(TEXT.encode() * 5 + whole) == (None if status == 200 else status)
