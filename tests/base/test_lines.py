import gzip

import pytest

from kvbus import KvbusError
from kvbus.base.lines import numbered_lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_blank_lines_are_skipped_but_counted(tmp_path, pack):
    (path := tmp_path / "lines").write_bytes(pack("\ufeffone\r\n \r\nthree".encode()))
    assert list(numbered_lines(path, 100)) == [(1, "one\n"), (3, "three")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file or directory; check the path"),
        (gzip.compress(b"one\n", mtime=0)[:-6], "gzip data is damaged or cut short"),
        ("one".encode("utf-16"), "not UTF-8"),
        (b"one\n" + b"x" * (1 << 20), "line 2 is over 1 MiB"),
    ],
    ids=["missing", "cut short", "UTF-16", "long line"],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, words):
    path = tmp_path / "lines"
    if content:
        path.write_bytes(content)
    with pytest.raises(KvbusError, match=words) as refusal:
        list(numbered_lines(path, 1 << 20))
    assert str(refusal.value).startswith(str(path))
