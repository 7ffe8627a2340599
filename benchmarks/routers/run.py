"""Sends one workload through a running router, and measures it at the engines."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from random import Random
from urllib.error import HTTPError

from benchmarks.routers.chats import AT_ONCE, Turn, Workload, turns
from benchmarks.routers.fleet import Engine
from benchmarks.routers.setups import Setup
from harness.client import complete
from harness.router import ROUTER
from harness.traffic import Prompt, words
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
    headers = {"X-Session-Id": turn.chat} if setup.names_chat else {}
    try:
        return complete(url, turn.body(), headers).cached_tokens
    except HTTPError as error:
        raise Unsupported(f"HTTP {error.code}: {error.__notes__[0][:300]}") from None


def _wait_until_serving(setup: Setup) -> None:
    """smg lists its workers before it has loaded their tokenizer."""

    def serving() -> bool:
        try:
            _send(setup, Turn("greeting", Prompt().plus("user", ["Hello"])))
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
    sent = {key for scope in workload.scopes for key in scope} - {None}
    if missing := sent - stored:
        raise Unsupported(f"the engines stored nothing under {', '.join(sorted(missing))}")


def _probe(setup: Setup, engines: Sequence[Engine], workload: Workload, seed: int) -> int:
    """Cache prompts behind the router's back. Only events can tell it where they are; luck finds some."""
    random = Random(f"probes {seed}")
    probes = [
        Turn(f"probe-{n}", Prompt(scope=scope).plus("system", words(random, 200)))
        for n, scope in zip(range(PROBES), cycle(workload.scopes))
    ]
    holders = random.sample([engines[n % len(engines)] for n in range(PROBES)], PROBES)
    for probe, engine in zip(probes, holders, strict=True):
        _send(setup, probe, engine.url)
    # The oldest goes first, which gives the events of the newest the most time to arrive.
    return sum(_send(setup, probe) > 0 for probe in probes)
