"""Both systems' answers to the vLLM and SGLang recordings, against the engines' own."""

import json
import re
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.events import Vllm
from benchmarks.peer.report import Report
from benchmarks.peer.systems import MODEL, Dynamo, Engines, query_body
from harness.waiting import until
from kvbus.tools.recordings.format import Probe, Recording
from kvbus.tools.recordings.verify import verify


def measure(report: Report) -> None:
    report.note("\n| recording | Dynamo: exact / over / under | kvbus |\n|---|--:|--:|")
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 3), int))
    for path in sorted(Path("plugins").glob("**/*.jsonl.gz"), key=lambda path: path.name):
        if path.parent.name == "tap":  # only kvbus can read those
            continue
        recording = Recording.open(path)
        if recording.header.engine not in ("vllm", "sglang"):
            continue
        score = verify(recording)
        truth = [probe.cached_tokens for probe in score.probes]
        theirs = [answers for size in _block_sizes(recording) for answers in _dynamo(recording, size)]
        rows[_row_name(path)] += [
            max(_count(answers, truth) for answers in theirs),
            _count(score.answers, truth),
        ]
    for name, counts in (*sorted(rows.items()), ("all", sum(rows.values()))):
        report.note(_row(name, counts))


def _row_name(path: Path) -> str:
    if path.parent.name in ("layouts", "hidden-rules"):
        return "vllm, " + path.name.removesuffix(".jsonl.gz")
    return re.match(r"\w+-\w+", path.name)[0]  # those made with the tap share a row


def _block_sizes(recording: Recording) -> set[int]:
    """Dynamo has to be given one block size. If a recording states none, each that its stores use is tried."""
    if recording.header.block_size:
        return {recording.header.block_size}
    messages = (msgspec.msgpack.decode(each.frames[2]) for each in recording if not isinstance(each, Probe))
    return {size for _, events, *_ in messages for event in events if (size := event.get("block_size"))}


def _dynamo(recording: Recording, size: int) -> list[tuple[int, ...]]:
    """Its answers by each way of asking: with the salt and without, by tokens and by EAGLE's hashes."""
    from dynamo._core import compute_block_hash_for_seq

    answers = []
    with Engines(1, Vllm(size)) as engines, Dynamo(engines) as dynamo:
        engines.wait_for_subscribers()
        behind = True
        for record in recording:
            if not isinstance(record, Probe):
                stamp, events, *_ = msgspec.msgpack.decode(record.frames[2], type=list[msgspec.Raw])
                engines.send(0, msgspec.msgpack.encode([stamp, events, 0]))
                behind = True
                continue
            if behind:
                marker, behind = engines.mark([0]), False
                until(lambda marker=marker: dynamo.query(marker), pause=0.0002)
            tokens, asked = record.tokens[:-1], []  # it holds nothing back for the last token
            for salt in (record.salt, None):
                asked.append(
                    dynamo.post("/query", query_body(tokens, lora_name=record.adapter, cache_salt=salt))
                )
                pairs = compute_block_hash_for_seq(tokens, size, None, record.adapter, True, salt)
                body = {"model_name": MODEL, "block_hashes": [value - (value >> 63 << 64) for value in pairs]}
                asked.append(dynamo.post("/query_by_hash", json.dumps(body).encode()))
            answers.append([answer["scores"].get("0", {}).get("0", 0) for answer in asked])
    return list(zip(*answers, strict=True))


def _count(answers: list[int] | tuple[int, ...], truth: list[int]) -> list[int]:
    signs = [(ours > theirs) - (ours < theirs) for ours, theirs in zip(answers, truth, strict=True)]
    return [signs.count(sign) for sign in (0, 1, -1)]


def _row(name: str, counts: np.ndarray) -> str:
    return f"| {name} | " + " | ".join(" / ".join(f"{n:,}" for n in side) for side in counts) + " |"
