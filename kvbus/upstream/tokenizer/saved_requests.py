"""Tokenizes a request that a user has saved in a file, in the way that the router would."""

import asyncio

from kvbus.base.errors import KvbusError
from kvbus.http.errors import RequestError
from kvbus.plugin import Body, Prompt
from kvbus.upstream.engine_http import EngineHttp, explaining_failure
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer.asking import NoTokens
from kvbus.upstream.tokenizer.tokenizer import Tokenizer
from kvbus.upstream.worker import EngineWorker

_TIMEOUT = 30.0


class CannotTokenize(KvbusError):
    """The engine will not tokenize this request, however often it is asked. The message is only the cause."""


async def possible_prompts(request: Body, worker: EngineWorker, http: EngineHttp) -> list[Prompt]:
    """The prompts that the worker may make of the request, as in `Tokenizer.possible_tokens`.

    Raises:
        CannotTokenize: The request is at fault, or the engine has no route for it.
        KvbusError: The engine cannot be asked now.
    """
    with explaining_failure(http.url):
        try:
            body = RequestBody.from_json(request, worker)
            async with asyncio.timeout(_TIMEOUT):
                found = await Tokenizer(http.client).possible_tokens(body, worker)
            adapter = body.adapter_on(worker)
        except RequestError as error:
            raise CannotTokenize(str(error).partition("; ")[0]) from None
        except NoTokens as error:
            if error.failure and http.url:
                raise error.failure from None
            if error.reason == "failed" and error.status and not error.is_refusal:
                http.check_status(http.url, error.status)
            raise CannotTokenize(_cause(error)) from None
    return [Prompt(list(each.ids), adapter, body.salt, each.media) for each in found]


def _cause(error: NoTokens) -> str:
    if error.failure:
        return "the worker has no `url` at which to tokenize it"
    if error.reason == "batch":
        return "it does not hold exactly one prompt"
    if error.reason == "no_route":
        return "the engine has no route that tokenizes such a request"
    return (
        "the engine gives no token ids for it"
        if error.status == 200
        else f"the engine answers with status {error.status}"
    )
