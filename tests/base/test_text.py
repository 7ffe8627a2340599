import os

import pytest

from kvbus.base.errors import KvbusError
from kvbus.base.text import key_from_environment, read_key, read_text


def test_a_key_saved_on_windows_is_the_same_key(tmp_path):
    (path := tmp_path / "key").write_bytes("\ufeff sésame \r\n".encode())
    assert read_key("api_key_file", path) == "sésame"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sesame-é".encode("latin-1"), "not UTF-8"),
        ("sesame".encode("utf-16"), "not UTF-8"),
        ("sesame".encode("utf-16-le"), "invisible character"),
        (b"sesame\nanother", "several lines"),
        (b" \r\n", "is blank"),
    ],
)
def test_a_bad_key_is_refused_without_being_quoted(tmp_path, content, cause):
    (path := tmp_path / "key").write_bytes(content)
    with pytest.raises(KvbusError, match=f"`api_key_file`.*{cause}.*; ") as refusal:
        read_key("api_key_file", path)
    assert "sesame" not in str(refusal.value).replace(str(path), "")


def test_the_file_that_a_variable_names_comes_before_the_variable(tmp_path, monkeypatch):
    assert key_from_environment("SOME_KEY") == ""
    monkeypatch.setenv("SOME_KEY", "first\n")
    assert key_from_environment("SOME_KEY") == "first"
    (path := tmp_path / "key").write_text("second\n")
    monkeypatch.setenv("SOME_KEY_FILE", str(path))
    assert key_from_environment("SOME_KEY") == "second"


def test_a_variable_that_is_not_utf8_is_refused(monkeypatch):
    monkeypatch.setitem(os.environb, b"SOME_KEY", b"sesame\xff")
    with pytest.raises(KvbusError, match="SOME_KEY: is not UTF-8"):
        key_from_environment("SOME_KEY")


@pytest.mark.parametrize(("path", "cause"), [("/dev/zero", "over 1 MiB"), ("a\0b", "null character")])
def test_a_path_that_is_no_small_file_is_refused(path, cause):
    with pytest.raises(KvbusError, match=cause):
        read_text(path, largest=1 << 20)
