"""Runs a replay spec, and keeps what follows from the spec and the trace whatever the policy chooses."""

import json

from harness.processes import kvbus

_OF_RUN = ("seed", "requests", "too_long", "pooled_reuse")
_OF_REQUEST = ("request", "arrival_ms", "prompt_tokens", "output_tokens", "outcome")


def meaning_of(spec, folder):
    """Gives the figures that must stay the same as texts, and the others as names that must exist."""
    records = folder / f"{spec.stem}.jsonl"
    done = kvbus("replay", "--config", spec, "--json", "--records", records)
    assert done.returncode == 0, done.stderr
    meaning = {}
    for policy, summary in json.loads(done.stdout).items():
        meaning[f"{policy}: run"] = json.dumps({key: summary[key] for key in _OF_RUN})
        meaning |= {f"--json gives {key}": True for key in summary}
    for record in map(json.loads, records.read_text().splitlines()):
        facts = {key: record[key] for key in _OF_REQUEST} | {"transferred": bool(record["decode_worker"])}
        meaning[f"{record['policy']}: request {record['request']}"] = json.dumps(facts)
        meaning |= {f"--records gives {key}": True for key in record}
    return meaning
