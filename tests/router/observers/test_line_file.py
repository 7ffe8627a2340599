import os
from contextlib import closing

from harness.waiting import until
from kvbus.router.observers.access_log import AccessLog
from kvbus.router.observers.line_file import LineFile


def test_lines_go_to_a_new_file_once_the_old_is_rotated_or_deleted(tmp_path):
    path = tmp_path / "lines"
    with closing(LineFile(path)) as file:
        file.append(b"one\n")
        rotated = path.rename(tmp_path / "lines.1")
        file.append(b"two\n")
        assert (rotated.read_text(), path.read_text()) == ("one\n", "two\n")
        path.unlink()
        file.append(b"three\n")
        assert path.read_text() == "three\n"


def test_an_idle_access_log_lets_go_of_a_deleted_file(tmp_path):
    def is_open():
        return any(str(path) in os.path.realpath(each) for each in os.scandir("/proc/self/fd"))

    path = tmp_path / "access.jsonl"
    with closing(AccessLog(str(path))) as log:
        log.start()
        assert is_open()
        path.unlink()
        until(lambda: not is_open())
