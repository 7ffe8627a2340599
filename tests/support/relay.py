"""A TCP relay whose speed a test can change."""

import socket
import threading
import time
from contextlib import suppress

_CHUNK = 1024


class Relay:
    """Stands in for a server's port. `speed` is the bytes a second from the server on each connection, if limited."""

    def __init__(self, address):
        scheme, _, rest = address.partition("://")
        self._port, self.speed = int(rest.rpartition(":")[2]), None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:
                    client.close()
                    continue
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, limited):
        with source, suppress(OSError):
            while data := source.recv(_CHUNK):
                sink.sendall(data)
                if limited and (speed := self.speed):
                    time.sleep(len(data) / speed)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
