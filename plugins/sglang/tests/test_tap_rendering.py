"""The tap's render routes never stop a server from starting. `make live-sglang PART=shapes` checks their tokens."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvbus.upstream.apis import APIS
from kvbus.upstream.tokenizer.routes import read_rendered
from kvbus_sglang.tap import rendering


@pytest.mark.parametrize(
    ("version", "reason"),
    [("7.0.0", "it does not know SGLang 7.0.0"), ("1.0.1", "it met an error (AttributeError)")],
    ids=["an unknown release", "other names than expected"],
)
def test_a_server_that_is_not_understood_gets_no_routes(monkeypatch, caplog, version, reason):
    app = Mock()
    monkeypatch.setitem(sys.modules, "sglang.srt.entrypoints.http_server", SimpleNamespace(app=app))
    rendering.install(version)
    assert not app.mock_calls
    assert f"rendering is off: {reason}" in caplog.text


def test_the_router_takes_only_an_answer_with_token_ids():
    api = APIS["/v1/messages"]
    assert list(read_rendered("sglang", api, b'{"token_ids": [5, 6]}').ids) == [5, 6]
    assert read_rendered("sglang", api, b'{"error": "no"}') is None
