"""Sends one workload through a running router, and measures it at the engines."""

import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from live.servers import MODEL, ROUTER

from benchmarks.routers.chats import AT_ONCE, Scope, Turn, Workload, message, turns
from benchmarks.routers.fleet import Engine
from benchmarks.routers.setups import Setup
from harness.waiting import until

PROBES = 9


class Unsupported(Exception):
    """The router cannot serve this workload as it was sent."""


@dataclass(frozen=True)
class Result:
    """
    Attributes:
        busiest: The largest share of the requests that one engine got.
        evicted: The blocks that the engines' removal events named.
        found: How many of `PROBES` prompts the router found, having never seen them itself.
    """

    prompt_tokens: int
    cached_tokens: int
    busiest: float
    evicted: int
    found: int


def measure(setup: Setup, engines: Sequence[Engine], workload: Workload, seed: int, count: int) -> Result:
    _wait_until_serving(setup)
    for engine in engines:
        engine.clear()
    before = [engine.counters() for engine in engines]
    _play(setup, turns(workload, seed, count))

    def all_counted() -> list[Counter[str]]:
        used = [engine.counters() - start for engine, start in zip(engines, before, strict=True)]
        return used if sum(each["requests"] for each in used) == count else []

    used = until(all_counted, "the engines to count these requests and no others")
    events = [event for engine in engines for event in engine.new_events()]
    _check_scopes(workload, events)
    return Result(
        prompt_tokens=sum(each["prompt_tokens"] for each in used),
        cached_tokens=sum(each["cached_tokens"] for each in used),
        busiest=max(each["requests"] for each in used) / count,
        evicted=sum(len(event["block_hashes"]) for event in events if event["type"] == "BlockRemoved"),
        found=_probe(setup, engines, workload, seed),
    )


def _send(setup: Setup, turn: Turn, url: str = ROUTER) -> int:
    """Return the cached tokens that the response reports."""
    body, headers = turn.body(), {"Content-Type": "application/json"}
    if setup.names_chat:
        headers["X-Session-Id"] = turn.chat
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urlopen(request, timeout=120) as response:
            chunks = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    except HTTPError as error:
        raise Unsupported(f"HTTP {error.code}: {error.read(300).decode(errors='replace')}") from None
    return (chunks[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def _wait_until_serving(setup: Setup) -> None:
    """smg lists its workers before it has loaded their tokenizer."""

    def serving() -> bool:
        try:
            _send(setup, Turn("greeting", Scope(), ({"role": "user", "content": "Hello"},)))
        except Unsupported:
            return False
        return True

    until(serving, "the router's first answer")


def _play(setup: Setup, order: Sequence[Turn]) -> None:
    def send_after(previous: Future[None] | None, turn: Turn) -> None:
        if previous:
            previous.result()
        _send(setup, turn)

    latest: dict[str, Future[None]] = {}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for turn in order:
            latest[turn.chat] = pool.submit(send_after, latest.get(turn.chat), turn)
    for future in latest.values():
        future.result()


def _check_scopes(workload: Workload, events: Sequence[dict]) -> None:
    """A router that drops salts or adapters would score well, by letting tenants share blocks."""
    stored = {key for event in events for keys in event.get("extra_keys") or () for key in keys or ()}
    sent = {key for scope in workload.scopes for key in (scope.salt, scope.model)} - {None, MODEL}
    if missing := sent - stored:
        raise Unsupported(f"the engines stored nothing under {', '.join(sorted(missing))}")


def _probe(setup: Setup, engines: Sequence[Engine], workload: Workload, seed: int) -> int:
    """Cache prompts behind the router's back. Only events can tell it where they are; luck finds some."""
    random = Random(f"probes {seed}")
    probes = [
        Turn(f"probe-{n}", workload.scopes[n % len(workload.scopes)], (message("system", random, 200),))
        for n in range(PROBES)
    ]
    holders = random.sample([engines[n % len(engines)] for n in range(PROBES)], PROBES)
    for probe, engine in zip(probes, holders, strict=True):
        _send(setup, probe, engine.url)
    # The oldest goes first, which gives the events of the newest the most time to arrive.
    return sum(_send(setup, probe) > 0 for probe in probes)
