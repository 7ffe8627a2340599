"""Plays the traffic against the router, and times each answer."""

import asyncio
import json
import time
from collections.abc import Sequence

import aiohttp

from benchmarks.routers.shape import MODEL, ROUTER_PORT, TOKENIZE_SECONDS
from benchmarks.routers.workloads import Turn
from harness.client import STREAMED

_PATIENCE = 150  # seconds after the last request may be sent, which is more than any router holds one


async def play(clients: Sequence[Sequence[Turn]], seconds: float, *, sends_ids: bool) -> list[dict]:
    """Return a record of each request. One with no `end` failed, or was not answered in time."""
    records: list[dict] = []
    start = time.monotonic()

    async def client(session: aiohttp.ClientSession, turns: Sequence[Turn]) -> None:
        for turn in turns:
            if (due := time.monotonic() - start + turn.wait) > seconds:
                return
            await asyncio.sleep(turn.wait)
            at = time.monotonic() - start
            records.append(
                record := {"at": at, "late": at - due, "tokens": turn.tokens, "output": turn.output}
            )
            try:
                record |= await _send(session, turn, sends_ids=sends_ids)
            except (aiohttp.ClientError, ValueError, KeyError, TypeError) as error:
                record["error"] = repr(error)

    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{ROUTER_PORT}",
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        raise_for_status=True,
    ) as session:
        tasks = [asyncio.create_task(client(session, turns)) for turns in clients]
        await asyncio.wait(tasks, timeout=seconds + _PATIENCE)
    return records


async def _send(session: aiohttp.ClientSession, turn: Turn, *, sends_ids: bool) -> dict:
    body = {"model": MODEL, "max_tokens": turn.output, "ignore_eos": True, **STREAMED}
    sent = time.monotonic()
    if sends_ids:
        path = "/v1/completions"
        body["prompt"] = list(turn.text().encode())
        await asyncio.sleep(TOKENIZE_SECONDS * turn.tokens)  # in place of the frontend's own tokenizing
    else:
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": turn.text()}]
    first, last_event = None, b""
    async with session.post(path, json=body, headers={"X-Session-Id": turn.session}) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.monotonic() - sent
                last_event = line.removeprefix(b"data: ")
    usage = json.loads(last_event)["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (turn.tokens, turn.output):
        raise ValueError(f"the engine served another request: {usage}")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {"first": first, "end": time.monotonic() - sent, "cached": cached}
