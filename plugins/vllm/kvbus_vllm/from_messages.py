"""The chat that vLLM makes of a request to Anthropic's Messages API."""

from typing import Any

from kvbus.plugin import Body, as_chat
from kvbus_vllm.options import Options

BILLING_LINE = "x-anthropic-billing-header"  # Claude Code starts with one, which changes with each request


def chat_of(body: Body, options: Options, *, system_first: bool) -> Body | None:
    """With `system_first`, the system's turns are moved to the start, as for a template that wants them there."""
    system = _system_text(body.get("system"))
    turns = []
    for turn in body["messages"]:
        if turn["role"] != "system":
            turns.append(turn)
        elif system_first:
            system += _system_text(turn["content"])
        elif text := _system_text(turn["content"]):
            turns.append({"role": "system", "content": text})
    chat = as_chat({**body, "system": system, "messages": turns, "tools": _tools(body)}, api="messages")
    if chat and turns_thinking_off(body, options):
        chat = {**chat, "reasoning_effort": "none"}
    if chat and options.older_than(34):
        chat = {**chat, "messages": [part for turn in chat["messages"] for part in _references_apart(turn)]}
    return chat


def has_system_turns(body: Body) -> bool:
    return any(turn["role"] == "system" and _system_text(turn["content"]) for turn in body["messages"])


def turns_thinking_off(body: Body, options: Options) -> bool:
    kind = (body.get("thinking") or {}).get("type")
    return kind in ("disabled", "between_tools") and not options.older_than(31)


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [block.get("text") or "" for block in content or ()]
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _tools(body: Body) -> list[Body]:
    """A template sees one list, so the turns' additions and removals are applied to it."""
    blocks = (
        block for turn in body["messages"] if isinstance(turn["content"], list) for block in turn["content"]
    )
    changes = [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    if not changes:
        return list(body.get("tools") or ())
    tools = {tool["name"]: tool for tool in body.get("tools") or ()}
    is_removed = {}
    for change in changes:
        if tool := change["tool"].get("definition"):
            tools[tool["name"]] = tool
        else:
            tool = tools[change["tool"]["name"]]
            if change["type"] == "tool_addition":
                tools[tool["name"]] = tool | {"defer_loading": None}
        is_removed[tool["name"]] = change["type"] == "tool_removal"
    return [tool for name, tool in tools.items() if not is_removed.get(name)]


def _references_apart(turn: Body) -> list[Body]:
    """Older releases give a result's text first, and then the tools that it refers to in a turn of their own."""
    if turn["role"] != "tool" or isinstance(parts := turn["content"], str):
        return [turn]
    text = "".join(part.get("text", "") for part in parts)
    return [{**turn, "content": text}, {**turn, "content": [part for part in parts if "text" not in part]}]
