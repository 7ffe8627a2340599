"""The file of clients' keys, as operators write and edit it."""

import codecs
import hashlib

import pytest

from kvbus.base.errors import KvbusError
from kvbus.router.server import keys_file
from kvbus.router.server.keys_file import ClientKeys


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(keys_file, "_REREAD_SECONDS", -1)
    return tmp_path / "keys"


def test_a_bare_key_is_a_tenant_of_its_own_and_a_name_joins_keys(path):
    lines = "# teams\r\n\r\nk1 tenant=search\r\n  k2\tTenant = search  # rotated\r\nk#3 \r\nk4\r\nk4\r\n"
    path.write_bytes(codecs.BOM_UTF8 + lines.encode())
    keys = ClientKeys(path)
    assert [keys.tenant_of(key) for key in ("k1", "k2", "search", "K1")] == ["search", "search", None, None]
    for key in ("k#3", "k4"):
        assert keys.tenant_of(key) == f"key-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# none yet\n", "has no key"),
        ("k1\nBearer sk-private\n", "line 2: a key has no space"),
        ("tenant=search sk-private\n", "line 1: the key must come first"),
        ("sk-private tenant=\n", "line 1: .* KEY tenant=search"),
        ("sk-private tenant=a/b\n", "line 1: .* letters, digits"),
        ("sk-private tenant=a\nsk-private tenant=b\n", "line 2: the key is on an earlier line"),
        ("weight=2 sk-private\n", "line 1: the key must come first"),
        ("sk-private weight=0.0\n", "line 1: the weight must be a number above 0"),
        ("sk-private, weight=3\n", "line 1: only spaces"),
        ("sk-private,tenant=a\n", "line 1: only spaces"),
        ("sk-private weight=nan\n", "line 1: the weight must be a number above 0"),
        ("sk-private priority=high\n", "line 1: the priority must be a whole number"),
        ("sk-private weight=1 weight=2\n", "line 1: .* each once"),
        ("k1 tenant=a weight=1\nsk-private tenant=a weight=2\n", "line 2: .* another weight"),
        ("sk-privat\xe9\n", "line 1: the key is not ASCII"),
    ],
)
def test_a_faulty_file_is_refused_at_the_start_and_never_quoted(path, text, words):
    path.write_text(text)
    with pytest.raises(KvbusError, match=words) as raised:
        ClientKeys(path)
    assert "sk-privat" not in str(raised.value)


def test_a_removed_key_is_revoked_whatever_else_the_edit_does(path, monkeypatch):
    def accepted():
        return {key: tenant for key in ("k1", "k2", "k3") if (tenant := keys.tenant_of(key))}

    path.write_text("k1 tenant=a\nk2 tenant=b\n")
    keys = ClientKeys(path)
    path.write_text("k1 revoked\nk2 tenant=b\nk3 tennant=c\n")
    assert accepted() == {"k2": "b"}
    path.unlink()  # as some editors do while they save
    assert accepted() == {"k2": "b"}
    path.write_text("")
    assert accepted() == {}
    path.write_text("k3 tenant=c")
    assert accepted() == {"k3": "c"}
    monkeypatch.setattr(keys_file, "_UNREADABLE_SECONDS", -1)
    path.write_bytes(b"# caf\xe9\n")
    assert accepted() == {}


def test_a_weight_and_a_priority_on_any_of_a_tenants_lines_apply_to_all_its_keys(path):
    path.write_text("k1 tenant=a\nk2 Priority = +3 WEIGHT=2.5 tenant=a\nk3 weight=.5 priority=-1\nweight==\n")
    keys = ClientKeys(path)
    allowances = [keys.allowance_of(keys.tenant_of(key)) for key in ("k1", "k2", "k3", "weight==")]
    assert allowances == [(2.5, 3), (2.5, 3), (0.5, -1), (1, 0)]
