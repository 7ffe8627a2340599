"""`kvbus bridge --prompts`."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.ports import free_endpoint
from harness.waiting import until
from kvbus.base.errors import KvbusError
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.late_start.hot_prompts import HotPrompts
from kvbus.bridge.late_start.prompt_file import MOST_PROMPTS, HotPrompt, read_prompts
from kvbus.plugin import Prompt
from kvbus.plugin.registry import installed
from kvbus.upstream.client import EngineClient
from kvbus.upstream.engine_http import EngineHttp, open_http_client
from kvbus_vllm import Options, Vllm
from support.doctoring import START, StandIn
from support.rig import MODEL
from support.vllm import batch, stored

SYSTEM = "You answer questions about the timetable. " * 3


def test_a_late_bridge_places_new_chats_under_the_operators_prompts(processes, tmp_path, bus, index):
    ids, chat = (
        list(range(500, 600)),
        {"messages": [{"role": "system", "content": SYSTEM}], "cache_salt": "SECRET"},
    )
    lines = [ids, chat | {"model": MODEL}, chat | {"model": "another"}]
    path = tmp_path / "hot.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode())
    with StandIn(history=[batch(), batch()], keep=1) as engine:
        bridge = processes.start("bridge", engine.argument, "--bus", bus, "--prompts", path)
        bridge.wait_for_log("2 hot prompts are known")
        for shared, salt in (ids, None), (START + list(SYSTEM.encode()), "SECRET"):
            tokens = shared[:96] + [7] * 33
            hashes = Vllm().native_hashes(Prompt(tokens, salt=salt), 16, Options())
            engine.zmq.publish(batch(stored(hashes[6:], tokens[96:128], hashes[5])))
            until(
                lambda tokens=tokens, salt=salt: index.match(tokens, MODEL, salt=salt) == {engine.name: 128}
            )
    assert "SECRET" not in bridge.log


def test_a_request_that_the_engine_cannot_tokenize_is_left_out_with_a_warning(processes, tmp_path):
    path = tmp_path / "hot.jsonl"
    path.write_text(f'"{SYSTEM}"\n[1, 2, 3]\n')
    with StandIn() as engine:
        engine.tokenize = None
        bridge = processes.start("bridge", engine.argument, "--bus", free_endpoint(), "--prompts", path)
        bridge.wait_for_log("1 hot prompts are known")
    assert ("line 1 is left out" in bridge.log, "timetable" in bridge.log) == (True, False)


def known_to_each(lines, *answers, engine="vllm"):
    """The prompts for engines of one model. Each has its answers from /tokenize in turn, or None for no `url`."""
    plugin, hot = installed().engine(engine), HotPrompts([HotPrompt("a line", body) for body in lines])

    async def ask(number, replies):
        async def tokenize(_):
            reply = replies.pop(0)
            return (
                web.Response(status=reply) if isinstance(reply, int) else web.json_response({"tokens": reply})
            )

        app = web.Application()
        app.router.add_post("/tokenize", tokenize)
        async with TestServer(app) as server, AsyncExitStack() as stack:
            client = stack.enter_context(open_http_client())
            http = EngineHttp(
                EngineClient(client), "" if replies is None else f"http://{server.host}:{server.port}"
            )
            found = await hot.for_engine(Profile(f"w{number}", plugin, plugin.options(), MODEL), http)
        return [(list(each.prompt.tokens), each.prompt.adapter) for each in found]

    return [asyncio.run(ask(*each)) for each in enumerate(answers)]


def test_an_engine_that_cannot_tokenize_does_not_take_a_prompt_from_the_others():
    assert known_to_each([{"prompt": "x"}], None, [[5, 6]], []) == [[], [([5, 6], None)], [([5, 6], None)]]


@pytest.mark.parametrize("answer", [400, 500, [-1], ["x"], None])
def test_a_line_that_the_engine_fails_on_does_not_hold_up_the_others(answer, caplog):
    assert known_to_each([{"prompt": "x"}, {"prompt": "y"}], [answer, [5]]) == [[([5], None)]]
    assert "a line is left out for w0" in caplog.text


def test_an_engine_that_is_not_ready_is_asked_again():
    with pytest.raises(KvbusError, match="503"):
        known_to_each([{"prompt": "x"}], [503])


@pytest.mark.parametrize(
    ("engine", "fields"),
    [("sglang", {"lora_path": "sql"}), ("trtllm", {"lora_request": {"lora_name": "sql", "lora_int_id": 7}})],
)
def test_a_request_may_name_its_adapter_in_the_engines_own_field(engine, fields):
    assert known_to_each([{"prompt": [5], **fields}], None, engine=engine) == [[([5], "sql")]]


def test_a_file_with_nothing_for_a_model_brings_a_warning(caplog):
    assert known_to_each([{"prompt": [5], "model": "misspelt"}], None) == [[]]
    assert f"no hot prompt is for the model {MODEL!r}" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no prompts"),
        ("[1]\nYou are SECRET", "line 2 is not one whole JSON value"),
        ('{\n"prompt": "SECRET"\n}', "line 1 is not one whole JSON value"),
        ("[1, -2]", "line 1 is not a prompt"),
        ('{"prompt": "x", "cache_salt": ["SECRET"]}', "cache_salt"),
        (json.dumps({"prompt": "x", "cache_salt": "SECRET" * 20_000}), "line 1: a cache salt has over"),
        ('{"text": "SECRET"}', "has no prompt"),
        ("[1]\n" * (MOST_PROMPTS + 1), "keep the hottest"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, text, words):
    path = tmp_path / "hot.jsonl"
    path.write_text(text)
    with pytest.raises(KvbusError, match=words) as refusal:
        read_prompts(path)
    assert "SECRET" not in str(refusal.value)
