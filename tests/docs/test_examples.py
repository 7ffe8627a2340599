"""Runs each page's Python, TOML, `kvbus` and `curl` examples, in order. CONTRIBUTING.md has the rules."""

import os
import re
import shutil
import textwrap
import tomllib
from pathlib import Path

import pytest

from kvbus import KvbusError
from kvbus.base import settings
from kvbus.bridge.config import load
from kvbus.plugin.registry import installed
from kvbus.replay.config import make_spec
from support.manual import PAGES, ROOT, blocks, commands
from support.reader import Fleet, Reader


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as running:
        yield running


@pytest.fixture(scope="module")
def shown():
    """Several pages show the demo, and it takes a while."""
    return set()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page))], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, fleet, shown, processes, tmp_path, monkeypatch, request, toy_installed):
    monkeypatch.chdir(tmp_path)
    reader = Reader(fleet, tmp_path, processes, lambda: request.getfixturevalue("nats").address)
    for block in blocks(page):
        try:
            if block.note.startswith("from "):
                check_excerpt(block)
            elif block.note.startswith("not run: "):
                continue
            elif block.language == "python":
                check_python(block.text, reader)
            elif block.language == "toml":
                check_toml(block.text)
            elif block.language in ("sh", "bash", "console"):
                for words in commands(block):
                    run(words, reader, shown)
        except Exception as error:
            error.add_note(f"in the block at {block.where}:\n{block.text}")
            raise


def check_excerpt(block):
    source = (ROOT / block.note.removeprefix("from ")).read_text()
    assert any(textwrap.indent(block.text, " " * depth) in source for depth in (0, 4, 8))


def check_python(code, reader):
    printed = reader.python(code).splitlines()
    for promised in re.findall(r"^ *print\(.*\)  # ([\[{(\d].*)$", code, re.MULTILINE):
        assert any(line and promised.startswith(line) for line in printed), printed


def check_toml(text):
    """It is a bridge's config, a replay's spec or a plugin's options."""
    named = re.match(r"# ([\w-]+\.toml)\n", text)  # so that a later block can refer to it
    table, path = tomllib.loads(text), Path(named[1] if named else "example.toml")
    path.write_text(text)
    if "worker" in table:
        load(path)
        return
    readers = [lambda: make_spec(table), lambda: load(path, ["vllm=http://127.0.0.1:1"])]
    for engine in installed().added.values():
        readers.append(lambda kind=engine.options: settings.convert(table, kind, "options"))
    refusals = []
    for read in readers:
        try:
            read()
        except KvbusError as error:
            refusals.append(str(error))
    assert len(refusals) < len(readers), refusals


def run(words, reader, shown):
    variables = {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    program = os.path.basename(words[0]) if words else ""
    if program == "kvbus":
        if "demo" not in shown or words[1:] != ["demo"]:
            reader.kvbus(words[1:], variables)
        shown.add(words[1])
    elif program == "curl" and shutil.which("curl"):
        reader.curl(words[1:])
    elif program == "make":
        makefiles = [ROOT / "Makefile", *ROOT.glob("*/*.mk"), *ROOT.glob("*/*/*.mk")]
        rules = "\n".join(path.read_text() for path in makefiles)
        for target in (word for word in words[1:] if "=" not in word and word[0] != "-"):
            assert re.search(rf"^([\w-]+ )*{target}( [\w-]+)*:", rules, re.MULTILINE), f"no target {target}"
