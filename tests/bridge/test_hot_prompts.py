"""`kvbus bridge --prompts`."""

import json

import pytest

import kvbus
from kvbus.base.errors import KvbusError
from kvbus.bridge.prompt_file import MOST_PROMPTS, read_prompts
from kvbus.plugin import Prompt
from kvbus_vllm import Options, Vllm
from support.doctoring import START, StandIn
from support.ports import free_endpoint
from support.rig import MODEL
from support.vllm import batch, stored
from support.waiting import until

SYSTEM = "You answer questions about the timetable. " * 3


def test_a_late_bridge_places_new_chats_under_the_operators_prompts(processes, tmp_path):
    ids, chat = (
        list(range(500, 600)),
        {"messages": [{"role": "system", "content": SYSTEM}], "cache_salt": "SECRET"},
    )
    lines = [ids, chat | {"model": MODEL}, chat | {"model": "another"}]
    path, bus = tmp_path / "hot.jsonl", free_endpoint()
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode())
    with StandIn(history=[batch(), batch()], keep=1) as engine, kvbus.connect(bus) as index:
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
        del engine.routes["/tokenize"]
        bridge = processes.start("bridge", engine.argument, "--bus", free_endpoint(), "--prompts", path)
        bridge.wait_for_log("1 hot prompts are known")
    assert ("line 1 is left out" in bridge.log, "timetable" in bridge.log) == (True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no prompts"),
        ("[1]\nYou are SECRET", "line 2 is not one whole JSON value"),
        ('{\n"prompt": "SECRET"\n}', "line 1 is not one whole JSON value"),
        ("[1, -2]", "line 1 is not a prompt"),
        ('{"prompt": "x", "cache_salt": ["SECRET"]}', "cache_salt"),
        ('{"text": "SECRET"}', "has no prompt"),
        ("[1]\n" * (MOST_PROMPTS + 1), "keep the hottest"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, text, words):
    path = tmp_path / "hot.jsonl"
    path.write_text(text)
    with pytest.raises(KvbusError, match=words) as refusal:
        read_prompts(path)
    assert "SECRET" not in str(refusal.value)
