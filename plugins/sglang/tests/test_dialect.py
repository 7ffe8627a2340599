import pytest

from kvbus.plugin import KvbusError
from kvbus.plugin.dialect import ApiBody
from kvbus.plugin.registry import installed

dialect = installed().engine("sglang").dialect


def test_an_adapter_follows_the_model_and_must_be_listed():
    assert dialect.spell({}, "base", None, ()) == {"model": "base"}
    assert dialect.spell({}, "base", "sql", ("sql",)) == {"model": "base:sql"}
    assert dialect.spell({"lora_path": "sql"}, "base", "sql", ()) is None


def test_lora_path_names_one_adapter():
    assert dialect.adapter("sql") == ("sql", None)
    with pytest.raises(KvbusError):
        dialect.adapter(["sql", "chat"])


def test_tokenize_gets_only_what_chat_would_heed():
    body = {"model": "m", "messages": [], "tools": [], "tool_choice": "none", "parallel_tool_calls": False}
    body |= {"thinking": {"type": "disabled"}, "reasoning": {"effort": "high"}, "task": "query"}
    others = {"add_generation_prompt": False, "cache_salt": "s", "stream": True, "prompt": "stray"}
    assert dialect.tokenize(body | others) == ("/tokenize", body)


def test_only_a_chat_has_input_ids():
    assert dialect.prompt_ids({"messages": [], "input_ids": [5]}) == [5]
    assert dialect.prompt_ids({"prompt": "hi", "input_ids": [5]}) is None


def test_an_extra_key_hides_the_scope():
    assert dialect.reads_cache({"prompt": "hi", "cache_salt": "s"})
    assert not dialect.reads_cache({"prompt": "hi", "extra_key": "k"})


def test_a_developers_turn_is_labelled_and_only_responses_may_join_it_to_the_instructions():
    turns = [{"role": "developer", "content": [{"type": "input_text", "text": "No jokes."}]}]
    _, asked = dialect.tokenize(ApiBody("responses", {"instructions": "Be brief.", "input": turns}))
    assert [turn["role"] for turn in asked["messages"]] == ["system", "system"]
    (join,) = dialect.rewrites(asked).values()
    joined = {"role": "system", "content": "Be brief.\n\nDeveloper instructions:\nNo jokes."}
    assert join(asked) == {"messages": [joined]}
    assert dialect.rewrites(dialect.tokenize(ApiBody("chat", asked))[1]) == {}


def test_the_tools_of_responses_and_messages_get_the_servers_defaults_in_its_order():
    def function(api, **body):
        return list(dialect.tokenize(ApiBody(api, body))[1]["tools"][0]["function"].items())

    name, schema, strict = ("name", "f"), ("parameters", {"type": "object"}), ("strict", False)
    tools = [{"type": "function", "parameters": schema[1], "name": "f"}]
    assert function("responses", input="hi", tools=tools) == [name, ("description", None), schema, strict]
    tools = [{"input_schema": schema[1], "name": "f"}]
    assert function("messages", messages=[], tools=tools) == [name, schema, strict]


def test_a_later_system_turn_of_messages_may_be_put_in_tags_or_by_an_older_release_first():
    def rewritten(release):
        turns = [{"role": "user", "content": "hi"}, {"role": "system", "content": " 9 left. "}]
        _, asked = dialect.tokenize(ApiBody("messages", {"system": "Be brief.", "messages": turns}, release))
        (rewrite,) = dialect.rewrites(asked).values()
        return [turn["content"] for turn in rewrite(asked)["messages"]]

    assert rewritten("1.0.1") == ["Be brief.", "hi\n\n<system>9 left.</system>"]
    assert rewritten("0.5.15") == ["Be brief.\n9 left.", "hi"]
