"""A plugin's exception is logged with its place, and never with its text."""

import json
import os
import runpy
from base64 import b64encode

import pytest

from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.processes import toml
from harness.waiting import caught_up
from kvbus.base.hashing import canonical_hash
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.plugin import Scope
from support.engines import CannedServer, ZmqEngine

TOKEN, SALT = "918273645", "tenant-a"
PLUGIN = f"""
import json
import msgspec
from kvbus.plugin import Batch, Engine, Need, Translator, hookimpl

SECRETS = "{TOKEN} {SALT}"

class Options(msgspec.Struct):
    broken: str = ""

class BuggyTranslator(Translator):
    def apply(self, events):
        if events == "in kvbus":
            self.ledger.group(-1, 16, Need.every_block())  # ledger
        if events == "in C++":
            self.ledger.hold([1])  # native
        return {{}}[SECRETS]  # apply

    def learn(self, scope, adapter_id):
        raise KeyError(scope.salt)  # learn

    def save(self):
        if self.options.broken == "save":
            raise KeyError(SECRETS)  # save
        return "\\ud800" if self.options.broken == "value" else None

    def restore(self, saved):
        raise KeyError(SECRETS)  # restore

class Buggy(Engine):
    name, options = "buggy", Options

    async def discover(self, http, options):
        raise (KeyError if options.broken == "lookup" else RuntimeError)(SECRETS)  # discover

    def decode(self, payload):
        if payload == b"bad":
            raise ValueError(SECRETS)  # decode
        return [Batch(json.loads(payload))]  # library

    def translator(self, options, ledger):
        return BuggyTranslator(options, ledger)

@hookimpl
def kvbus_engine():
    return Buggy()
"""


class Installed:
    """The plugin above, installed for the processes that are given `env`."""

    def __init__(self, site):
        self.path, self.env = site / "kvbus_buggy.py", {"PYTHONPATH": str(site)}
        (info := site / "kvbus_buggy-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: kvbus-buggy\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[kvbus]\nbuggy = kvbus_buggy\n")
        self.path.write_text(PLUGIN)

    def place(self, comment):
        """The file and number of the line that ends with this comment."""
        (number,) = [n for n, line in enumerate(PLUGIN.splitlines(), 1) if line.endswith(f"# {comment}")]
        return f"{self.path}:{number}"


@pytest.fixture
def plugin(tmp_path):
    return Installed(tmp_path / "site")


def table(engine, **options):
    return {"name": "w", "engine": "buggy", "model": "m", "events": engine.events, "options": options}


def assert_no_secret(text):
    assert TOKEN not in text
    assert SALT not in text


def test_the_bridge_tells_a_failed_translator_from_an_undecodable_message(
    plugin, processes, bus, engine, index
):
    bridge = processes.bridge(bus, table(engine), env=plugin.env)
    engine.wait_for_subscriber()
    for _ in range(50):
        engine.publish(b"[]")
    after_apply = caught_up(index, "w", 50)
    engine.publish(b"bad")
    after_decode = caught_up(index, "w", 51)
    assert after_apply.reasons == ("the buggy plugin's translator failed on a batch of events",)
    assert after_decode.reasons == ("a message could not be decoded as buggy events",)
    assert after_decode.counters["undecodable"] == 51
    assert bridge.log.count(f"KeyError at {plugin.place('apply')} in apply") == 1
    assert f"could not decode a message: ValueError at {plugin.place('decode')} in decode" in bridge.log
    assert_no_secret(bridge.log)


def test_verify_gives_the_plugins_own_line_below_kvbus_or_a_library(plugin, tmp_path):
    lines = [{"type": "header", "engine": "buggy", "model": "m"}]
    for number, payload in enumerate([b"[]", b'"in kvbus"', f"{TOKEN} {SALT}".encode()]):
        frames = [b64encode(frame).decode() for frame in (b"", number.to_bytes(8), payload)]
        lines.append({"type": "message", "frames": frames})
    (path := tmp_path / "100%s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = run_kvbus("verify", path, env=os.environ | plugin.env)
    in_plugin, in_kvbus, in_library, verdict = done.stderr.splitlines()
    assert "nothing was compared" in verdict
    assert in_plugin.startswith(f"kvbus: {path}: ")
    assert f"KeyError at {plugin.place('apply')} in apply;" in in_plugin
    assert f"block size or window is out of range, at {plugin.place('ledger')} in apply" in in_kvbus
    assert "JSONDecodeError at " in in_library
    assert f"called from {plugin.place('library')} in decode" in in_library
    assert_no_secret(done.stdout + done.stderr)


def test_the_doctor_and_the_recorder_give_the_place(plugin, tmp_path):
    config = tmp_path / "kvbus.toml"
    with ZmqEngine(history=[b"bad"]) as engine:
        config.write_text(toml({}, [table(engine) | {"replay": engine.replay}]))
        for command in (["doctor"], ["record", "--output", tmp_path / "events", "--seconds", 0]):
            done = run_kvbus(*command, "--config", config, env=os.environ | plugin.env)
            assert f"ValueError at {plugin.place('decode')}" in done.stderr
            assert_no_secret(done.stdout + done.stderr)


@pytest.mark.parametrize(("broken", "kind"), [("lookup", "KeyError"), ("", "RuntimeError")])
def test_a_failure_of_engine_discovery(plugin, processes, broken, kind):
    with CannedServer({}) as server:
        worker = {"engine": "buggy", "url": server.url, "options": {"broken": broken}}
        bridge = processes.bridge(free_endpoint(), worker, env=plugin.env)
        bridge.wait_for_log(f"{kind} at {plugin.place('discover')} in discover")
    assert_no_secret(bridge.log)


def test_a_failure_to_save_or_restore_a_checkpoint_does_not_stop_the_bridge(
    plugin, processes, tmp_path, engine
):
    def run_until(words, broken=""):
        bridge = processes.bridge(
            free_endpoint(), table(engine, broken=broken), checkpoint=str(tmp_path / "state"), env=plugin.env
        )
        bridge.wait_for_log(words)
        bridge.terminate()
        assert bridge.wait(30) == 0
        assert_no_secret(bridge.log)

    run_until(f"KeyError at {plugin.place('save')}", broken="save")
    run_until("could not save its state for a checkpoint: UnicodeEncodeError", broken="value")
    run_until("w: live")
    run_until(f"KeyError at {plugin.place('restore')}")


def test_a_refusal_by_kvbus_is_logged_with_its_text(plugin, caplog):
    engine = runpy.run_path(str(plugin.path), run_name="kvbus_buggy")["Buggy"]()
    publisher = Publisher(canonical_hash(), first_epoch=1, heartbeat=1, clock=lambda: 0, send=print)
    feed = Feed(publisher, Profile("w", engine, engine.options(), "m"), RankIdentity("w"))
    feed.on_message(None, b"[]", 0)
    feed.on_message(0, b'"in C++"', 0)
    assert "could not decode a message: a batch has no sequence number;" in caplog.text
    assert f"a cache group that has not been declared, at {plugin.place('native')} in apply" in caplog.text


def test_a_restart_at_which_no_translator_can_be_made_is_a_loss(plugin, caplog):
    engine = runpy.run_path(str(plugin.path), run_name="kvbus_buggy")["Buggy"]()
    publisher = Publisher(canonical_hash(), first_epoch=1, heartbeat=1, clock=lambda: 0, send=print)
    (worker,) = Feed(publisher, Profile("w", engine, engine.options(), "m"), RankIdentity("w")).workers
    worker.restart()
    assert worker.heartbeat(3).description.accuracy == "exact"
    engine.translator = lambda *_: {}[SALT]
    worker.restart()
    worker.updates(100)
    described = worker.heartbeat(3).description
    assert described.accuracy == "at_least"
    assert described.reasons == ("the buggy plugin could not make a new translator",)
    assert worker.translator.ledger is worker.ledger
    assert "could not make a translator: KeyError at " in caplog.text
    assert_no_secret(caplog.text)


def test_each_place_is_logged_once_a_minute(plugin, caplog):
    engine, now = runpy.run_path(str(plugin.path), run_name="kvbus_buggy")["Buggy"](), [0]
    publisher = Publisher(canonical_hash(), first_epoch=1, heartbeat=1, clock=lambda: now[0], send=print)
    feed = Feed(publisher, Profile("w", engine, engine.options(), "m"), RankIdentity("w"))
    for number, now[0] in enumerate([0, 1, 59, 60, 61]):
        feed.on_message(number, b"[]", now[0])
        feed.workers[0].learn(Scope(salt=SALT), None)
    assert [caplog.text.count(f"{plugin.place(name)} in") for name in ("apply", "learn")] == [2, 2]
    assert_no_secret(caplog.text)
