import pytest

from kvbus.plugin.dialect import ApiBody
from kvbus_vllm import Vllm

dialect = Vllm.dialect
MESSAGES = [{"role": "user", "content": "hi"}]


def test_an_adapter_is_the_model_and_must_be_listed():
    assert dialect.spell({}, "base", None, ()) == {"model": "base"}
    assert dialect.spell({}, "base", "sql", ("sql",)) == {"model": "sql"}
    assert dialect.spell({}, "base", "sql", ("chat",)) is None


def test_tokenize_gets_what_shapes_the_prompt_and_no_salt():
    body = {"model": "m", "prompt": "hi", "add_special_tokens": False}
    assert dialect.tokenize(body | {"cache_salt": "s", "stream": True}) == ("/tokenize", body)


def test_what_only_chat_passes_to_the_template_goes_as_its_arguments():
    body = {"model": "m", "messages": MESSAGES, "tools": [{"type": "function"}]}
    more = {"tool_choice": "required", "reasoning_effort": "none", "chat_template_kwargs": {"x": 1}}
    arguments = {"x": 1, "reasoning_effort": "none", "enable_thinking": False, "tool_choice": "required"}
    asked = body | {"chat_template_kwargs": arguments, "reasoning_effort": "none"}  # the latter for gpt-oss
    assert dialect.tokenize(body | more) == ("/tokenize", asked)


@pytest.mark.parametrize(
    ("fields", "reads"),
    [
        ({"logprobs": 2}, True),
        ({"echo": True}, True),
        ({"echo": True, "messages": MESSAGES}, False),
        ({"echo": True, "messages": MESSAGES, "top_logprobs": None}, True),
        ({"echo": True, "logprobs": 0}, False),
        ({"prompt_logprobs": 0}, False),
        ({"truncate_prompt_tokens": 8}, False),
    ],
)
def test_some_requests_do_not_read_their_prompt_from_the_cache(fields, reads):
    assert dialect.reads_cache({"prompt": "hi"} | fields) is reads


def test_earlier_reasoning_is_renamed_as_chat_does():
    body = {"model": "m", "messages": [{"role": "assistant", "content": "", "reasoning_content": "hm"}]}
    assert dialect.tokenize(body)[1]["messages"] == [{"role": "assistant", "content": "", "reasoning": "hm"}]


def test_only_a_chat_with_long_call_ids_may_have_them_cut():
    turns = [{"tool_calls": [{"id": "call_123456789"}]}, {"role": "tool", "tool_call_id": "call_123456789"}]
    (cut,) = dialect.rewrites({"messages": turns}).values()
    short = [{"tool_calls": [{"id": "123456789"}]}, {"role": "tool", "tool_call_id": "123456789"}]
    assert (cut({"messages": turns}), dialect.rewrites({"messages": short})) == ({"messages": short}, {})


@pytest.mark.parametrize(("release", "guess"), [("0.30.0", 0), ("0.31.0", 1), ("", 1)])
def test_a_system_turn_is_first_guessed_to_go_where_that_release_puts_it(release, guess):
    turns = [*MESSAGES, {"role": "system", "content": "9 left."}]
    _, asked = dialect.tokenize(ApiBody("messages", {"system": "Be brief.", "messages": turns}, release))
    (rewrite,) = dialect.rewrites(asked).values()
    moved = [{"role": "system", "content": "Be brief.9 left."}, *MESSAGES]
    forms = moved, [{"role": "system", "content": "Be brief."}, *turns]
    assert (asked["messages"], rewrite(asked)["messages"]) == (forms[guess], forms[1 - guess])


@pytest.mark.parametrize(
    ("release", "names"),
    [
        ("0.30.0", ["disk__read"]),
        ("0.32.0", ["disk__read", "patch"]),
        ("0.36.0", ["disk__read", "disk__patch", "patch"]),
    ],
)
def test_an_agents_tools_become_the_functions_that_its_release_shows(release, names):
    custom = {"type": "custom", "name": "patch"}
    group = {"type": "namespace", "name": "disk", "tools": [{"type": "function", "name": "read"}, custom]}
    body = {"input": "hi", "tools": [group, custom, {"type": "web_search"}]}
    _, asked = dialect.tokenize(ApiBody("responses", body, release))
    assert [tool["function"]["name"] for tool in asked["tools"]] == names


@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize("turns", [None, 7, [7], [{}], [{"role": "system", "content": [7]}]])
def test_a_malformed_request_is_left_for_the_engine_to_refuse(api, turns):
    assert dialect.tokenize(ApiBody(api, {"messages": turns, "input": turns})) is None
