"""The sockets and HTTP requests that bring an engine's events in.

A plugin describes where its events are with a `ZmqSource` or a `PollSource`, which are plain data. Each
kind of source has a `Transport` here that does its I/O. To add a kind, write its transport and add it to
`transport_of`.
"""

from typing import Any

from kvbus.bridge.sources.interfaces import Transport
from kvbus.bridge.sources.poll import PollTransport
from kvbus.bridge.sources.zmq import ZmqTransport
from kvbus.plugin import Source, ZmqSource


def transport_of(source: Source) -> Transport[Any]:
    return ZmqTransport(source) if isinstance(source, ZmqSource) else PollTransport(source)
