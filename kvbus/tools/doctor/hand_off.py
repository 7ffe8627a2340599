"""Sends a prompt through a prefill worker and a decode worker, as the router would."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.plugin import Body, HandOff, PrefillWorker
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.requests import COMPLETIONS, WorkerClient, new_tokens

_PROMPT_TOKENS, _OUTPUT_TOKENS = 136, 2
_CHECK_TRANSFER = (
    "check that both engines have their KV transfer on and can reach each other (docs/disaggregation.md)"
)


@dataclass(frozen=True, kw_only=True)
class _PairedClient(WorkerClient):
    """A prefill worker that cannot finish a request without a decode worker."""

    partner: WorkerClient

    async def cached_tokens(self, tokens: Sequence[int]) -> int | None:
        prefilled, _ = await _exchange(self, self.partner, tokens)
        return self.cached_tokens_in(prefilled)


def clients_to_probe(clients: Mapping[str, WorkerClient]) -> dict[str, WorkerClient]:
    """The clients with which each worker's cache can be probed. A worker that needs a partner may have none."""
    usable = {}
    for name, client in clients.items():
        hand_off, role = client.dialect.hand_off, client.status.role
        if role == "aggregated" or not hand_off or hand_off.decodes_alone(COMPLETIONS, client.completion(())):
            usable[name] = client
        elif role == "prefill" and (partners := _names(clients, _kind(client), "decode")):
            usable[name] = _PairedClient(**vars(client), partner=clients[partners[0]])
    return usable


async def try_hand_offs(clients: Mapping[str, WorkerClient]) -> list[Finding]:
    """Try one hand-off for each pair, with as few pairs as take in every prefill and decode worker."""
    findings = []
    for kind in sorted(set(map(_kind, clients.values()))):
        prefill, decode = (_names(clients, kind, role) for role in ("prefill", "decode"))
        if prefill and decode:
            pairs = islice(zip(cycle(prefill), cycle(decode)), max(len(prefill), len(decode)))
            findings += [await _try_hand_off(name, partner, clients) for name, partner in pairs]
        elif alone := prefill or decode:
            other = "decode" if prefill else "prefill"
            text = f"no live {other} worker has its model and engine, so no hand-off was tried"
            fix = f"give the doctor a worker with `role={other}` too"
            findings.append(Finding("warning", alone[0], "no_partner", text, fix))
    return findings


async def _try_hand_off(name: str, partner: str, clients: Mapping[str, WorkerClient]) -> Finding:
    try:
        _, decoded = await _exchange(clients[name], clients[partner], new_tokens(_PROMPT_TOKENS))
    except KvbusError as error:
        cause = str(error).partition("; ")[0]
        return Finding("fault", name, "hand_off", f"a hand-off to {partner} failed: {cause}", _CHECK_TRANSFER)
    if decoded is None:
        text = "its prefill was already the whole answer, so nothing was handed off"
        return Finding("warning", name, "hand_off", text, "probe again")
    return Finding(
        "ok", name, "hand_off", f"it prefilled {_PROMPT_TOKENS} new tokens, and {partner} decoded them"
    )


async def _exchange(prefill: WorkerClient, decode: WorkerClient, tokens: Sequence[int]) -> tuple[Any, Any]:
    """Return both workers' answers. The second is None if the first left nothing to decode."""
    hand_off, status = prefill.dialect.hand_off, prefill.status
    if not hand_off:
        raise KvbusError(f"the {status.engine} plugin is not installed here, or knows no hand-off")
    worker = PrefillWorker(status.url or "", status.rank if status.headers else None, status.hand_off)
    body = prefill.completion(tokens, _OUTPUT_TOKENS)
    try:
        changes = hand_off.prefill(body, worker)
        prefilling = asyncio.create_task(prefill.post(COMPLETIONS, _changed(body, changes)))
        if not hand_off.at_once:
            if hand_off.finished(body, answer := await prefilling) is not None:
                return answer, None
            return answer, await _decode(hand_off, decode, tokens, changes, answer)
        decoding = asyncio.create_task(_decode(hand_off, decode, tokens, changes, None))
        try:
            return await asyncio.gather(prefilling, decoding)
        finally:  # if one has failed, the other would wait for minutes
            prefilling.cancel()
            decoding.cancel()
    except (LookupError, TypeError, AttributeError) as error:
        raise KvbusError(
            f"the prefill worker's answer is not as expected ({type_and_place(error)})"
        ) from None


async def _decode(
    hand_off: HandOff, client: WorkerClient, tokens: Sequence[int], prefill: Body, answer: Any
) -> Any:
    body = client.completion(tokens, _OUTPUT_TOKENS)
    if (changes := hand_off.decode(body, prefill, answer)) is None:
        raise KvbusError("the prefill worker's answer has no hand-off in it")
    return await client.post(COMPLETIONS, _changed(body, changes), hand_off.decode_headers(changes))


def _changed(body: Body, changes: Body) -> Body:
    return {field: value for field, value in {**body, **changes}.items() if value is not None}


def _kind(client: WorkerClient) -> tuple[str, str]:
    return client.status.engine, client.status.model


def _names(clients: Mapping[str, WorkerClient], kind: tuple[str, str], role: str) -> list[str]:
    return sorted(name for name, each in clients.items() if each.status.role == role and _kind(each) == kind)
