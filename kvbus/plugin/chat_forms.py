"""Turns a Responses or Messages request into the chat that an engine would make of it.

Engines serve both APIs by way of chat, but their tokenize routes take only chat.
"""

import json
from typing import Any

from kvbus.plugin.dialect import ApiBody, Body, api_of

_Json = dict[str, Any]

_SAME_IN_CHAT = (
    "model",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "parallel_tool_calls",
)


def as_chat(
    body: Body, *, api: str | None = None, separator: str = "", join_results: bool = True
) -> Body | None:
    """Return a chat with the prompt of `body`, or None if it has no such form. A chat is returned as it is.

    Earlier reasoning is put in each message's `reasoning_content`. Engines differ in details, which a dialect
    can choose with the arguments, or mend in the result.

    Args:
        body: A request's body, as the router gave it to the dialect.
        api: The name of its API, if `body` is a copy and `api_of` cannot tell.
        separator: What joins the blocks of a Messages request's `system`, and those of its thinking.
        join_results: Whether a tool's result in a Messages request becomes one text, after any references to
            tools, with its images in a user's message after it. Otherwise it keeps its parts.
    """
    try:
        match api or api_of(body):
            case "chat":
                return body
            case "responses":
                chat = _from_responses(body)
            case "messages":
                chat = _from_messages(body, separator, join_results)
            case _:
                return None
    except (LookupError, TypeError, AttributeError):  # the engine will tell the client what is wrong
        return None
    chat |= {key: body.get(key) for key in _SAME_IN_CHAT if key not in chat}
    return ApiBody("chat", {key: value for key, value in chat.items() if value is not None})


def custom_tool_as_function(tool: Body, *, about_input: str, about_grammar: str = "") -> Body:
    """Return a Responses tool that takes free text as a function whose one argument is `input`.

    Args:
        tool: A tool of the type "custom".
        about_input: The description of that argument.
        about_grammar: What to add to the tool's description if it has a grammar, with {syntax} and {definition}.
    """
    description = tool.get("description")
    if about_grammar and (form := tool.get("format") or {}).get("type") == "grammar":
        grammar = about_grammar.format(syntax=form["syntax"], definition=form["definition"])
        description = f"{description}\n\n{grammar}" if description else grammar
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": about_input}},
        "required": ["input"],
        "additionalProperties": False,
    }
    return {"type": "function", "name": tool["name"], "description": description, "parameters": parameters}


def _from_responses(body: Body) -> _Json:
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    given = body["input"]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _add_to_turn(messages, _message_of_item(item))
    choice = body.get("tool_choice")
    tools = [
        _tool(tool, tool.get("parameters")) for tool in body.get("tools") or () if tool["type"] == "function"
    ]
    return {
        "messages": messages,
        "tools": tools or None,
        "tool_choice": (_named(choice["name"]) if isinstance(choice, dict) else choice) if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }


def _message_of_item(item: _Json) -> _Json:
    kind = item.get("type") or "message"
    if kind == "function_call":
        return {"role": "assistant", "tool_calls": [_call(item["call_id"], item["name"], item["arguments"])]}
    if kind == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
        return {"role": "assistant", "tool_calls": [_call(item["call_id"], item["name"], arguments)]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
    if kind == "reasoning":
        texts = [part["text"] for part in item.get("content") or item.get("summary") or ()]
        return {"role": "assistant", "reasoning_content": "\n".join(texts)}
    content = _content(item["content"])
    return {"role": item["role"], "content": _plain(content) if item["role"] == "assistant" else content}


def _add_to_turn(messages: list[_Json], message: _Json) -> None:
    """Responses has an item each for an assistant's reasoning, text and calls. In chat they are one message."""
    last = messages[-1] if messages else {}
    if not last.get("role") == message["role"] == "assistant":
        messages.append(message)
    elif "tool_calls" in message:
        last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
    elif last.keys() & message.keys() == {"role"}:
        last |= message
    else:
        messages.append(message)


def _content(given: Any) -> Any:
    def part_of(part: _Json) -> _Json:
        if part["type"] == "input_image":
            return {"type": "image_url", "image_url": {"url": part["image_url"]}}
        return _text(part["text"]) if part["type"] in ("input_text", "output_text") else part

    return given if isinstance(given, str) else [part_of(part) for part in given]


def _from_messages(body: Body, separator: str, join_results: bool) -> _Json:
    system = separator.join(block["text"] for block in _blocks(body.get("system")) if block.get("text"))
    messages = [{"role": "system", "content": system}] if system else []
    for turn in body["messages"]:
        messages += _messages_of_turn(turn, separator, join_results)
    # The tools with no schema are those that Anthropic's own servers run.
    tools = [
        _tool(tool, _as_object(tool["input_schema"]))
        for tool in body.get("tools") or ()
        if "input_schema" in tool
    ]
    chat = {"messages": messages, "reasoning_effort": (body.get("output_config") or {}).get("effort")}
    if tools and (choice := body.get("tool_choice")):
        kind = choice["type"]
        chat["tool_choice"] = (
            _named(choice["name"]) if kind == "tool" else "required" if kind == "any" else kind
        )
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return chat | {"tools": tools or None}


def _messages_of_turn(turn: _Json, separator: str, join_results: bool) -> list[_Json]:
    if isinstance(turn["content"], str):
        return [{"role": turn["role"], "content": turn["content"]}]
    blocks, message = turn["content"], {"role": turn["role"]}
    results = [
        each for block in blocks if block["type"] == "tool_result" for each in _result(block, join_results)
    ]
    if parts := _parts(blocks):
        message["content"] = _plain(parts)
    if thoughts := [block["thinking"] for block in blocks if block["type"] == "thinking"]:
        message["reasoning_content"] = separator.join(thoughts)
    if uses := [block for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = [
            _call(use["id"], use["name"], json.dumps(use.get("input") or {})) for use in uses
        ]
    return [*results, message] if len(message) > 1 or turn["role"] != "user" else results


def _result(block: _Json, join: bool) -> list[_Json]:
    message = {"role": "tool", "tool_call_id": block["tool_use_id"]}
    blocks = _blocks(block.get("content"))
    parts = [part for each in blocks for part in _reference(each) or _parts([each])]
    if not join:
        return [message | {"content": _plain(parts) if parts else ""}]
    images = [part for part in parts if part["type"] == "image_url"]
    text = "\n".join(each["text"] for each in blocks if each["type"] == "text")
    references = [part for part in parts if part["type"] == "tool_reference"]
    content = [*references, *_parts([_text(text)])] if references else text
    return [message | {"content": content}, *([{"role": "user", "content": images}] if images else [])]


def _reference(block: _Json) -> list[_Json]:
    name = block["type"] == "tool_reference" and (block.get("tool_name") or block.get("name"))
    return [{"type": "tool_reference", "name": name}] if name else []


def _blocks(given: Any) -> Any:
    return [_text(given)] if isinstance(given, str) else given or []


def _parts(blocks: list[_Json]) -> list[_Json]:
    parts = []
    for block in blocks:
        if block["type"] == "text" and block["text"]:
            parts.append(_text(block["text"]))
        elif block["type"] == "image":
            source = block["source"]
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def _plain(content: Any) -> Any:
    """Content that is one part of text, as a string."""
    is_one_text = isinstance(content, list) and len(content) == 1 and content[0]["type"] == "text"
    return content[0]["text"] if is_one_text else content


def _as_object(schema: _Json) -> _Json:
    return schema if "type" in schema else schema | {"type": "object"}


def _text(text: str) -> _Json:
    return {"type": "text", "text": text}


def _call(call_id: str, name: str, arguments: str) -> _Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _named(name: str) -> _Json:
    return {"type": "function", "function": {"name": name}}


def _tool(tool: _Json, parameters: Any) -> _Json:
    function = {key: tool.get(key) for key in ("name", "description")} | {
        "parameters": parameters,
        "strict": tool.get("strict"),
        "defer_loading": tool.get("defer_loading"),
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
