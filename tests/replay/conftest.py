import json

import pytest

from kvbus.replay.config import make_spec, overlay
from kvbus.replay.runner import replay


@pytest.fixture
def play(tmp_path):
    """Replays (timestamp, ids, output[, more fields]) with 16-token ids, or else the built-in workload."""

    def play(requests=None, policy="kv", **settings):
        table = {"seed": 1, "policies": policy}
        if requests:
            rows = [
                {"timestamp": at, "input_length": 16 * len(ids), "output_length": output, "hash_ids": ids}
                | dict(*more)
                for at, ids, output, *more in requests
            ]
            (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
            table |= {"trace": str(path), "traffic": {"trace_block_size": 16}, "engine": {"block_size": 16}}
        else:
            table["traffic"] = {"requests": 300}
        dotted = {key.replace("__", "."): value for key, value in settings.items()}
        return replay(make_spec(overlay(table, dotted)))[policy]

    return play
