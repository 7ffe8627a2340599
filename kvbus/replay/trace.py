"""The requests of a trace or of the built-in workload, and the cache blocks of their prompts."""

from collections.abc import Hashable, Sequence
from itertools import chain

from msgspec import Struct

from kvbus.analytics.causes.conversations import Earlier
from kvbus.analytics.traced import Recorded
from kvbus.base.errors import KvbusError
from kvbus.plugin.ledger import Scope
from kvbus.replay.spec import Traffic

MOST_TOKENS = 1 << 24
_LONGEST_MS = 366 * 86_400_000


class TraceLine(Struct, gc=False, eq=False):
    """One request, as its trace gives it.

    Attributes:
        timestamp: When it arrives, in milliseconds.
        hash_ids: One for each `chunk_tokens` of its prompt. None if the prompt is new tokens, which follow its
            parent's prompt and answer if it has a parent.
        parent: The turn before it, if the trace says.
        delay: If it is sent this many milliseconds after its parent's answer, and not at its timestamp.
        owner: Lines with different owners share no prefix, whatever their ids.
        cached_tokens: Its hit when it was recorded. That shows whether it reused an earlier answer.
        recorded: What else a router has written of it.
    """

    timestamp: float
    input_length: int
    output_length: int
    hash_ids: list[int | str] | None
    chunk_tokens: int
    adapter: str | None = None
    salt: str | None = None
    parent: "TraceLine | None" = None
    delay: float | None = None
    owner: Hashable = None
    cached_tokens: int = 0
    recorded: Recorded | None = None
    tenant: str | None = None
    weight: float = 1.0
    priority: int = 0


class TraceRequest(Struct, gc=False, eq=False):
    """One request to simulate: when it arrives, and its prompt and output lengths in tokens."""

    at_ms: float
    prompt: int
    output: int
    # The numbers of its cache blocks, as runs. They cover its answer too, if that is reused.
    spans: list[range]
    scope: Scope
    after: "TraceRequest | None" = None  # it is not sent until `delay_ms` after this one has ended
    delay_ms: float | None = None  # with None, it is sent at `at_ms` if that one has ended by then
    earlier: Earlier | None = None  # its conversation's last prompt, if the trace says
    tenant: str | None = None
    weight: float = 1.0
    priority: int = 0

    def fits(self, tokens: int) -> bool:
        return self.prompt + self.output - 1 <= tokens  # the last token is never cached


class Trace:
    """The requests in order of arrival, with their prompts' chunks divided into cache blocks.

    A trace has no tokens, so each distinct prefix that ends on a block boundary gets a number instead.

    Attributes:
        shares_prefixes: Whether any two prompts begin alike.
    """

    def __init__(self, lines: Sequence[TraceLine], block_size: int, traffic: Traffic) -> None:
        self._block_size, self._chunk_tokens = block_size, lines[0].chunk_tokens
        self._stride = -(-self._chunk_tokens // block_size)  # the most blocks that end in one chunk
        self._scopes = {Scope(): 0}
        self._chunks: dict[tuple[Hashable, int | str], int] = {}
        self._numbered = 0  # chunks
        self.shares_prefixes = False
        requests: dict[TraceLine, TraceRequest] = {}
        ending_at: dict[tuple[Scope, int], TraceLine] = {}  # the latest prompt whose last whole chunk this is
        last_chunks: dict[TraceLine, int] = {}  # each prompt's last whole chunk
        finds_parents = traffic.wait_for_answers or traffic.reuse_output
        for line in sorted(lines, key=lambda line: line.timestamp):
            scope = Scope(line.adapter or None, line.salt or None)
            self._scopes.setdefault(scope, len(self._scopes))
            earlier = requests.get(line.parent) if line.parent else None
            spans, chunks = (
                self._number(line) if line.hash_ids is not None else (self._extend(earlier, line), [])
            )
            if not line.parent and (finds_parents or line.cached_tokens):
                found = next(
                    filter(None, (ending_at.get((scope, chunk)) for chunk in reversed(chunks))), None
                )
                if found and found.input_length + found.output_length <= line.input_length:
                    earlier = requests[found]
            if whole := chunks[: line.input_length // self._chunk_tokens]:
                ending_at[scope, whole[-1]] = line
                last_chunks[line] = whole[-1]
            output = max(line.output_length, 1)
            request = requests[line] = TraceRequest(line.timestamp, line.input_length, output, spans, scope)
            request.tenant = line.tenant
            request.weight = line.weight
            request.priority = line.priority
            if line.parent:
                is_changed = chunks and line.parent in last_chunks and last_chunks[line.parent] not in chunks
                request.earlier = Earlier(line.parent.input_length, "prompt" if is_changed else None)
            elif change := line.recorded and line.recorded.account.change:
                request.earlier = Earlier(change.earlier_tokens, change.part, change.message)
            if earlier:
                self._link(earlier, request, line, traffic)
        if (self._numbered + 1) * self._stride >> 32:
            raise KvbusError("the trace has over 2^32 distinct blocks; raise the block size, or split it")
        self.entries = list(requests.values())
        first = self.entries[0].at_ms
        for entry in self.entries:
            entry.at_ms = (entry.at_ms - first) / traffic.speedup
        if self.entries[-1].at_ms > _LONGEST_MS:
            raise KvbusError("the trace spans over a year; give every `timestamp` in milliseconds")
        self._chunks.clear()

    def blocks(self, entry: TraceRequest) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return two numberings of the request's whole blocks, in which a number stands for a whole prefix.

        The first depends on the prompt alone, and the second on its adapter and salt too.
        """
        content = tuple(chain.from_iterable(entry.spans))
        scope = self._scopes[entry.scope] << 32
        return content, tuple([scope + number for number in content]) if scope else content

    def _number(self, line: TraceLine) -> tuple[list[range], list[int]]:
        """Return the spans of a prompt's blocks, and the numbers of its chunks."""
        spans, chunks, start, stop = [], list[int](), 0, 0
        size, block = self._chunk_tokens, self._block_size
        for at, name in enumerate(line.hash_ids or ()):
            # The same id after a different prefix is a different chunk.
            chunk = self._chunks.setdefault((chunks[-1] if at else line.owner, name), self._numbered + 1)
            self.shares_prefixes |= chunk <= self._numbered
            self._numbered = max(self._numbered, chunk)
            chunks.append(chunk)
            if chunk * self._stride != stop:
                spans.append(range(start, stop))
                start = stop = chunk * self._stride
            stop += min((at + 1) * size, line.input_length) // block - at * size // block
        return [*spans, range(start, stop)], chunks

    def _extend(self, earlier: TraceRequest | None, line: TraceLine) -> list[range]:
        """Return the spans of a prompt that is an earlier one's, followed by blocks that no other has."""
        spans = earlier.spans if earlier else []
        start, more = (
            (self._numbered + 1) * self._stride,
            line.input_length // self._block_size - _count(spans),
        )
        self._numbered += -(-more // self._stride)
        self.shares_prefixes |= earlier is not None
        return [*spans, range(start, start + more)]

    def _link(self, earlier: TraceRequest, request: TraceRequest, line: TraceLine, traffic: Traffic) -> None:
        """Make a request wait for the turn before it, and find that turn's answer cached, if it should."""
        if line.delay is not None or traffic.wait_for_answers:
            request.after, request.delay_ms = earlier, line.delay and line.delay / traffic.speedup
        if not (line.hash_ids is None or traffic.reuse_output or line.cached_tokens > earlier.prompt):
            return
        whole_chunks = earlier.prompt // self._chunk_tokens * self._chunk_tokens // self._block_size
        computed = min(earlier.prompt + earlier.output - 1, request.prompt)
        if line.cached_tokens:
            computed = min(computed, line.cached_tokens)
        shared, own = (
            list(chain.from_iterable(_first(each.spans, whole_chunks))) for each in (request, earlier)
        )
        # An agent's next request may have rewritten its history.
        if shared == own and computed // self._block_size >= _count(earlier.spans):
            earlier.spans = _first(request.spans, computed // self._block_size)


def _count(spans: list[range]) -> int:
    return sum(map(len, spans))


def _first(spans: list[range], blocks: int) -> list[range]:
    kept = []
    for span in spans:
        kept.append(span[:blocks])
        blocks -= len(kept[-1])
    return kept
