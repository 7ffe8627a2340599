"""`kvbus doctor` run in this process, and a test server that can be set up wrongly for it."""

import json

from aiohttp import web
from msgspec.structs import replace
from typer.testing import CliRunner

from harness.processes import toml
from kvbus.cli import app
from kvbus.sim.tokenizer import ByteTokenizer
from support.serving import ROOMY, Server

START = [1, 2, 3]  # what its chat template puts before a message


class _ShortTemplate(ByteTokenizer):
    def encode_chat(self, chat):
        return START + self.encode(chat["messages"][0]["content"])


class StandIn(Server):
    """Its blocks are of 4 tokens. `report` turns its true hit into the figure that it gives.

    Attributes:
        zmq: Its sockets.
        source: What it says about them, which a test may change.
    """

    def __init__(self, *, events=True, publishes=True, caches=True, report=int, **sockets):
        super().__init__(
            adapters=["sql"],
            sockets=sockets,
            engine=replace(ROOMY, block_size=4),
            tokenizer=_ShortTemplate(),
            prefix_caching=caches,
        )
        self.argument = f"vllm={self.url}"
        self.events_on = events
        self.zmq = self.ranks[0]
        self.source = self._sources()[0] | {"topic": sockets.get("topic", b"").decode()}
        self.routes["/kv_event_sources"] = {"0": self.source}
        self._report = report
        if sockets.get("connect"):
            self.source["endpoint"] = self.zmq.events
        if not publishes:
            self.zmq.publish = lambda payload: None

    def serve(self, prompt):
        return self.cache(prompt, {}, 0)

    async def _answer(self, request, body):
        response = await super()._answer(request, body)
        answer = json.loads(response.body)
        cached = self._report(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
        answer["usage"]["prompt_tokens_details"] = None if cached is None else {"cached_tokens": cached}
        return web.json_response(answer)


class Report(dict):
    """Findings by their codes."""

    def __init__(self, result):
        assert isinstance(result.exception, SystemExit | None), repr(result.exception)
        self.all = [json.loads(line) for line in result.stdout.splitlines()]
        super().__init__({finding["code"]: finding for finding in self.all})
        self.faults, self.warnings = (
            {f["code"] for f in self.all if f["level"] == x} for x in ("fault", "warning")
        )
        assert result.exit_code == bool(self.faults)
        assert all(finding["fix"] for finding in self.all if finding["level"] != "ok")


def doctor(*arguments, wait=20, env=None):
    """A test that expects something never to happen shortens `wait`."""
    words = ["doctor", "--json", "--wait", wait, *arguments]
    return Report(CliRunner().invoke(app, list(map(str, words)), env=env))


def config(folder, *workers):
    path = folder / "doctor.toml"
    path.write_text(toml({}, workers))
    return "--config", path
