"""Adds render routes for chat, Responses and Messages to SGLang's HTTP server. --api-key guards them like the rest.

Each runs the conversion of the real route, and gives the token ids where that would schedule the request. An image
stays one placeholder, as in /tokenize.
"""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from kvbus_sglang.releases import release_of
from kvbus_sglang.tap.common.errors import TapError, report_off
from kvbus_sglang.tap.common.imports import when_imported

_TESTED_RELEASES = ((1, 0, 1),)

_Prompt = str | list[int]
_Convert = Callable[[Any, Any, Any], _Prompt]
"""Takes the real route's handler, a request and its HTTP request. Raises ValueError for one that it refuses."""


def install(version: str) -> None:
    def add_routes(http_server: Any) -> None:
        try:
            if release_of(version) not in _TESTED_RELEASES:
                raise TapError(f"it does not know SGLang {version}")
            _add_routes(http_server)
        except Exception as error:
            report_off(error, part="tap's rendering")

    when_imported("sglang.srt.entrypoints.http_server", add_routes)


def _add_routes(server: Any) -> None:
    def add(path: str, request_type: type, handler_name: str, convert: _Convert) -> None:
        async def route(request: Any, raw_request: Any) -> Any:
            state = raw_request.app.state
            if (handler := getattr(state, handler_name, None)) is None:
                raise server.HTTPException(501, "This server does not have that API.")
            try:
                # In a thread, so that a long prompt does not hold up the responses that are being streamed.
                prompt = await asyncio.to_thread(convert, handler, request, raw_request)
                ids = await _token_ids(state.openai_serving_chat.tokenizer_manager, prompt)
            except ValueError as error:
                raise server.HTTPException(400, str(error)) from None
            return server.ORJSONResponse({"token_ids": ids})

        route.__annotations__.update(request=request_type, raw_request=server.Request)  # FastAPI reads these
        server.app.add_api_route(
            f"{path}/render",
            route,
            methods=["POST"],
            dependencies=[server.Depends(server.validate_json_request)],
            include_in_schema=False,
        )

    add("/v1/chat/completions", server.ChatCompletionRequest, "openai_serving_chat", _prompt_of_chat)
    add("/v1/responses", server.ResponsesRequest, "openai_serving_responses", _prompt_of_responses)
    add("/v1/messages", server.AnthropicMessagesRequest, "anthropic_serving", _prompt_of_messages)


async def _token_ids(tokenizer_manager: Any, prompt: _Prompt) -> list[int]:
    """For most multimodal models the conversion gives text, to which the tokenizer may add a start token."""
    return list((await tokenizer_manager._tokenize_texts(prompt))[0] if isinstance(prompt, str) else prompt)


def _prompt_of_chat(handler: Any, request: Any, raw_request: Any) -> _Prompt:
    if refusal := handler._validate_request(request):
        raise ValueError(refusal)
    converted, _ = handler._convert_to_internal_request(request, raw_request)
    prompt: _Prompt = converted.text if converted.input_ids is None else converted.input_ids
    return prompt


def _prompt_of_messages(handler: Any, request: Any, raw_request: Any) -> _Prompt:
    chat = handler._convert_to_chat_completion_request(request)
    return _prompt_of_chat(handler.openai_serving_chat, chat, raw_request)


def _prompt_of_responses(handler: Any, request: Any, _raw_request: Any) -> _Prompt:
    """One method converts, stores and schedules. So it is run on a copy of the handler that stops at the prompt."""
    if request.previous_response_id is not None:  # its tokens would reveal a stored conversation
        raise ValueError("A request with previous_response_id cannot be rendered.")

    async def make_and_stop(*args: Any, **kwargs: Any) -> None:
        raise _Made(await handler._make_request(*args, **kwargs))

    def make_with_harmony_and_stop(*args: Any, **kwargs: Any) -> None:
        raise _Made(handler._make_request_with_harmony(*args, **kwargs))

    stopping = copy.copy(handler)
    stopping._make_request = make_and_stop
    stopping._make_request_with_harmony = make_with_harmony_and_stop
    try:
        refusal = asyncio.run(stopping.create_responses(request))
    except _Made as made:
        return made.prompt
    raise ValueError(refusal.body.decode())


class _Made(Exception):
    def __init__(self, result: tuple[Any, ...]) -> None:
        _messages, _request_prompts, engine_prompts, *_ = result
        self.prompt: _Prompt = engine_prompts[0]
