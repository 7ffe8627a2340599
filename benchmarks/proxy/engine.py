"""Two stand-ins for vLLM that cost little CPU. Each word of a chat is a token, and no cache is kept.

A request's `user` field gives the seconds between its chunks, and `max_tokens` their number.
"""

import asyncio
import json
import zlib
from functools import cache
from itertools import count

import httptools
import msgspec
import uvloop
import zmq

MODEL = "m"
PORTS = (8101, 8102)
EVENT_PORTS = (8201, 8202)

_CARD = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL}
_PAGES = {
    b"/health": {},
    b"/version": {"version": "0.30.0"},
    b"/v1/models": {"object": "list", "data": [_CARD]},
}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_RENDERED = b'{"request_id":"r","model":"m","sampling_params":{},"features":null,"token_ids":[%b,%d,%b]}'
_chats = count()


def _event(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


_CHOICE = {"index": 0, "delta": {"content": " word"}, "finish_reason": None}
_CHUNK = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": MODEL, "choices": [_CHOICE]}
_WORD, _DONE = _event(json.dumps(_CHUNK).encode()), _event(b"[DONE]") + b"0\r\n\r\n"


@cache
def _ids(seed, length):
    return ",".join(str((seed + 7919 * at) % 100_000) for at in range(length)).encode()


def _render(chat):
    """Chats with one system prompt share its tokens, and differ from the next token on."""
    system, user = (message["content"] for message in chat["messages"])
    shared = _ids(zlib.crc32(system[:200].encode()), system.count(" ") + 1)
    return _RENDERED % (shared, next(_chats) % 100_000, _ids(0, user.count(" ")))


class _Server(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._parts = b"", []

    def on_url(self, part):
        self._path += part

    def on_body(self, part):
        self._parts.append(part)

    def on_message_complete(self):
        if self._path == b"/v1/chat/completions":
            chat = msgspec.json.decode(b"".join(self._parts))
            self._transport.write(_STREAM_HEAD)
            self._after(float(chat["user"]), chat.get("max_tokens") or chat["max_completion_tokens"])
        elif self._path == b"/v1/chat/completions/render":
            self._answer(b"200 OK", _render(msgspec.json.decode(b"".join(self._parts))))
        else:
            page = _PAGES.get(self._path)
            self._answer(b"404 Not Found" if page is None else b"200 OK", json.dumps(page).encode())

    def _answer(self, status, body):
        head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self._transport.writelines((head % (status, len(body)), body))

    def _after(self, pace, left):
        asyncio.get_running_loop().call_later(pace, self._send_word, pace, left)

    def _send_word(self, pace, left):
        if not self._transport.is_closing():
            self._transport.write(_WORD if left > 1 else _WORD + _DONE)
            if left > 1:
                self._after(pace, left - 1)


async def _serve():
    events = zmq.Context.instance().socket(zmq.PUB)  # the routers connect to it, and it stays silent
    for port, event_port in zip(PORTS, EVENT_PORTS, strict=True):
        events.bind(f"tcp://127.0.0.1:{event_port}")
        await asyncio.get_running_loop().create_server(_Server, "127.0.0.1", port, backlog=4096)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(_serve())
