"""Recovering the adapter and the salt from native hashes."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbus.plugin import KvbusError, Scope
from kvbus_trtllm import Options, v1_hash
from kvbus_trtllm.options import ScopeList, with_scopes_file
from kvbus_trtllm.scopes import MOST_LEARNED
from support.trtllm import PROMPT, V1, V2, VECTORS, Manager, Trtllm

V2_KEY = Manager(2)
EACH = pytest.mark.parametrize("manager", [V1, V2_KEY, V2, Manager(2, "v2_sha256_64", width=8)], ids=repr)
SCOPED = [
    (Manager(version, algo), vector, vector[field])
    for version, algo, kind, field in [
        (1, "v1_block_key", "v1", "hashes"),
        (2, "v1_block_key", "v1", "hashes"),
        (2, "v2_sha256", "v2", "v2_sha256"),
        (2, "v2_sha256_64", "v2", "v2_sha256_64"),
    ]
    for vector in VECTORS[kind]
    if vector["tokens"] == PROMPT
]


def learn(worker, adapter=None, salt=None, adapter_id=None):
    worker.feed.workers[0].translator.learn(Scope(adapter, salt), adapter_id)
    worker.pipeline.publisher.changed(worker.feed.workers[0])
    worker.pipeline.settle()


def test_the_scope_of_each_of_the_engines_own_hashes_is_found():
    assert len(SCOPED) > 50
    for manager, vector, hashes in SCOPED:
        names = {None: None, 0: "zero", 7: "sql", 8: "chat"}
        listed = {name: number for number, name in names.items() if name}
        worker = Trtllm(
            manager.stored(PROMPT, hashes=hashes), adapters=listed, salts=("tenant-b", "tenant-a")
        )
        for number, name in names.items():
            for salt in (None, "tenant-a", "tenant-b"):
                is_own = (number, salt) == (vector["lora_id"], vector["salt"])
                assert worker.match(PROMPT, adapter=name, salt=salt) == 28 * is_own, (manager, vector["name"])


_u64 = st.integers(0, 2**64 - 1)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1), st.lists(_u64, min_size=1), _u64, st.data())
def test_many_salts_at_once_solve_as_each_would_alone(tokens, salts, adapter, data):
    own = data.draw(st.integers(0, len(salts) - 1))
    reported = v1_hash.block_hash(0, tokens, adapter, salts[own])
    states, solved = v1_hash.Salted(salts).solve(tokens, reported)
    assert list(states) == [v1_hash.block_hash(0, tokens, None, salt) for salt in salts]
    assert list(solved) == [v1_hash.adapter_between(state, reported) for state in states]
    assert solved[own] == adapter


@given(st.integers(1, 9), st.lists(st.integers(0, 2**32 - 1), min_size=18), _u64)
def test_a_whole_store_at_once_solves_as_each_block_would_alone(size, tokens, adapter):
    tokens = tokens[: len(tokens) // size * size]
    hashes = Manager(1, size=size).hashes(tokens, adapter)
    assert set(v1_hash.solve_chain(hashes, tokens)[1]) == {adapter}


@EACH
def test_an_unlisted_adapter_goes_by_its_id_until_it_is_named(manager):
    worker = Trtllm(manager.stored(PROMPT, only=range(4), adapter=7), manager.stored(PROMPT, range(4, 8), 7))
    assert [worker.match(PROMPT, adapter=name) for name in ("7", "8", "sql", None)] == [28, 0, 0, 0]
    assert "some blocks are of an unknown adapter or salt" in worker.status.reasons
    assert worker.status.counters["unscoped"] == 8

    worker.configure(adapters={"sql": 7})
    assert (worker.match(PROMPT, adapter="sql"), worker.status.counters["unscoped"]) == (28, 0)
    worker.send(manager.removed(*manager.hashes(PROMPT, 7)[2:]))
    assert worker.match(PROMPT, adapter="sql") == worker.match(PROMPT, adapter="7") == 8


def test_an_id_is_not_credited_to_an_adapter_that_is_named_like_it():
    assert Trtllm(V1.stored(PROMPT, adapter=7), adapters={"7": 9}).match(PROMPT, adapter="7") == 0
    worker = Trtllm(V1.stored(PROMPT, adapter=7))
    worker.configure(adapters={"7": 9})
    assert worker.match(PROMPT, adapter="7") == 0


@pytest.mark.parametrize("adapters", [{"sql": 7}, {"sql": 7, "7": 9}])
def test_nor_is_it_once_the_id_has_a_name_of_its_own(adapters):
    worker = Trtllm(V2_KEY.created(), V2_KEY.stored(PROMPT, adapter=7))
    worker.configure(adapters=adapters)
    worker.configure(adapters={"sql": 7, "7": 9})
    assert worker.match(PROMPT, adapter="7") == 0


def test_an_id_can_be_made_its_own_name():
    worker = Trtllm(V2_KEY.created(), V2_KEY.stored(PROMPT, adapter=7))
    worker.configure(adapters={"7": 7})
    assert (worker.match(PROMPT, adapter="7"), worker.status.accuracy) == (28, "exact")
    worker.send(V2_KEY.removed(*V2_KEY.hashes(PROMPT, 7)))
    assert (worker.match(PROMPT, adapter="7"), worker.status.counters["held"]) == (0, 0)


@pytest.mark.parametrize("later", [{"sql": 8}, {"chat": 7}])
def test_a_changed_id_gives_up_the_old_blocks_but_an_emptied_list_does_not(later):
    worker = Trtllm(V2.stored(PROMPT, adapter=7), adapters={"sql": 7})
    worker.configure()
    assert worker.match(PROMPT, adapter="sql") == 28
    worker.configure(adapters=later)
    assert (worker.match(PROMPT, adapter="sql"), worker.status.accuracy) == (0, "at_least")


@pytest.mark.parametrize("manager", [V2_KEY, V2], ids=repr)
@pytest.mark.parametrize("salt_first", [True, False])
def test_a_request_names_blocks_already_seen(manager, salt_first):
    worker = Trtllm(manager.stored(PROMPT, adapter=2**40, salt="secret"))
    assert worker.match(PROMPT) == worker.match(PROMPT, adapter="sql", salt="secret") == 0
    assert "secret" not in str(worker.status)
    steps = [{"salt": "secret"}, {"adapter": "sql", "adapter_id": 2**40}]
    for step in steps if salt_first else steps[::-1]:
        learn(worker, **step)
    assert (worker.match(PROMPT, adapter="sql", salt="secret"), worker.status.accuracy) == (28, "exact")


def test_a_request_cannot_rename_an_adapter():
    worker = Trtllm(V2_KEY.created(), adapters={"sql": 7})
    learn(worker, "other", adapter_id=7)
    learn(worker, "sql", adapter_id=8)
    worker.send(V2_KEY.stored(PROMPT[:8], adapter=7), V2_KEY.stored(PROMPT, adapter=8))
    assert [worker.match(PROMPT, adapter=name) for name in ("sql", "other")] == [8, 0]


def test_the_salt_longest_unused_is_forgotten():
    worker = Trtllm(V2_KEY.created())
    for salt in ["busy", "idle", *map(str, range(MOST_LEARNED - 2)), "busy", "new"]:
        worker.feed.workers[0].translator.learn(Scope(None, salt), None)
    worker.send(*(V2_KEY.stored(PROMPT, salt=salt) for salt in ("busy", "idle", "new")))
    assert [worker.match(PROMPT, salt=salt) for salt in ("busy", "idle", "new")] == [28, 0, 28]


@pytest.mark.parametrize("pin", [{"salt_rule": "blake3"}, {"token_bytes": 8}])
def test_a_pinned_rule_or_width_is_the_only_one_tried(pin):
    assert Trtllm(V2.stored(PROMPT, salt="a"), salts=("a",), **pin).match(PROMPT, salt="a") == 0


def test_prompt_tuning_ids_are_no_part_of_any_query():
    [vector] = [vector for vector in VECTORS["v1"] if vector["name"] == "extra-ids-all-zero"]
    worker = Trtllm(V1.stored(vector["tokens"], hashes=vector["hashes"]))
    assert (worker.match(PROMPT), worker.status.counters["unscoped"]) == (0, 3)


@pytest.mark.parametrize("manager", [V2_KEY, V2], ids=repr)
def test_a_restored_translator_goes_on_where_it_was(manager):
    worker = Trtllm(manager.created(), manager.stored(PROMPT, salt="later"), tokens_per_block=None)
    learn(worker, "sql", "learned", 700)
    inner = worker.feed.workers[0]
    saved = msgspec.msgpack.decode(msgspec.msgpack.encode(inner.translator.save()))
    inner._translator = inner.profile.engine.translator(
        Options(salts=("later",), **worker.usual_options), inner.ledger
    )
    inner.translator.restore(saved)
    worker.send(manager.stored([9, 9]), manager.stored(PROMPT, adapter=700, salt="learned"))
    assert worker.match(PROMPT, salt="later") == worker.match(PROMPT, adapter="sql", salt="learned") == 28
    assert (worker.match([9, 9, 9]), worker.status.accuracy) == (0, "exact")


def test_v1_is_still_at_most_after_a_restore_under_other_options():
    inner = Trtllm(V1.stored(PROMPT)).feed.workers[0]
    inner.restore(inner.ledger.save(), inner.translator.save(), same_options=False)
    assert list(inner.ledger.caveats().values()) == ["high"]


def read(tmp_path, content, **options):
    path = tmp_path / "scopes.toml"
    if content is not None:
        path.write_bytes(content)
    return with_scopes_file(with_scopes_file(Options(scopes_file=str(path), **options))).listed()


def test_a_file_as_an_editor_saves_it_adds_to_the_inline_lists(tmp_path):
    content = '\ufeffSalts = ["Ä"]\r\n\r\n[ADAPTERS]\r\nSql = "7"\r\n'.encode()
    assert read(tmp_path, content, adapters={"x": 1}, salts=("b",)) == ScopeList(
        {"x": 1, "Sql": 7}, ("b", "Ä")
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"salts = [secret]", "not valid TOML .at line 1"),
        (b"secret = 1", "a key other than"),
        (b'salts = "secret"', "Expected `array`"),
        (b'[adapters]\nsalts = ["secret"]', "Expected `int`"),
        (b"[adapters]\na = 1\nb = 1", "the same id"),
        ("salts = []".encode("utf-16"), "not UTF-8"),
        pytest.param(b"#" * 2**21, "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_salt(tmp_path, content, cause):
    with pytest.raises(KvbusError, match=cause) as refusal:
        read(tmp_path, content)
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")
