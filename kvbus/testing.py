"""The conformance kit: pytest tests that any engine plugin should pass. See docs/guides/plugin.md."""

import ast
import asyncio
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points, version
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import pytest
from packaging.requirements import Requirement

from kvbus.base.errors import KvbusError
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import RankIdentity
from kvbus.plugin.engine import Engine
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline
from kvbus.tools.recordings.format import Probe, RecordedMessage, Recording
from kvbus.tools.recordings.score import Score
from kvbus.tools.recordings.verify import deliver, profile_of

__all__ = ["Conformance"]

_WORKER = "worker"


class Conformance:
    """The tests that an engine plugin should pass. Subclass it as `TestSomething`, and set both attributes.

    pytest then checks the plugin's packaging and engine discovery, and plays each recording through the
    bridge's logic: whole, from the middle, with a lost message, with a damaged one, and across a checkpoint.
    A test fails if an answer breaks the accuracy that the worker claims at that moment. If the plugin raises
    an exception, the test's captured log gives its place.

    Attributes:
        engine: The plugin's name, which must also be the name of its entry point.
        recordings: The paths of at least one recording. Each needs probes with the engine's own answers,
            and at least two messages with events in its second half.
    """

    engine: ClassVar[str]
    recordings: ClassVar[Iterable[Path]]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Run each test that takes a `path` once for each recording. pytest calls this."""
        if "path" in metafunc.fixturenames:
            paths = type(self).recordings = sorted(self.recordings)
            assert paths, "`recordings` is empty; give the path of at least one"
            metafunc.parametrize("path", paths, ids=[path.name.split(".")[0] for path in paths])

    def test_it_states_the_core_versions_that_it_works_with(self) -> None:
        """The package depends on a bounded range of kvbus versions that includes the installed one."""
        package = self._entry_point().dist
        needs = [Requirement(text) for text in (package and package.requires) or ()]
        ranges = [need.specifier for need in needs if need.name == "kvbus"]
        assert ranges, "add kvbus to the package's dependencies"
        for allowed in ranges:
            assert allowed.contains(version("kvbus"), prereleases=True), f"this kvbus is not {allowed}"
            assert not allowed.contains("1000"), "give the dependency on kvbus an upper bound"

    def test_it_imports_only_the_plugin_interface(self) -> None:
        """The plugin imports none of kvbus's private modules."""
        top = Path(import_module(self._entry_point().module.partition(".")[0]).__file__ or "")
        for file in top.parent.rglob("*.py") if top.stem == "__init__" else [top]:
            ours = {name for name in _imports(file) if name.partition(".")[0] == "kvbus"}
            private = ours - {"kvbus.plugin", "kvbus.selection", "kvbus.replay", "kvbus.testing"}
            assert not private, f"{file} imports {sorted(private)}; use kvbus.plugin"

    def test_discovery_copes_with_a_server_that_has_no_routes(self) -> None:
        """If every route is missing, `discover` raises KvbusError or finds no model."""
        engine = installed().engine(self.engine)
        with suppress(KvbusError):
            found = asyncio.run(engine.discover(_NoRoutes(), engine.options()))
            assert not found.models, "it found a model on a server that names none"

    def test_answers_are_as_accurate_as_the_worker_says(self, path: Path) -> None:
        """With every message delivered, each answer keeps to the worker's accuracy."""
        run = _Run(path)
        assert run.engine is installed().engine(self.engine), "the recording is of another engine"
        run.play(run.records)
        assert any(run.score.answers), "no probe matched anything"
        assert not run.worker.counters["undecodable"], "`decode` or `apply` raised an exception; see the log"

    def test_a_bridge_that_starts_late_does_not_overclaim(self, path: Path) -> None:
        """The answers keep to the worker's accuracy when the first half of the messages is missed."""
        run = _Run(path)
        run.play(run.records[run.middle :])

    def test_a_lost_message_does_not_lead_to_overclaiming(self, path: Path) -> None:
        """A missing message is noticed as a gap, and later answers keep to the worker's accuracy."""
        run = _Run(path)
        run.play(run.records[: run.middle])
        run.play(run.records[run.next_message(run.middle + 1) :])  # no probe until a message reveals the gap
        assert run.worker.counters["gaps"], "the gap went unnoticed; give each batch the engine's own number"

    def test_a_damaged_message_counts_as_a_loss(self, path: Path) -> None:
        """The plugin raises an exception for a message that is cut in half."""
        run = _Run(path)
        run.play(run.records[: run.middle])
        message = run.records[run.middle]
        assert isinstance(message, RecordedMessage)
        *envelope, payload = message.frames
        run.play([RecordedMessage([*envelope, payload[: len(payload) // 2]]), *run.records[run.middle + 1 :]])
        assert run.worker.counters["undecodable"], "half a message was taken for a whole one; raise an error"

    def test_a_checkpoint_changes_no_answer(self, path: Path) -> None:
        """Saving and restoring the worker half way through gives the same answers as not doing so."""
        steady, restored = _Run(path), _Run(path)
        steady.play(steady.records)
        restored.play(restored.records[: restored.middle])
        restored.restore_from_checkpoint()
        restored.play(restored.records[restored.middle :])
        assert restored.score.answers == steady.score.answers, "keep the translator's state in `save`"

    def test_messages_that_arrive_together_change_no_answer(self, path: Path) -> None:
        """Delivering the ZMQ messages between two probes as one run gives the same answers as one at a time."""
        apart, together = _Run(path), _Run(path)
        if type(apart.engine).decode_run is Engine.decode_run:
            return
        apart.play(apart.records)
        together.play_in_runs()
        assert together.score.answers == apart.score.answers, (
            "`decode_run` has joined batches that it must not"
        )

    def _entry_point(self) -> EntryPoint:
        installed().engine(self.engine)  # says why, if it is missing or refused
        found = list(entry_points(group="kvbus", name=self.engine))
        assert found, f"name the entry point {self.engine!r}, like the engine"
        return found[0]


class _Run:
    """Plays a recording through the bridge's and consumer's logic, and checks the accuracy at each probe."""

    def __init__(self, path: Path) -> None:
        recording = Recording.open(path)
        profile = profile_of(recording, _WORKER)
        self.engine, self.records, self.score = profile.engine, list(recording), Score(recording)
        self._pipeline = Pipeline()
        self._feed = Feed(self._pipeline.publisher, profile, RankIdentity(_WORKER), one_rank=True)
        self._feed.on_connection(True, 0.0)
        [self.worker] = self._feed.workers

    @property
    def middle(self) -> int:
        return self.next_message(len(self.records) // 2)

    def next_message(self, start: int) -> int:
        """The position of the first message from `start` on that holds a batch."""
        for number, record in enumerate(self.records[start:], start):
            if isinstance(record, RecordedMessage) and list(self.engine.decode(record.frames[-1])):
                return number
        pytest.fail("the recording needs at least two messages with events in its second half")

    def play(self, records: Iterable[RecordedMessage | Probe]) -> None:
        for record in records:
            if isinstance(record, Probe):
                self._ask(record)
            else:
                deliver(record, self._feed)

    def play_in_runs(self) -> None:
        def is_from_zmq(record: RecordedMessage | Probe) -> bool:
            return isinstance(record, RecordedMessage) and len(record.frames) > 1

        for are_from_zmq, records in groupby(self.records, is_from_zmq):
            if are_from_zmq:
                self._feed.on_run([each.frames for each in records if isinstance(each, RecordedMessage)], 0.0)
            else:
                self.play(records)

    def restore_from_checkpoint(self) -> None:
        saved = msgspec.msgpack.decode(msgspec.msgpack.encode(self.worker.translator.save()))
        self.worker.restore(self.worker.ledger.save(), saved, same_options=True)
        self._pipeline.publisher.changed(self.worker)

    def _ask(self, probe: Probe) -> None:
        score = self.score
        self._pipeline.settle()
        score.ask(self._pipeline.view, _WORKER, probe)
        assert not score.mislabelled, score.mislabelled[0]
        assert not (probe.salt and probe.salt in " ".join(score.reasons)), (
            "a published reason contains a salt"
        )


class _NoRoutes:
    """An HTTP server that answers 404 to everything."""

    url = "http://engine.invalid"

    async def text(self, path: str) -> None:
        return None

    async def json(self, path: str) -> Any:
        return None


def _imports(file: Path) -> Iterable[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            whole = node.module == "kvbus"  # `from kvbus import plugin`
            yield from (f"kvbus.{alias.name}" if whole else node.module or "" for alias in node.names)
