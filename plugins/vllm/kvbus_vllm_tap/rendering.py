"""Serves vLLM's render routes for chat, Responses and Messages when vLLM has them off.

They give a request's token ids and its media's hashes, as the real route's handler would make them, and nothing
else. Their paths are under /v1, so --api-key guards them.
"""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from kvbus_vllm_tap.common.errors import report_off
from kvbus_vllm_tap.rules import check_release

_Render = Callable[[Any, Any], Awaitable[Any]]
"""Takes the real route's handler and a request, and returns the engine's input or vLLM's ErrorResponse."""


def add_routes_at_start(factories: Any) -> None:
    register = factories.register_scale_out_api_routers

    @functools.wraps(register)
    def register_with_rendering(app: Any, *args: Any, **kwargs: Any) -> Any:
        # Ours go first, as some releases put a refusal at each of these paths.
        try:
            check_release(sys.modules["vllm"].__version__)
            if not _has_own_routes(app.state.args, *args, **kwargs):
                app.include_router(_router())
        except Exception as error:
            report_off(error, part="tap's rendering")
        return register(app, *args, **kwargs)

    factories.register_scale_out_api_routers = register_with_rendering


def _has_own_routes(flags: Any, supported_tasks: tuple[str, ...]) -> bool:
    return bool("render" in supported_tasks or flags.tokens_only or flags.enable_scale_out)


def _router() -> Any:
    from fastapi import APIRouter, Depends, Request
    from fastapi.responses import JSONResponse
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.serve.engine.protocol import ErrorResponse
    from vllm.entrypoints.serve.utils.api_utils import validate_json_request
    from vllm.renderers.inputs.preprocess import extract_prompt_components

    router = APIRouter(dependencies=[Depends(validate_json_request)], include_in_schema=False)

    def add(path: str, request_type: type, handler_name: str, render: _Render) -> None:
        async def route(request: Any, raw_request: Request) -> JSONResponse:
            if (handler := getattr(raw_request.app.state, handler_name, None)) is None:
                raise NotImplementedError("The model does not support this API")  # vLLM answers 501
            result = await render(handler, request)
            if isinstance(result, ErrorResponse):
                return JSONResponse(result.model_dump(), result.error.code)
            ids = extract_prompt_components(handler.model_config, result).token_ids
            return JSONResponse({"token_ids": list(ids or ()), "features": _media_of(result)})

        route.__annotations__["request"] = request_type  # FastAPI parses the body as this
        router.add_api_route(f"{path}/render", route, methods=["POST"])

    add("/v1/chat/completions", ChatCompletionRequest, "openai_serving_chat", _render_chat)
    add("/v1/responses", ResponsesRequest, "openai_serving_responses", _render_responses)
    add("/v1/messages", AnthropicMessagesRequest, "anthropic_serving_messages", _render_messages)
    return router


async def _render_chat(handler: Any, request: Any) -> Any:
    if refusal := await handler._check_model(request):
        return refusal
    # The usual cache of media mirrors the engine core's, and must not hold what the core is never sent.
    result = await handler.online_renderer.render_chat(request, skip_mm_cache=True)
    return result[1][0] if isinstance(result, tuple) else result


async def _render_responses(handler: Any, request: Any) -> Any:
    if request.previous_response_id is not None:  # its tokens would reveal a stored conversation
        return handler.create_error_response("A request with previous_response_id cannot be rendered.")
    if refusal := await handler._check_model(request):
        return refusal
    result = await handler._render_resolved_response_inputs(request, None, skip_mm_cache=True)
    return getattr(result, "engine_input", result)


async def _render_messages(handler: Any, request: Any) -> Any:
    """Run the real route's method as far as the chat that it makes, since each release has more rules there."""
    try:
        return await type(handler).create_messages(_StopsAtChat(handler), request)
    except _Converted as converted:
        return await _render_chat(handler, converted.chat)


class _Converted(Exception):
    def __init__(self, chat: Any) -> None:
        self.chat = chat


class _StopsAtChat:
    """Acts as the handler of Messages until it is asked to serve the converted request."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    async def create_chat_completion(self, chat: Any, *_: Any, **__: Any) -> None:
        raise _Converted(chat)


def _media_of(engine_input: Any) -> dict[str, Any] | None:
    """The part of vLLM's own `features` that has no tensors."""
    if engine_input.get("type") != "multimodal":
        return None
    places = {
        kind: [{"offset": place.offset, "length": place.length} for place in of_kind]
        for kind, of_kind in engine_input["mm_placeholders"].items()
    }
    return {"mm_hashes": engine_input["mm_hashes"], "mm_placeholders": places}
