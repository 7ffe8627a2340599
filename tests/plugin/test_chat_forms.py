from kvbus.plugin import as_chat

SCHEMA = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": '{"q": 1}'}}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "One moment.", "reasoning_content": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "found"},
]


def test_a_responses_request_has_one_turn_for_an_assistants_items():
    items = [
        {"role": "user", "content": "hi"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "found"},
    ]
    body = {"model": "m", "instructions": "Be brief.", "input": items, "reasoning": {"effort": "low"}}
    body["tools"] = [{"type": "function", "name": "look_up", "parameters": SCHEMA}]
    chat = {"model": "m", "messages": TURNS, "tools": TOOLS, "reasoning_effort": "low"}
    assert as_chat(body, api="responses") == chat


def test_a_messages_request_has_a_turn_for_each_tools_result():
    blocks = [
        {"type": "thinking", "thinking": "hm"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "c1", "name": "look_up", "input": {"q": 1}},
    ]
    turns = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "found"}]},
    ]
    body = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": turns,
        "tool_choice": {"type": "any"},
    }
    body["tools"] = [{"name": "look_up", "input_schema": SCHEMA}]
    chat = {"messages": TURNS, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": True}
    assert as_chat(body, api="messages") == chat


def test_a_malformed_request_has_no_chat():
    for body in ({}, {"input": [1], "messages": [1]}, {"input": [{}], "messages": [{"content": [{}]}]}):
        assert [as_chat(body, api=api) for api in ("responses", "messages")] == [None, None]
