"""Ingest, memory, queries, catching up and delay, through real sockets."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.request import urlopen

import numpy as np

from benchmarks import load
from benchmarks.events import SGLANG, VLLM, VLLM_HYBRID, Layout, batch
from benchmarks.peer import systems
from benchmarks.peer.in_process import LENGTHS
from benchmarks.peer.report import Report
from benchmarks.peer.systems import MODEL, Dynamo, Engines, Kvbus, OwnBridge, Service
from harness.waiting import until

WORKERS = 8
IN_FLIGHT = 100  # frames
DECODED_BLOCKS = 2500  # a second, if each worker decodes 100 answers at 50 tokens a second
_PER_BLOCK, _PER_HELD = "CPU ns a stored block", "bytes a held block"
_System = TypeVar("_System", Dynamo, Kvbus, OwnBridge)


class Costs(NamedTuple):
    ingest: float  # CPU seconds
    server_bytes: int
    queries: dict[str, float]


@contextmanager
def running(kind: type[_System], layout: Layout = VLLM) -> Iterator[tuple[Engines, _System]]:
    with Engines(WORKERS, layout) as engines, kind(engines) as system:
        engines.wait_for_subscribers()
        system.catch_up(engines, range(WORKERS))
        yield engines, system


def pump(engines: Engines, system: Service, frames: list[tuple[int, bytes]], window: int) -> list[int]:
    """Send the frames as fast as the system takes them. Gives a prompt that all the workers then match."""
    for start in range(0, len(frames), window):
        for worker, payload in frames[start : start + window]:
            engines.send(worker, payload)
        last = system.catch_up(engines, range(WORKERS), pause=0.01)  # asking counts as its work too
    return last


def frames_of(work: load.Load) -> list[tuple[int, bytes]]:
    return [(frame.worker, payload) for frame, payload in zip(work.frames, work.payloads, strict=True)]


def ingest(report: Report) -> None:
    work = load.build(report.trace, WORKERS)
    stored, held = work.stored, work.held
    for number in range(report.rounds):
        with running(Dynamo) as (engines, dynamo):
            theirs, _ = _fill(engines, dynamo, work)
            their_catch_up = _dynamo_dumps(dynamo) if number == 0 else None
        with running(Kvbus) as (engines, kvbus), systems.start_consumer(kvbus.bus) as further:
            further.ask("connect")
            before = (
                further.cpu_seconds(),
                further.resident_bytes(),
                kvbus.bridge.resident_bytes(),
                further.received_bytes(),
            )
            ours, last = _fill(engines, kvbus, work)
            until(
                lambda further=further, last=last: len(further.ask("match", last, MODEL)) == WORKERS,
                pause=0.002,
            )
            after = (
                further.cpu_seconds(),
                further.resident_bytes(),
                kvbus.bridge.resident_bytes(),
                further.received_bytes(),
            )
            further_cpu, consumer_bytes, bridge_bytes, received = np.subtract(after, before)
            if their_catch_up:
                _report_catch_up(report, their_catch_up, kvbus, last)

        their_cpu, our_cpu, further_cpu = np.array([theirs.ingest, ours.ingest, further_cpu]) / stored * 1e9
        report.add("ingest, bridge and router", _PER_BLOCK, their_cpu, our_cpu)
        report.add("each further consumer", _PER_BLOCK, their_cpu, further_cpu)
        their_bytes, both = theirs.server_bytes / held, (bridge_bytes + consumer_bytes) / held
        report.add("memory, bridge and one consumer", _PER_HELD, their_bytes, both)
        report.add("bridge memory", _PER_HELD, their_bytes, bridge_bytes / held)
        report.add("consumer memory", _PER_HELD, their_bytes, consumer_bytes / held)
        sent = sum(map(len, work.payloads))
        report.add("what a consumer receives", "bytes a stored block", sent / stored, received / stored)
        for name in LENGTHS:
            costs = theirs.queries[name], ours.queries[name]
            report.add(f"`POST /query`, {name} tokens", "server CPU µs", *costs)
    report.note(
        f"Load: {stored:,} blocks stored and {held:,} held at the end, in {len(work.frames):,} frames."
    )


def other_layouts(report: Report) -> None:
    for layout in (VLLM_HYBRID, SGLANG):
        work = load.build(report.trace, WORKERS, layout)
        for _ in range(report.rounds):
            cpu, memory = [], []
            for kind in (Dynamo, Kvbus):
                with running(kind, layout) as (engines, system):
                    before = system.cpu(), system.memory()
                    pump(engines, system, frames_of(work), IN_FLIGHT)
                    cpu.append((system.cpu() - before[0]) / work.stored * 1e9)
                    memory.append((system.memory() - before[1]) / work.held)
                    _check_answers(system, work.prompts(LENGTHS["12k"], 8))
            report.add(f"{layout.name}: ingest", _PER_BLOCK, *cpu)
            report.add(f"{layout.name}: memory", _PER_HELD, *memory)
        report.note(f"{layout.name}: {work.stored:,} blocks stored and {work.held:,} held at the end.")


def _check_answers(system: Service, prompts: list[tuple[list[int], dict[int, int]]]) -> None:
    assert all(system.query(tokens) == truth for tokens, truth in prompts), f"{system.name} is wrong"


def _fill(engines: Engines, system: Service, work: load.Load) -> tuple[Costs, list[int]]:
    cpu, memory = system.cpu(), system.server.resident_bytes()
    last = pump(engines, system, frames_of(work), IN_FLIGHT)
    costs = Costs(system.cpu() - cpu, system.server.resident_bytes() - memory, {})
    for name, length in LENGTHS.items():
        prompts = work.prompts(length, 8)
        _check_answers(system, prompts)
        bodies = [systems.query_body(tokens) for tokens, _ in prompts] * min(2_000_000 // length, 200)
        cpu = system.server.cpu_seconds()
        for body in bodies:
            system.post("/query", body)
        costs.queries[name] = (system.server.cpu_seconds() - cpu) / len(bodies) * 1e6
    return costs, last


def _dynamo_dumps(dynamo: Dynamo) -> tuple[float, float]:
    """The CPU and extra memory of serving a snapshot. Loading it is left out: a replica gives up after 10 s."""
    cpu, memory = dynamo.cpu(), dynamo.server.resident_bytes()
    dynamo.server.reset_peak()
    with urlopen(f"http://127.0.0.1:{dynamo.port}/dump") as dump:
        while dump.read(1 << 20):
            pass
    return dynamo.cpu() - cpu, dynamo.server.peak_bytes() / memory - 1


def _report_catch_up(report: Report, theirs: tuple[float, float], kvbus: Kvbus, last: list[int]) -> None:
    with systems.start_consumer(kvbus.bus) as new:
        cpu, memory = kvbus.bridge.cpu_seconds() + new.cpu_seconds(), kvbus.bridge.resident_bytes()
        kvbus.bridge.reset_peak()
        new.ask("connect")
        assert len(new.ask("match", last, MODEL)) == WORKERS
        report.add(
            "a new consumer catches up",
            "CPU s",
            theirs[0],
            kvbus.bridge.cpu_seconds() + new.cpu_seconds() - cpu,
        )
        report.note(
            f"Extra memory at the peak of catching up: Dynamo {theirs[1]:.0%}; "
            f"the bridge {kvbus.bridge.peak_bytes() / memory - 1:.0%}, "
            f"the new consumer {new.peak_bytes() / new.resident_bytes() - 1:.0%}."
        )


def one_block_frames(report: Report) -> None:
    rng, frames = np.random.default_rng(0), []
    for number in range(WORKERS, 160_000):  # each worker decodes replies of 100 blocks
        parent = (number - WORKERS) * 0x9E3779B97F4A7C15 % 2**63 if number // WORKERS % 100 != 1 else None
        tokens = rng.integers(128_000, size=load.BLOCK).tolist()
        stores = VLLM.stores([number * 0x9E3779B97F4A7C15 % 2**63], parent, tokens)
        frames.append((number % WORKERS, batch(stores)))
    for _ in range(report.rounds):
        for pace, send, sent in (
            ("at full speed", partial(pump, window=4000), frames),
            (f"{DECODED_BLOCKS:,} a second", _send_steadily, frames[: 4 * DECODED_BLOCKS]),
        ):
            costs = []
            for kind in (Dynamo, Kvbus):
                with running(kind) as (engines, system):
                    cpu = system.cpu()
                    send(engines, system, sent)
                    costs.append((system.cpu() - cpu) / len(sent) * 1e6)
            report.add(f"one-block frames, {pace}", "CPU µs a frame", *costs)


def _send_steadily(engines: Engines, system: Service, frames: list[tuple[int, bytes]]) -> None:
    start = time.monotonic()
    for number, (worker, payload) in enumerate(frames):
        time.sleep(max(start + number / DECODED_BLOCKS - time.monotonic(), 0))
        engines.send(worker, payload)
    system.catch_up(engines, range(WORKERS))


def delay(report: Report) -> None:
    """Every system gets half of the rate that the slowest can take."""
    frames = frames_of(load.build(report.trace, WORKERS))
    halves = {}
    for kind in (Dynamo, OwnBridge, Kvbus):
        with running(kind) as (engines, system):
            start = time.monotonic()
            pump(engines, system, frames[:6000], IN_FLIGHT)
            halves[kind] = len(frames[:6000]) / (time.monotonic() - start) / 2
    rate = min(halves.values())
    for _ in range(report.rounds):
        sides = {}
        for kind in (Dynamo, OwnBridge, Kvbus):
            with running(kind) as (engines, system):
                delays = _delays(engines, system, frames[: int(8 * rate)], rate)
            sides[kind] = np.percentile(delays, [50, 99]) * 1e3
        for kind, path in ((OwnBridge, "a router's own bridge"), (Kvbus, "through the bus")):
            for name, *costs in zip(("median", "p99"), sides[Dynamo], sides[kind], strict=True):
                report.add(f"delay to a changed answer, {path}, {name}", "ms", *costs)
    report.note(f"The delay is at {rate:,.0f} frames a second.")

    with running(Kvbus) as (engines, system), systems.start_consumer(system.bus) as consumer:
        consumer.ask("connect")
        consumer.ask("time", load.build(report.trace, WORKERS).prompts(12_288, 1)[0][0], MODEL)
        _delays(engines, system, frames, rate)
        middle, high, worst = np.percentile(consumer.ask("times"), [50, 99, 100]) * 1e6
    report.note(
        f"`match` of 12k tokens at that rate, as the tables grow from empty: median {middle:.0f} µs, "
        f"p99 {high:.0f} µs, worst {worst:,.0f} µs."
    )


def _delays(engines: Engines, system: Service, frames: list[tuple[int, bytes]], rate: float) -> list[float]:
    """Every 10 ms a marker is sent, and asked for between frames until it shows."""
    start, sent, delays, marker = time.monotonic(), 0, [], None
    marked_at = start
    while sent < len(frames):
        now = time.monotonic()
        for worker, payload in frames[sent : int((now - start) * rate)]:
            engines.send(worker, payload)
            sent += 1
        if marker is None and now > marked_at + 0.01:
            marked_at, marker = time.monotonic(), engines.mark([len(delays) % WORKERS])
        if marker and system.query(marker):
            delays.append(time.monotonic() - marked_at)
            marker = None
        time.sleep(0.0001)
    return delays
