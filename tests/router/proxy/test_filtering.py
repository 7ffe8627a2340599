"""The framing of a filtered stream, wherever the engine's bytes are cut and however early they come."""

import asyncio
import socket
from http.client import HTTPResponse
from unittest.mock import Mock

import pytest
from multidict import CIMultiDict

from kvbus.http.client.exchange import Exchange
from kvbus.http.server.messages import Request
from kvbus.router.proxy.filtering import FilteredResponse
from kvbus.upstream.usage_filter import UsageFilter
from kvbus.upstream.worker import EngineWorker

TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'
FINISH = b'data: {"choices":[{"finish_reason":"stop"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":5}}\n\n'
DONE = b"data: [DONE]\n\n"
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


async def relayed(early, late):
    """The client's writes, if `early` has come before the relay begins."""
    to_engine, to_client = Mock(**{"get_write_buffer_size.return_value": 0}), Mock()
    to_client.is_closing.return_value = False
    exchange = Exchange(to_engine, [b""], None, Mock(streams=0, is_worthwhile=False), Mock(), Mock())
    exchange.data_received(HEAD + early)
    request = Request(to_client, "POST", "/", "", "1.1", CIMultiDict(), keep_alive=True)
    request.start_stream(200, CIMultiDict(), exchange)
    worker = EngineWorker(name="w", url="http://w", engine="vllm", model="m")
    relay = FilteredResponse(request, exchange, UsageFilter(worker)).relay(lambda _: False, framed=True)
    task = asyncio.create_task(relay)
    await asyncio.sleep(0)
    if late:
        exchange.data_received(late)
    await task
    return [call.args[0] for call in to_client.write.call_args_list]


def body_and_rest(writes):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"".join(writes))
        ours.shutdown(socket.SHUT_WR)
        response = HTTPResponse(theirs)
        response.begin()
        response.fp.close = lambda: None
        stream = response.fp
        return response.read(), stream.read()


@pytest.mark.parametrize("events", [(TOKEN, FINISH, USAGE, DONE), (TOKEN, FINISH), (TOKEN, b"data: {")])
async def test_the_client_gets_one_whole_response_without_the_usage(events):
    sent = b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in (*events, b""))
    for cut in range(len(sent) + 1):
        writes = await relayed(sent[:cut], sent[cut:])
        assert body_and_rest(writes) == (b"".join(events).replace(USAGE, b""), b""), cut
