"""The stand-in engine as a Pod's program, with streams that last long enough to be cut."""

import signal

from msgspec.structs import replace

from harness.traffic import MODEL
from support.serving import QUICK, Server

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    server = Server(MODEL, address=("0.0.0.0", 8000), answer_tokens=3, timing=replace(QUICK, decode_ms=300))
    signal.sigwait([signal.SIGTERM])
    server.stop()
