"""Sends requests through the router, and compares each prediction with the engine's `cached_tokens`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.client import Body, Reply, complete
from harness.engines.server import Server
from harness.recordings import Line, message_line, probe_line
from harness.router import ROUTER, workers
from harness.traffic import Scope

# The accuracies under which a worker may err in each direction.
_ALLOWED_BY = {"too high": ("at_most", "estimate"), "too low": ("at_least", "estimate")}


@dataclass(frozen=True)
class Outcome:
    """One request.

    Attributes:
        cached: The hit that the prediction should equal.
        accuracy: What its worker promised just before it.
        batches_before: How many batches of events the first server had published by then.
    """

    body: Body
    reply: Reply
    cached: int
    accuracy: str
    batches_before: int

    @property
    def verdict(self) -> str:
        if self.reply.predicted_tokens == self.cached:
            return "exact"
        return "too high" if self.reply.predicted_tokens > self.cached else "too low"

    @property
    def breaks_its_promise(self) -> bool:
        return self.verdict != "exact" and self.accuracy not in _ALLOWED_BY[self.verdict]


class Comparison:
    """Each request waits until the router has all the events of `servers`.

    Args:
        whole_blocks: Round the engine's hit down to whole blocks that leave a token to compute, as the index does.

    Attributes:
        accuracies: Every accuracy that any worker had just before a request.
    """

    def __init__(self, servers: Sequence[Server], *, whole_blocks: bool = False) -> None:
        self.outcomes: list[Outcome] = []
        self.accuracies: set[str] = set()
        self._servers = servers
        self._whole_blocks = whole_blocks

    def send(self, body: Body) -> Reply:
        for server in self._servers:
            server.wait_for_router()
        before = workers()
        self.accuracies |= {each["accuracy"] for each in before.values()}
        reply = complete(ROUTER, body)
        worker = before[reply.worker]
        cached = reply.cached_tokens
        if self._whole_blocks:
            size = worker["block_size"] or 1
            cached = min(cached, reply.prompt_tokens - 1) // size * size
        outcome = Outcome(
            body, reply, cached, accuracy=worker["accuracy"], batches_before=len(self._servers[0].batches)
        )
        if outcome.breaks_its_promise:
            print(
                f"request {len(self.outcomes)}: predicted {reply.predicted_tokens}, and {cached} were cached"
            )
        self.outcomes.append(outcome)
        return reply

    def check(self, *, exact: bool = True) -> None:
        """Print the score. Some request must have hit, every promise must hold, and with `exact` none may err."""
        verdicts = Counter(each.verdict for each in self.outcomes)
        accuracies = Counter(each.accuracy for each in self.outcomes)
        cached = sum(each.reply.cached_tokens for each in self.outcomes)
        share = cached / sum(each.reply.prompt_tokens for each in self.outcomes)
        print(f"\npredictions: {dict(verdicts)}; promised: {dict(accuracies)}; {share:.1%} of tokens cached")
        assert cached, "no request had a hit"
        assert not any(each.breaks_its_promise for each in self.outcomes), "a worker broke its promise"
        assert not exact or set(verdicts) == {"exact"}, "a prediction was not exact"

    def recording(self) -> Iterator[Line]:
        """The first server's events and answers, in order."""
        server = self._servers[0]
        written = 0
        for each in self.outcomes:
            yield from map(message_line, server.batches[written : each.batches_before])
            written = each.batches_before
            scope = Scope(salt=each.body.get("cache_salt"))
            yield probe_line(server.tokens_of(each.body), scope, each.reply.cached_tokens)
