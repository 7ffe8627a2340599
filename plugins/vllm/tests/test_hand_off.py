"""The expectations are from vLLM 0.30.0's request models and its NIXL connector."""

import pytest

from kvbus.plugin import PrefillWorker
from kvbus.plugin.dialect import ApiBody
from kvbus_vllm import Vllm
from support.discovery import discover_from

HAND_OFF, WORKER = Vllm.dialect.hand_off, PrefillWorker("http://p", None, {})


@pytest.mark.parametrize(
    ("api", "body", "splits"),
    [
        ("chat", {"n": 1, "logprobs": True}, True),
        ("chat", {"use_beam_search": True}, False),
        ("completions", {"echo": True}, True),
        ("completions", {"echo": True, "logprobs": 0}, False),
        ("completions", {"truncate_prompt_tokens": -1}, False),
        ("responses", {"tools": [{"type": "function"}]}, True),
        ("responses", {"tools": [{"type": "namespace"}, {"type": "custom"}]}, True),
        ("responses", {"tools": [{"type": "tool_search", "execution": "client"}]}, True),
        ("responses", {"tools": [{"type": "web_search_preview"}]}, False),
        ("responses", {"background": True}, False),
        ("other", {}, False),
    ],
)
def test_only_one_sequence_with_one_prompt_is_split(api, body, splits):
    assert HAND_OFF.splits("", ApiBody(api, body)) == splits


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("chat", {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": None}),
        ("messages", {"max_tokens": 1}),
        ("responses", {"max_output_tokens": 1, "store": False}),
    ],
)
def test_a_prefill_makes_one_token_and_stores_no_response(api, expected):
    assert expected.items() <= HAND_OFF.prefill(ApiBody(api, {}), WORKER).items()


@pytest.mark.parametrize(
    ("connector", "kv_role", "expected"),
    [
        ("NixlConnector", "kv_producer", ("prefill", 90)),
        ("NixlConnector", "kv_consumer", ("decode", 90)),
        ("NixlConnector", "kv_both", (None, 90)),
        ("MultiConnector", "kv_producer", (None, None)),
    ],
)
def test_the_role_and_the_lease_are_discovered(connector, kv_role, expected):
    transfer = {
        "kv_connector": connector,
        "kv_role": kv_role,
        "kv_connector_extra_config": {"kv_lease_duration": 90},
    }
    routes = {
        "/v1/models": {"data": [{"id": "m"}]},
        "/metrics": 'vllm:nixl_num_failed_transfers_total{engine="0"} 0.0\n',
        "/server_info?config_format=json": {"vllm_config": {"kv_transfer_config": transfer}},
    }
    found = discover_from("vllm", routes)
    assert (found.role, found.options.kv_lease_duration) == expected
