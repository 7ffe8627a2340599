"""The sockets and HTTP requests that bring an engine's events in.

A plugin describes where its events are with a `TapSource`, a `ZmqSource` or a `PollSource`, which are plain data.
Each kind of source has a `Transport` here that does its I/O. To add a kind, write its transport and add it to
`transport_of`.
"""

from typing import Any, assert_never

from kvbus.bridge.sources.interfaces import Transport
from kvbus.bridge.sources.poll import PollTransport
from kvbus.bridge.sources.tap import TapTransport
from kvbus.bridge.sources.zmq import ZmqTransport
from kvbus.plugin import PollSource, Source, TapSource, ZmqSource


def transport_of(source: Source) -> Transport[Any]:
    match source:
        case TapSource():
            return TapTransport(source)
        case ZmqSource():
            return ZmqTransport(source)
        case PollSource():
            return PollTransport(source)
        case _:
            assert_never(source)
