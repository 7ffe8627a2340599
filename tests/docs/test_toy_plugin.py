"""The tutorial's plugin works, and the conformance kit catches the mistakes that an author could make in it."""

import json
import re
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest

from harness.waiting import until
from support.engine_urls import TOY, engine_url


def failures():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "-c", "/dev/null"]
    done = subprocess.run([*command, "--noconftest", TOY / "tests"], capture_output=True, text=True)
    assert " passed" in done.stdout, done.stdout
    return set(re.findall(r"^FAILED .*::(test_\w+)", done.stdout, re.MULTILINE))


def test_it_conforms(toy_installed):
    assert failures() == set()


@pytest.mark.parametrize(
    ("mistakes", "caught_by"),
    [
        ({"self.ledger.drop([event.block])": "pass"}, ["as_accurate", "lost_message"]),
        ({"Scope(salt=event.salt)": "Scope()"}, ["as_accurate", "starts_late"]),
        (
            {
                "import msgspec\n": "import msgspec, kvbus.base.hashing\n",
                "sequence=event.number": "sequence=event.number * 0",
                'raise KvbusError("the URL': 'raise TypeError("the URL',
            },
            ["imports_only", "lost_message", "discovery"],
        ),
        (
            {
                "        ledger.group(": "        self.seen = set()\n        ledger.group(",
                "self.ledger.hold([event.block])": "self.ledger.hold([event.block]); self.seen.add(event.block)",
                "self.ledger.drop([event.block])": "self.ledger.drop(list(self.seen & {event.block}))",
                "        events = ": "        if payload[-1:] != b']': return []\n        events = ",
            },
            ["checkpoint", "damaged_message"],
        ),
    ],
)
def test_the_kit_catches_mistakes(mistakes, caught_by, toy_site, tmp_path, monkeypatch):
    site = shutil.copytree(toy_site, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    source = (site / "kvbus_toy.py").read_text()
    for right, wrong in mistakes.items():
        assert right in source
        source = source.replace(right, wrong)
    (site / "kvbus_toy.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(site))
    failed = " ".join(failures())
    assert [name for name in caught_by if name not in failed] == []


def test_a_bridge_follows_the_running_engine(toy_installed, processes, bus, index):
    tokens = list(range(10))
    with engine_url("toy") as url:
        processes.bridge(bus, {"name": "w", "engine": "toy", "url": url})
        request = json.dumps({"tokens": tokens, "salt": "a"}).encode()
        answers = [json.load(urlopen(f"{url}/generate", request))["cached_tokens"] for _ in range(2)]
        assert answers == [0, 8]
        until(lambda: index.match(tokens, model="toy/model", salt="a") == {"w": 8})
        assert index.match(tokens, model="toy/model") == {}


def test_importing_kvbus_does_not_import_pytest():
    check = "import sys, kvbus, kvbus.plugin, kvbus.cli; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
