import gzip
import json
import re

import pytest

from harness.processes import kvbus
from kvbus.tools.recordings.format import Probe, Recording
from support.manual import ROOT
from support.models import prefix_hash
from support.vllm import RECORDINGS

LIVE = RECORDINGS["vllm-live"]
LINES = gzip.decompress(LIVE.read_bytes()).decode().splitlines()
ANSWERS = [record["cached_tokens"] for record in map(json.loads, LINES) if record["type"] == "probe"]


def test_verify_reads_a_recording_as_people_save_it(tmp_path):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(("\ufeff" + "\r\n\r\n".join(LINES).replace('"vllm"', '"vLLM"')).encode())
    done = kvbus("verify", LIVE, saved, "--json")
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert [(r["file"], r["exact"], r["over"], r["under"], r["answers"]) for r in reports] == [
        (str(path), len(ANSWERS), 0, 0, ANSWERS) for path in (LIVE, saved)
    ]


def test_verify_exits_1_when_an_answer_differs(tmp_path):
    text = "\n".join(LINES).replace('"cached_tokens":0', '"cached_tokens":32', 1)
    (tmp_path / "r").write_text(text.replace('"cached_tokens":64', '"cached_tokens":0', 2))
    done = kvbus("verify", tmp_path / "r")
    assert done.returncode == 1
    assert f"{len(ANSWERS) - 3} exact, 2 over, 1 under" in done.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "does not begin with"),
        (LIVE.read_bytes()[:9000], "cut short"),
        (f"{LINES[0]}\n\nnot json".encode(), "line 3"),
        (LINES[0].replace('"vllm"', '"other"').encode(), "pip install './plugins/other"),
    ],
    ids=range(5),
)
def test_verify_names_a_bad_file_and_goes_on(tmp_path, content, words):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    done = kvbus("verify", "--json", tmp_path / "bad", LIVE)
    assert (done.returncode, json.loads(done.stdout)["answers"]) == (2, ANSWERS)
    assert str(tmp_path / "bad") in done.stderr
    assert words in done.stderr


def test_hash_shows_canonical_and_native_hashes():
    options = [
        "--model",
        "m",
        "--block-size",
        4,
        "--salt",
        "s",
        "--media",
        "img@1+2",
        "--engine",
        "vllm",
        "--json",
    ]
    shown = json.loads(kvbus("hash", *options, "-", input="[1, 2, 3, 4,\r\n5, 6, 7, 8, 9]").stdout)
    expected = [prefix_hash(range(1, n + 1), "m", salt="s", media=[("img", 1)]) for n in (4, 8)]
    assert (shown["canonical"], len(shown["native"])) == ([f"{value:016x}" for value in expected], 2)


def test_hash_refuses_text():
    done = kvbus("hash", "--model", "m", "1", "hello")
    assert done.returncode == 2
    assert "token 2 is not an integer" in done.stderr


def test_plugins_lists_what_is_installed():
    assert "vllm  (kvbus-vllm" in kvbus("plugins").stdout


def test_the_demo_calls_only_the_engines_own_answers_exact():
    done = kvbus("demo")
    assert done.returncode == 0
    untapped = Recording.open(ROOT / "plugins/sglang/kvbus_sglang/demo/sglang-swa.jsonl.gz")
    probes = [step for step in untapped if isinstance(step, Probe)]
    too_high = sum(probe.full_attention_tokens > probe.cached_tokens for probe in probes)
    exact, total = re.search(r"^(\d{4,}) of (\d+) answers are exact", done.stdout, re.MULTILINE).groups()
    assert int(total) - int(exact) == too_high > 0
    assert f"The other {too_high} are too high" in done.stdout
