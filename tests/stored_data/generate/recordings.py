"""Has the release write a recording of an engine's events, and a trace of a router's requests."""

from base64 import b64decode

from compatibility.keepsake import Router, fleet

from harness.ports import free_endpoint
from harness.processes import kvbus, toml
from harness.waiting import until
from support.engines import ZmqEngine


def record_events(traffic, path, scratch):
    history = [b64decode(step["message"]) for step in traffic["steps"][: traffic["cut"]] if "message" in step]
    with ZmqEngine(history=history) as engine:
        table = {key: traffic[key] for key in ("engine", "model", "options")}
        config = scratch / "record.toml"
        config.write_text(toml({}, [table | {"events": engine.events, "replay": engine.replay}]))
        assert kvbus("record", "--config", config, "--output", path, "--seconds", 1).returncode == 0


def record_trace(processes, path):
    with fleet() as engines:
        router = Router(processes, free_endpoint(), *engines, "--trace", path)
        for turns in range(1, 5):
            router.post(
                "/v1/completions", model="org/model", prompt="one more turn of a growing chat. " * turns
            )
        until(lambda: len(path.read_text().splitlines()) == 4)
