"""The chat that vLLM makes of a Responses request.

The sentences here are vLLM's own, as they become part of the prompt.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from kvbus.plugin import Body, as_chat, custom_tool_as_function
from kvbus_vllm.options import Options

_SEARCH = "tool_search"
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search the available tools for."}},
    "required": ["query"],
}


def chat_of(body: Body, options: Options) -> Body | None:
    given = body["input"]
    items = given if isinstance(given, str) else [_plain_item(item, options) for item in given]
    tools = list(_functions(body.get("tools") or (), options))
    chat = as_chat({**body, "input": items, "tools": tools}, api="responses")
    if chat and isinstance(given, list) and given and _is_unfinished(given[-1]):
        return {**chat, "continue_final_message": True, "add_generation_prompt": False}
    return chat


def is_run_by_client(tool: Any) -> bool:
    """The server runs any other kind of tool itself, or leaves it out."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return kind in ("function", "custom", "namespace") or (
        kind == _SEARCH and tool.get("execution") == "client"
    )


def _is_unfinished(item: Body) -> bool:
    is_text = item.get("type", "message") in ("message", "reasoning")
    return is_text and item.get("status") in ("in_progress", "incomplete")


def _functions(tools: Iterable[Body], options: Options) -> Iterator[Body]:
    """The functions that the model is shown for these tools."""
    for tool in filter(is_run_by_client, tools):
        if tool["type"] == "function":
            yield tool
        elif tool["type"] == "namespace":
            members = (
                each for each in tool["tools"] if each["type"] == "function" or not options.older_than(36)
            )
            for function in _functions(members, options):
                yield {**function, "name": f"{tool['name']}__{function['name']}"}
        elif tool["type"] == "custom" and not options.older_than(32):
            yield _from_custom(tool, options)
        elif tool["type"] == _SEARCH and not options.older_than(35):
            yield {
                "type": "function",
                "name": _SEARCH,
                "description": tool.get("description") or _SEARCH_DESCRIPTION,
                "parameters": tool.get("parameters") or _SEARCH_PARAMETERS,
            }


def _from_custom(tool: Body, options: Options) -> Body:
    if options.older_than(36):
        return custom_tool_as_function(tool, about_input="The freeform text payload for this tool.")
    function = custom_tool_as_function(
        tool,
        about_input="The text payload for this tool.",
        about_grammar="The `input` argument must match this {syntax} grammar:\n{definition}",
    )
    return {**function, "defer_loading": tool.get("defer_loading")}


def _plain_item(item: Body, options: Options) -> Body:
    """The item as vLLM reads it, in a form that `as_chat` knows."""
    kind = item.get("type")
    has_flat_name = kind == "function_call" or (kind == "custom_tool_call" and not options.older_than(36))
    if has_flat_name and item.get("namespace"):
        return {**item, "name": f"{item['namespace']}__{item['name']}"}
    if kind == "tool_search_call":
        given = item.get("arguments") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return {"type": "function_call", "call_id": _id_of(item), "name": _SEARCH, "arguments": arguments}
    if kind == "tool_search_output":
        found = "\n".join(map(_as_line, _functions(item.get("tools") or (), options)))
        return {"type": "function_call_output", "call_id": _id_of(item), "output": found}
    if kind == "reasoning":  # of this and the next, only the first part is read
        return {"type": kind, "content": (item.get("content") or item.get("summary") or [])[:1]}
    if item.get("role") == "assistant" and isinstance(parts := item.get("content"), list):
        return {**item, "content": parts[0].get("text", "") if parts else ""}
    return item


def _id_of(item: Body) -> Any:
    return item.get("call_id") or item["id"]


def _as_line(function: Body) -> str:
    keys = ("name", "parameters", "type", "description")
    return json.dumps(
        {key: function[key] for key in keys if function.get(key) is not None}, ensure_ascii=False
    )
