"""Findings about one prompt: how far it matches, and where a router's tokens differ from the engine's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.terms import LIVE
from kvbus.base.text import read_text
from kvbus.consumer.view import View
from kvbus.http.errors import InvalidRequest
from kvbus.plugin import Body, Prompt
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.requests import WorkerClient
from kvbus.tools.doctor.workers import models_of
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer.saved_requests import CannotTokenize, possible_prompts

_SUBJECT = "the prompt"
_USE_ENGINE_TOKENS = "give `match` the engine's own token ids, with its chat template, start token and tools"


def read_request(path: Path) -> Body:
    try:
        body = msgspec.json.decode(read_text(path))
    except (ValueError, RecursionError) as error:  # it gives the place of the fault, and quotes nothing
        raise KvbusError(f"{path}: is not a request ({error}); correct its JSON") from None
    if not isinstance(body, dict) or body.keys().isdisjoint(("messages", "prompt", "input")):
        raise KvbusError(
            f"{path}: is not a request; give one JSON object, with `messages`, `prompt` or `input`"
        )
    return body


async def about_prompt(
    view: View, clients: Mapping[str, WorkerClient], model: str | None, prompt: Prompt, request: Body | None
) -> list[Finding]:
    """Explain the prompt on the workers of `model`, or on those of every model if that is None."""
    findings = []
    live = {name: client for name, client in clients.items() if client.status.state == LIVE}
    if (
        request
        and live
        and not (live := {name: each for name, each in live.items() if _serves(each, request)})
    ):
        text = "no live worker has the model and adapter that the request names, so a router would refuse it"
        return [Finding("fault", _SUBJECT, "wrong_model", text, "correct its `model`, or load the adapter")]
    for served_model in sorted({client.status.model for client in live.values()}):
        names = [name for name, client in live.items() if client.status.model == served_model]
        if model and model not in models_of(live[name].status for name in names):
            continue
        asked = prompt
        if request:
            client = live[next((name for name in names if live[name].http.url), names[0])]
            try:
                theirs = await _prompt_of(request, client, view, prompt)
            except KvbusError as error:
                findings.append(Finding.from_message("fault", _SUBJECT, "cannot_tokenize", error))
                continue
            if prompt.tokens:
                findings.append(compare(prompt.tokens, theirs.tokens, client.status.block_size))
            asked = replace(theirs, tokens=prompt.tokens or theirs.tokens)
        findings += _explain(view, names, served_model, asked)
    return findings


def _serves(client: WorkerClient, request: Body) -> bool:
    try:
        body = RequestBody.from_json(request, client.worker)
    except InvalidRequest as error:
        raise KvbusError(f"--request: {error}") from None
    return client.worker.serves(body.model) and body.can_be_sent_to(client.worker)


async def _prompt_of(request: Body, client: WorkerClient, view: View, given: Prompt) -> Prompt:
    """The prompt that a router would look up for this request. A scope that the user has `given` comes first."""
    worker = client.worker
    try:
        found = await possible_prompts(request, worker, client.http)
    except CannotTokenize as error:
        raise KvbusError(
            f"the request cannot be tokenized, as {error}; check it, or give --tokens alone"
        ) from None
    prompts = [
        Prompt(each.tokens, given.adapter or each.adapter, given.salt or each.salt, given.media or each.media)
        for each in found
    ]

    def evidence(prompt: Prompt) -> tuple[int, bool]:
        matches = view.match(prompt.tokens, worker.model, prompt.adapter, prompt.salt, prompt.media)
        return max(matches.values(), default=0), list(prompt.tokens) == list(given.tokens)

    # A router learns from responses whether the engine adds start tokens. Here the caches have to show it.
    try:
        return max(prompts, key=evidence)
    except ValueError as error:
        raise KvbusError(str(error)) from None


def compare(ours: Sequence[int], theirs: Sequence[int], block_size: int) -> Finding:
    if list(ours) == list(theirs):
        return Finding(
            "ok", _SUBJECT, "tokens", f"the engine makes the same {len(ours)} tokens of the request"
        )
    shorter = min(len(ours), len(theirs))
    at = next((n for n in range(shorter) if ours[n] != theirs[n]), shorter)
    block = f", in block {at // block_size}" if block_size else ""
    text = f"your {len(ours)} tokens and the engine's {len(theirs)} first differ at token {at}{block}"
    return Finding("fault", _SUBJECT, "prompt_differs", text, _USE_ENGINE_TOKENS)


def _explain(view: View, names: Sequence[str], served_model: str, prompt: Prompt) -> Iterator[Finding]:
    try:
        explained = view.explain(prompt.tokens, served_model, prompt.adapter, prompt.salt, prompt.media)
    except ValueError as error:
        raise KvbusError(str(error)) from None
    mine = {name: explained[name] for name in names if name in explained}
    for name, one in mine.items():
        text = f"{name} matches {one.tokens} of {len(prompt.tokens)} tokens ({one.accuracy}): {one.reason}"
        yield Finding("ok", _SUBJECT, "explain", text)
    if not any(one.tokens for one in mine.values()):
        fix = f"if it has been served, check --adapter and --salt, and {_USE_ENGINE_TOKENS}; --request compares them"
        yield Finding(
            "warning", _SUBJECT, "nothing_matches", f"no worker of {served_model} holds any of it", fix
        )
