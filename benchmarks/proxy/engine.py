"""Two simulated vLLM servers. Each word is a token, and no cache is kept, so their event sockets are silent.

A request's `user` field gives the seconds between its chunks, and `max_tokens` their number.
"""

import zlib
from collections.abc import Iterator
from functools import cache
from itertools import cycle

from aiohttp import web

from kvbus.cli.process import serve
from kvbus.plugin import Body
from kvbus.sim.model import SimulatedModel
from kvbus.sim.publisher import EventPublisher
from kvbus.sim.rank import Rank
from kvbus.sim.server import EngineServer, serve_forever
from kvbus.sim.spec import EngineSpec, Timing
from kvbus.sim.wall_clock import WallClock

MODEL = "m"
PORTS = (8101, 8102)
EVENT_PORTS = (8201, 8202)

_LANES = 64  # more than the streams at a time whose CPU cost is measured
_UNLIMITED = EngineSpec(blocks=1 << 30, max_sequences=1 << 20, batch_tokens=1 << 30)


@cache
def _token(word: str) -> int:
    return zlib.crc32(word.encode()) % 100_000


class _WordTokenizer:
    def encode(self, text: str) -> list[int]:
        return list(map(_token, text.split()))

    def encode_chat(self, chat: Body) -> list[int]:
        return self.encode(" ".join(message["content"] for message in chat["messages"]))


@cache
def _lanes(pace_ms: float) -> Iterator[Rank]:
    """Schedulers that take the streams of this pace in turn. With one, all would get their chunks together."""
    timing = Timing(
        prefill_ms=pace_ms, prefill_token_ms=0, prefill_square_ms=0, decode_ms=pace_ms, decode_context_ms=0
    )
    return cycle([Rank(WallClock(), _UNLIMITED, timing, publish=lambda events: None) for _ in range(_LANES)])


class PacedServer(EngineServer):
    def choose_rank(self, http: web.Request, body: Body) -> Rank:
        return next(_lanes(float(body["user"]) * 1000))


def simulated_model() -> SimulatedModel:
    return SimulatedModel(
        name=MODEL,
        engine=_UNLIMITED,
        tokenizer=_WordTokenizer(),
        answer_tokens=1 << 20,
        prefix_caching=False,
    )


def _server(port: int, event_port: int) -> EngineServer:
    publisher = EventPublisher(events=f"tcp://127.0.0.1:{event_port}", replay="tcp://127.0.0.1:*")
    return PacedServer("vllm", simulated_model(), port=port, publishers=[publisher])


if __name__ == "__main__":
    serve(serve_forever(list(map(_server, PORTS, EVENT_PORTS))))
