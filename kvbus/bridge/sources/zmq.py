"""Subscribes to an engine's publisher, and asks its replay socket."""

import time
from contextlib import suppress
from typing import Any

import zmq

from kvbus.base.errors import KvbusError
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.net.addresses import zmq_endpoint
from kvbus.net.zmq_sockets import Reader, Subscriber, attach, open_socket
from kvbus.plugin import ZmqSource

_QUEUED = 10_000  # messages; past that the engine's own queue takes over
_PINGS = {"heartbeat_ivl": 1000, "heartbeat_timeout": 3000}  # milliseconds
_DROP_AFTER = 60.0  # seconds of backlog


class ZmqReader:
    def __init__(
        self, source: ZmqSource, publisher: Publisher, profile: Profile, identity: RankIdentity
    ) -> None:
        try:
            for endpoint in filter(None, (source.events, source.replay)):
                zmq_endpoint(endpoint)
            self._topic = source.topic.encode()
        except (ValueError, AttributeError):
            raise KvbusError("the engine reports endpoints that cannot be used; set `events`") from None
        self.feed = Feed(publisher, profile, identity, request_replay=self._ask if source.replay else None)
        self._source = source
        self._dealer: Reader | None = None
        self._answering = False
        self._watch: Subscriber | None = None
        # Only pings show a frozen engine, but libzmq aborts if a socket with pings stays full. So they go on
        # a second connection that subscribes to nothing; or, when bound, on a socket with no limit.
        options: dict[str, Any] = {**_PINGS, "rcvhwm": 0} if source.bind else {"rcvhwm": _QUEUED}
        try:
            self._subscriber = Subscriber(
                source.events,
                [self._topic],
                on_message=self._on_message,
                on_connection=self._on_connection,
                bind=source.bind,
                **options,
            )
            if not source.bind:
                self._watch = Subscriber(
                    source.events,
                    [],
                    on_message=lambda _: None,
                    on_connection=self._on_watch,
                    bind=False,
                    **_PINGS,
                )
        except OSError as error:
            self.feed.close()
            verb = "listen on" if source.bind else "connect to"
            raise KvbusError(f"cannot {verb} {source.events}: {error.strerror}; check `events`") from None

    def _on_message(self, frames: list[bytes]) -> None:
        if not self._topic or frames[0] == self._topic:  # ZMQ goes by prefix, so w1 also gets w10
            self.feed.frames(frames, time.monotonic())

    def _on_connection(self, connected: bool) -> None:
        if not connected:
            self._close_dealer()
        self.feed.connection(connected, time.monotonic())

    def _on_watch(self, answers: bool) -> None:
        self.feed.set_unresponsive(not answers)

    def tick(self) -> None:
        if self._subscriber.backlog > _DROP_AFTER:
            self._subscriber.start_over()
        self.feed.set_backlog(self._subscriber.backlog)

    def _ask(self, start: int) -> None:
        # Answers do not name their request, so an unfinished one must not share a socket with the next.
        if self._answering:
            self._close_dealer()
        if self._dealer is None and self._source.replay:
            socket = open_socket(zmq.DEALER, self._source.replay, rcvhwm=_QUEUED)
            with suppress(OSError):  # then the request goes unanswered, like any to a dead socket
                attach(socket, self._source.replay, bind=False)
            self._dealer = Reader(socket, self._on_replay)
        if self._dealer:
            self._answering = True
            self._dealer.send([b"", start.to_bytes(8)])

    def _on_replay(self, frames: list[bytes]) -> None:
        self._answering = bool(frames[-1])
        self.feed.replay_frames(frames, time.monotonic())

    def _close_dealer(self) -> None:
        if self._dealer:
            self._dealer.close()
        self._dealer, self._answering = None, False

    def close(self) -> None:
        self._subscriber.close()
        if self._watch:
            self._watch.close()
        self._close_dealer()
        self.feed.close()
