"""The stand-in engine as a Pod's program, with streams that last long enough to be cut."""

import asyncio
import signal

from harness.traffic import MODEL
from support.serving import Server


class SlowServer(Server):
    async def _suffer(self, request, when):
        await asyncio.sleep(0.2 if when == "_midway" else 0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    server = SlowServer(model=MODEL, routes={"/health": {}}, address=("0.0.0.0", 8000))
    signal.sigwait([signal.SIGTERM])
    server.stop()
