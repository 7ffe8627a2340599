"""What the tap in any real engine must do, before a router that has only the engine's URL."""

import os
import signal
import time

import zmq

from harness.client import complete
from harness.comparison import Comparison
from harness.recordings import write_recording
from harness.router import start_router, workers
from harness.traffic import MODEL, SALTED, TOKEN_IDS, Traffic
from harness.waiting import until

PREDICTIONS = 200


def is_exact():
    return {(each["state"], each["accuracy"]) for each in workers().values()} == {("live", "exact")}


def total(counter):
    return sum(each["counters"].get(counter, 0) for each in workers().values())


def check_a_late_start_and_a_loss(processes, server, engine, recording, *, whole_blocks):
    """The server's cache must have room for about ten prompts. With one rank, `recording` gets the late start."""
    ranks = len(server.listed_taps())
    traffic = Traffic(1, TOKEN_IDS, unit=32, scopes=SALTED)

    def send_traffic(send, requests):
        for _ in range(requests):
            prompt = traffic.next_prompt(variations=0.4)
            send(prompt.as_ids() | {"max_tokens": 4})
            traffic.finish(prompt, [])

    def serve_enough_to_evict():
        send_traffic(lambda body: complete(server.url, body), 50)

    def check_predictions():
        server.follow()
        comparison = Comparison([server], whole_blocks=whole_blocks)
        send_traffic(comparison.send, PREDICTIONS)
        comparison.check()
        assert comparison.accuracies == {"exact"}
        return comparison

    serve_enough_to_evict()
    started = time.monotonic()
    router = start_router(processes, f"{engine}={server.url}", serving=ranks, quick_heartbeats=True)
    until(is_exact)
    print(f"\nexact {time.monotonic() - started:.1f} s after the router's process was started")
    comparison = check_predictions()
    header = {
        "engine": engine,
        "model": MODEL,
        "about": "A late start on a server with the tap.",
        "origin": f"A real server on a CPU, one request at a time. `make live-{engine} PART=tap` records it.",
        "options": {"tap": True},
    }
    if ranks == 1:
        write_recording(recording, header, comparison.recording())

    # A tap drops a reader that stays silent, with all that it had not yet sent.
    losses = total("losses")
    os.kill(router.pid, signal.SIGSTOP)
    _wait_until_silent_readers_are_dropped(server)
    serve_enough_to_evict()
    os.kill(router.pid, signal.SIGCONT)
    started = time.monotonic()
    until(lambda: total("losses") >= losses + ranks and is_exact())
    print(f"exact {time.monotonic() - started:.1f} s after the loss")
    check_predictions()


def _wait_until_silent_readers_are_dropped(server):
    [listed, *_] = server.listed_taps()
    with zmq.Context.instance().socket(zmq.DEALER) as silent:
        silent.rcvtimeo = 60_000
        silent.connect(f"tcp://127.0.0.1:{listed['port']}")
        silent.send_multipart([b"subscribe", listed["identity"].encode()])
        while silent.recv_multipart()[0] != b"dropped":
            pass
