"""The load: streamed chats over plain connections, so that the clients take little of the machine."""

import asyncio
import json
import random
import time
from functools import cache

import httptools

from benchmarks.proxy.engine import MODEL

_WORDS = ("oak", "fern", "reed", "moss", "birch", "clover", "aspen", "ivy")
SYSTEM_PROMPTS = 8


@cache
def _text(seed, words):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def system_prompt(number, tokens):
    """That of the chat with this number and length."""
    return _text(number % SYSTEM_PROMPTS, tokens // 2)


def chat(number, tokens, chunks, pace):
    """A request whose first half is one of a few system prompts, and whose second half is its own."""
    messages = [
        {"role": "system", "content": system_prompt(number, tokens)},
        {"role": "user", "content": f"{number} {_text(-1, tokens // 2 - 1)}"},
    ]
    body = json.dumps(
        {"model": MODEL, "messages": messages, "stream": True, "max_tokens": chunks, "user": str(pace)}
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class Client(asyncio.Protocol):
    """One connection, which sends one request at a time and checks that its whole stream arrives."""

    @classmethod
    async def connect(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def send(self, request):
        loop = asyncio.get_running_loop()
        self.accepted, self._ended = loop.create_future(), loop.create_future()
        self.reads, self.first_token, self.headers, self._body = 0, None, set(), bytearray()
        self._sent_at = time.perf_counter()
        self.transport.write(request)

    async def ask(self, request, chunks):
        self.send(request)
        status = await self.accepted
        await self._ended
        if status != 200 or self._body.count(b"data: ") != chunks + 1:
            raise OSError(f"status {status}: {bytes(self._body[-200:])}")

    def connection_made(self, transport):
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def connection_lost(self, error):
        for future in (self.accepted, self._ended):
            if not future.done():
                future.set_result(0)

    def data_received(self, data):
        self.reads += 1
        self._parser.feed_data(data)

    def on_header(self, name, value):
        self.headers.add(name.lower())

    def on_headers_complete(self):
        self.accepted.set_result(self._parser.get_status_code())

    def on_body(self, part):
        self.first_token = self.first_token or time.perf_counter() - self._sent_at
        self._body += part

    def on_message_complete(self):
        self._ended.set_result(None)
