"""Sends a prompt through a prefill worker and a decode worker, as the router would."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from multidict import CIMultiDict

from kvbus.base.errors import KvbusError
from kvbus.http.client.exchange import NoResponse
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.requests import COMPLETIONS, TIMEOUT, WorkerClient, new_tokens
from kvbus.upstream.client import read_whole
from kvbus.upstream.engine_http import explain
from kvbus.upstream.hand_off import HandOffExchange, PrefillAnswered, PrefillLeg
from kvbus.upstream.parsing import Bytes
from kvbus.upstream.plugin_calls import hand_off_for
from kvbus.upstream.splitting import pairings

_PROMPT_TOKENS, _OUTPUT_TOKENS = 136, 2
_CHECK_TRANSFER = (
    "check that both engines have their KV transfer on and can reach each other "
    "(docs/guides/disaggregation.md)"
)


@dataclass(frozen=True, kw_only=True)
class _PairedClient(WorkerClient):
    """A prefill worker that cannot finish a request without a decode worker."""

    partner: WorkerClient

    async def cached_tokens(self, tokens: Sequence[int]) -> int | None:
        result = await _exchange(self, self.partner, tokens)
        return self.cached_tokens_in(result.prefill_answer, self.completion(tokens))


def clients_to_probe(clients: Mapping[str, WorkerClient]) -> dict[str, WorkerClient]:
    """The clients with which each worker's cache can be probed. A worker that needs a partner may have none."""
    usable = {}
    for name, client in clients.items():
        hand_off = hand_off_for(client.worker)
        if not hand_off or hand_off.decodes_alone(COMPLETIONS, client.completion(()).fields):
            usable[name] = client
        elif client.worker.role == "prefill" and (partners := _partners(client, clients)):
            usable[name] = _PairedClient(**vars(client), partner=partners[0])
    return usable


async def try_hand_offs(clients: Mapping[str, WorkerClient]) -> list[Finding]:
    """Try one hand-off for each pair, with as few pairs as take in every prefill and decode worker."""
    findings = []
    names = {client.worker: name for name, client in sorted(clients.items())}
    prefill, decode = ([worker for worker in names if worker.role == role] for role in ("prefill", "decode"))
    unpaired = dict.fromkeys(prefill + decode)
    for alike, partners in pairings(prefill, decode):
        for worker, partner in islice(zip(cycle(alike), cycle(partners)), max(len(alike), len(partners))):
            findings.append(await _try_hand_off(names[worker], names[partner], clients))
            unpaired.pop(worker, None)
            unpaired.pop(partner, None)
    for worker in unpaired:
        other = "decode" if worker.role == "prefill" else "prefill"
        text = f"no live {other} worker has its model, engine and release, so no hand-off was tried"
        fix = f"give the doctor a worker with `role={other}` too"
        findings.append(Finding("warning", names[worker], "no_partner", text, fix))
    return findings


async def _try_hand_off(name: str, partner: str, clients: Mapping[str, WorkerClient]) -> Finding:
    try:
        result = await _exchange(clients[name], clients[partner], new_tokens(_PROMPT_TOKENS))
    except KvbusError as error:
        cause = str(error).partition("; ")[0]
        return Finding("fault", name, "hand_off", f"a hand-off to {partner} failed: {cause}", _CHECK_TRANSFER)
    if not result.was_decoded:
        text = "its prefill was already the whole answer, so nothing was handed off"
        return Finding("warning", name, "hand_off", text, "probe again")
    return Finding(
        "ok", name, "hand_off", f"it prefilled {_PROMPT_TOKENS} new tokens, and {partner} decoded them"
    )


class _Result(NamedTuple):
    prefill_answer: Bytes
    was_decoded: bool  # False if the prefill left nothing to decode


async def _exchange(prefill: WorkerClient, decode: WorkerClient, tokens: Sequence[int]) -> _Result:
    prefill.check_url()
    decode.check_url()
    if not hand_off_for(prefill.worker):
        raise KvbusError(f"the {prefill.worker.engine} plugin is not installed here, or knows no hand-off")
    answer: asyncio.Future[Bytes] = asyncio.get_running_loop().create_future()
    leg = PrefillLeg(
        prefill.worker, _headers(prefill), on_end=lambda _, body, advice: answer.set_result(body)
    )
    hand_off = HandOffExchange(
        client=prefill.http.client,
        body=prefill.completion(tokens, _OUTPUT_TOKENS),
        target=COMPLETIONS,
        prefill=leg,
        decode_worker=decode.worker,
        decode_headers=_headers(decode),
        timeout=TIMEOUT,
    )
    try:
        async with hand_off.run() as exchange:
            status, _ = await read_whole(exchange)
    except PrefillAnswered as last:
        prefill.http.check_status(prefill.http.url + COMPLETIONS, last.status)
        return _Result(answer.result(), was_decoded=False)
    except NoResponse as failure:
        raise explain((prefill if leg.ends_request else decode).http.url, failure) from None
    decode.http.check_status(decode.http.url + COMPLETIONS, status)
    if leg.why_unused == "may_read_late":
        raise KvbusError("the prefill took over half of its lease")
    if leg.why_unused:
        raise KvbusError("the prefill worker's answer has no hand-off in it")
    return _Result(await answer, was_decoded=True)


def _headers(client: WorkerClient) -> CIMultiDict[str]:
    headers = {**client.worker.headers, "Content-Type": "application/json"}
    return client.http.client.client_headers(client.http.url, headers)


def _partners(prefill: WorkerClient, clients: Mapping[str, WorkerClient]) -> list[WorkerClient]:
    decode = {
        client.worker: client for _, client in sorted(clients.items()) if client.worker.role == "decode"
    }
    return [decode[worker] for _, partners in pairings([prefill.worker], decode) for worker in partners]
