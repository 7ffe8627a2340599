import json

import pytest

from kvbus.plugin import KvbusError
from kvbus.plugin.registry import installed
from kvbus.upstream.apis import APIS
from kvbus.upstream.tokenizer.routes import read_rendered

dialect = installed().engine("trtllm").dialect
SQL = {"lora_name": "sql", "lora_int_id": 7, "lora_path": "/adapters/sql"}


def test_an_adapter_is_served_only_with_the_clients_own_lora_request():
    assert dialect.adapter(SQL) == ("sql", 7)
    assert dialect.spell({"lora_request": SQL}, "m", "sql", ()) == {"model": "m", "lora_request": SQL}
    assert dialect.spell({}, "m", "sql", ("sql",)) is None


@pytest.mark.parametrize("value", ["sql", {}, SQL | {"lora_int_id": True}, SQL | {"lora_int_id": 2**63}])
def test_a_bad_lora_request_is_refused(value):
    with pytest.raises(KvbusError, match="lora_int_id"):
        dialect.adapter(value)


def test_only_text_is_tokenized_and_with_no_other_field():
    assert dialect.tokenize({"model": "m", "prompt": "hi"}) == ("/_internal/tokenize", {"prompt": "hi"})
    assert dialect.tokenize({"model": "m", "messages": []}) is None


def test_a_salt_is_trusted_in_chat_alone():
    assert dialect.reads_cache({"messages": [], "cache_salt": "s"})
    assert not dialect.reads_cache({"prompt": "hi", "cache_salt": "s"})


def test_the_render_routes_give_tokens_unless_the_server_doubts_them():
    def tokens(path, answer):
        found = read_rendered("trtllm", APIS[path], json.dumps(answer).encode())
        return found and list(found.ids)

    rendered = {"request": {"token_ids": [9]}, "token_ids": [1, 2], "fingerprint": {}}
    assert dialect.render({"messages": []}) == "/v1/chat/completions/render"
    assert tokens("/v1/chat/completions", rendered) == tokens("/v1/completions", [rendered]) == [1, 2]
    assert tokens("/v1/chat/completions", rendered | {"tokens_trusted": False}) is None
    assert tokens("/v1/completions", [rendered, rendered]) is None
    assert dialect.render({"messages": [], "tool_choice": {"function": {"name": "f"}}}) is None
