"""An adapter that is loaded again under its name. SGLang gives each load an id, which its hashes include."""

import msgspec

from kvbus.base.hashing import canonical_hash
from kvbus.plugin import Scope, Tokens
from kvbus.plugin.ledger import BridgeLedger
from kvbus_sglang.engine import Sglang as Engine
from kvbus_sglang.options import Options
from support.rig import MODEL
from support.sglang import Sglang, hashes, stored
from support.vllm import CLEARED, END, batch

OLD, NEW = "a" * 32, "b" * 32
PROMPT, OTHER, THIRD = list(range(100, 196)), list(range(300, 364)), list(range(500, 532))


def of_load(load, tokens, adapter="sql", **fields):
    return stored(tokens, extra_key=load, lora_name=adapter, **fields)


def answers(sglang, *prompts, **scope):
    matches = [sglang.match(prompt + END, adapter="sql", **scope) for prompt in prompts]
    return *matches, sglang.status.accuracy


def test_discovery_drops_the_earlier_load_before_any_request_shows_it():
    ids = {"sql": OLD, "chat": "c" * 32}
    sglang = Sglang(
        of_load(OLD, PROMPT), of_load(ids["chat"], PROMPT, "chat"), stored(PROMPT), adapter_ids=ids
    )
    assert answers(sglang, PROMPT) == (96, "exact")
    sglang.configure(adapter_ids=ids | {"sql": NEW})
    assert answers(sglang, PROMPT) == (0, "exact")
    assert (sglang.match(PROMPT + END, adapter="chat"), sglang.match(PROMPT + END)) == (96, 96)


def test_blocks_of_a_new_load_that_come_before_discovery_are_kept():
    sglang = Sglang(of_load(OLD, PROMPT), adapter_ids={"sql": OLD})
    sglang.send(of_load(NEW, OTHER), of_load(NEW, THIRD, cache_salt="s"))
    assert sglang.status.accuracy == "estimate"
    sglang.configure(adapter_ids={"sql": NEW})
    assert answers(sglang, PROMPT, OTHER) == (0, 64, "exact")
    assert answers(sglang, THIRD, salt="s") == (32, "exact")


def test_an_adapter_that_discovery_has_yet_to_list_matches_once_it_is_listed():
    sglang = Sglang(of_load(NEW, PROMPT), adapter_ids={})
    assert answers(sglang, PROMPT) == (0, "at_least")
    sglang.configure(adapter_ids={"sql": NEW})
    assert answers(sglang, PROMPT) == (96, "exact")
    sglang.configure(adapter_ids={})
    assert answers(sglang, PROMPT) == (0, "exact")


def test_an_extra_key_or_a_replayed_earlier_load_never_matches():
    sglang = Sglang(of_load(NEW, THIRD), of_load(f"key{NEW}", PROMPT), adapter_ids={"sql": NEW})
    sglang.send(of_load(OLD, PROMPT), of_load(NEW, OTHER))
    assert answers(sglang, PROMPT, OTHER, THIRD) == (0, 64, 32, "at_least")


def test_without_ids_a_first_page_that_returns_under_another_hash_shows_a_new_load():
    sglang = Sglang(of_load(OLD, PROMPT), of_load(OLD, OTHER), of_load(OLD, PROMPT, medium="CPU_PINNED"))
    assert answers(sglang, PROMPT, OTHER) == (96, 64, "exact")
    sglang.send(of_load(NEW, PROMPT[:32]))
    assert answers(sglang, PROMPT, OTHER) == (32, 0, "estimate")
    sglang.send(of_load(NEW, OTHER))  # this is the same new load, and must not drop its own blocks
    assert answers(sglang, PROMPT, OTHER) == (32, 64, "estimate")
    sglang.send(CLEARED)
    assert sglang.status.accuracy == "exact"


def test_a_load_that_changed_while_the_bridge_was_down_is_dropped_on_restoring():
    engine, ledger = Engine(), BridgeLedger(canonical_hash(b""), MODEL)
    first = engine.translator(Options(adapter_ids={"sql": OLD}), ledger)
    first.apply(
        engine.decode(batch(of_load(OLD, PROMPT), of_load(NEW, OTHER, cache_salt="secret")))[0].events
    )
    saved = msgspec.msgpack.encode(first.save())
    assert b"secret" not in saved
    (root,) = ledger.find(Tokens(PROMPT[:16]), scope=Scope("sql"))
    assert root == hashes(PROMPT, extra_key=OLD)[0] % 2**64
    engine.translator(Options(adapter_ids={"sql": NEW}), ledger).restore(msgspec.msgpack.decode(saved))
    block = ledger.block(root)
    assert not (block and block.held)
