"""The chat that SGLang makes of a Responses request.

The sentences here are SGLang's own, as they become part of the prompt.
"""

from kvbus.plugin import Body, as_chat, custom_tool_as_function

_DEVELOPER_LABEL = "Developer instructions:\n"


def chat_of(body: Body) -> Body | None:
    """The system's turns stay in place here. `with_one_system_turn` is for a template that does not allow that."""
    given = body["input"]
    items = given if isinstance(given, str) else [_plain_item(item) for item in given]
    tools = [_from_custom(tool) if tool["type"] == "custom" else tool for tool in body.get("tools") or ()]
    chat = as_chat({**body, "input": items, "tools": tools}, api="responses")
    if not chat:
        return None
    more = {"messages": [_without_developer_role(turn) for turn in chat["messages"]]}
    if "tools" in chat:
        more["tools"] = [_tool(each["function"]) for each in chat["tools"]]
    return {**chat, **more}


def _from_custom(tool: Body) -> Body:
    return custom_tool_as_function(
        tool,
        about_input="The freeform text payload for this tool.",
        about_grammar="The payload must conform to this {syntax} grammar:\n{definition}",
    )


def _tool(function: Body) -> Body:
    """Templates print a tool as it is, so its defaults and the order of its keys matter."""
    given = {key: function.get(key) for key in ("name", "description", "parameters")}
    return {"type": "function", "function": given | {"strict": function.get("strict", False)}}


def _plain_item(item: Body) -> Body:
    if item.get("type") == "reasoning" and item.get("summary"):  # it is preferred to the whole text
        return {**item, "content": None}
    if isinstance(parts := item.get("output"), list) and all("text" in part for part in parts):
        return {**item, "output": "".join(part["text"] for part in parts)}
    return item


def _without_developer_role(turn: Body) -> Body:
    """Responses makes a developer's turn the system's, with a label before its first text."""
    if turn["role"] != "developer":
        return turn
    match turn["content"]:
        case str(text):
            return {"role": "system", "content": _DEVELOPER_LABEL + text}
        case [{"text": str(text)} as first, *rest]:
            return {"role": "system", "content": [{**first, "text": _DEVELOPER_LABEL + text}, *rest]}
    return turn


def with_one_system_turn(asked: Body) -> Body:
    texts, others = [], []
    for turn in asked["messages"]:
        if turn["role"] != "system":
            others.append(turn)
        elif isinstance(content := turn["content"], list):
            texts += [part["text"] for part in content if "text" in part]
        else:
            texts.append(content)
    return {**asked, "messages": [{"role": "system", "content": "\n\n".join(map(str, texts))}, *others]}
