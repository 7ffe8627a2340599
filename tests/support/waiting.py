import asyncio
import socket
import time

PATIENCE = 30
START_PATIENCE = 100  # for a program to start, which takes seconds of CPU where no bytecode is cached


def until(condition, what="the condition", timeout=PATIENCE):
    """Poll until `condition()` is true, and give its value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"timed out waiting for {what() if callable(what) else what}"
        # On a busy machine, polling without a pause takes the CPU from the process that is awaited.
        time.sleep(min(0.001 + waited / 50, 0.05))
    return value


async def until_async(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.001)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
