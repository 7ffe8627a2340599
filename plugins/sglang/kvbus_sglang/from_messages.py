"""The chat that SGLang makes of a request to Anthropic's Messages API."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from kvbus.plugin import Body, as_chat, release_for
from kvbus_sglang.releases import release_of


def chat_of(body: Body) -> Body | None:
    """The system's turns stay in place here. `with_system_first` is for a template that does not allow that."""
    turns = [part for turn in _uncleared(body["messages"]) for part in _in_order(turn)]
    chat = as_chat({**body, "messages": turns}, api="messages", separator="\n", join_results=False)
    if not chat:
        return None
    more: dict[str, Any] = {
        "messages": [part for turn in chat["messages"] for part in _references_apart(turn)]
    }
    if tools := chat.get("tools"):
        more["tools"] = [_tool(each["function"]) for each in tools]
    if isinstance(thinking := body.get("thinking"), dict):
        more["thinking"] = {"type": "disabled" if thinking.get("type") == "disabled" else "enabled"}
    if effort := chat.get("reasoning_effort"):
        # As a field of chat it would also turn thinking on, which it does not here. Chat calls the highest "max".
        more["reasoning_effort"] = None
        more["chat_template_kwargs"] = {"reasoning_effort": "max" if effort == "xhigh" else effort}
    return {**chat, **more}


def with_system_first(asked: Body, *, request: Body) -> Body:
    """Join the system's turns at the start into one, and put each later one in the turn before it, in tags."""
    turns = asked["messages"]
    if (release_of(release_for(request)) or (1, 0, 1)) < (
        1,
        0,
        1,
    ):  # older releases move them all to the start
        turns = sorted(turns, key=lambda turn: turn["role"] != "system")
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    texts = [_trimmed(turn) for turn in leading]
    if request.get("system") and leading:  # that one is not trimmed
        texts[0] = leading[0]["content"]
    messages = [{"role": "system", "content": "\n".join(filter(None, texts))}] if any(texts) else []
    for turn in turns[len(leading) :]:
        if turn["role"] != "system":
            messages.append(turn)
        elif text := _trimmed(turn):
            _attach(f"<system>{text}</system>", messages)
    return {**asked, "messages": messages}


def _attach(note: str, messages: list[Any]) -> None:
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(content := messages[-1]["content"], list):
        messages[-1] = messages[-1] | {"content": [*content, {"type": "text", "text": note}]}
    else:
        messages[-1] = messages[-1] | {"content": f"{content}\n\n{note}" if content else note}


def _trimmed(turn: Body) -> str:
    content = turn.get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return "\n".join(filter(None, map(str.strip, texts)))


def _uncleared(turns: list[Body]) -> list[Body]:
    """A system's turn may ask to be left out once the user has spoken again."""
    last_of_user = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return [t for at, t in enumerate(turns) if at > last_of_user or t.get("clear_at") != "next_user_message"]


def _in_order(turn: Body) -> Iterator[Body]:
    """`as_chat` puts a turn's results before its text, so text that comes first needs a turn of its own."""
    if isinstance(turn["content"], str):
        yield turn
    elif turn["role"] != "user":
        yield {**turn, "content": _with_searches_as_text(turn["content"])}
    else:
        blocks = _with_searches_as_text(turn["content"])
        for _, run in groupby(blocks, key=lambda block: block["type"] == "tool_result"):
            yield {**turn, "content": list(run)}


def _with_searches_as_text(blocks: list[Body]) -> list[Body]:
    def converted(block: Body) -> Body:
        if block["type"] == "search_result":
            return {"type": "text", "text": _search_text(block)}
        if block["type"] == "tool_result" and isinstance(block.get("content"), list):
            return {**block, "content": _with_searches_as_text(block["content"])}
        return block

    return [converted(block) for block in blocks]


def _search_text(result: Body) -> str:
    source = result.get("source")
    content = result.get("content") or ""
    if isinstance(source, dict):
        source = source.get("url") or source.get("text")
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if part.get("text"))
    labelled = {"Title": result.get("title"), "Source": source, "Content": content}
    return "\n".join(f"{label}: {text}" for label, text in labelled.items() if text)


def _references_apart(turn: Body) -> Iterator[Body]:
    """In a tool's result, each run of references to tools is a turn of its own."""
    if turn["role"] != "tool" or isinstance(turn["content"], str):
        yield turn
        return
    for _, run in groupby(turn["content"], key=lambda part: part["type"] == "tool_reference"):
        first, *rest = run
        yield {**turn, "content": first["text"] if "text" in first and not rest else [first, *rest]}


def _tool(function: Body) -> Body:
    """Templates print a tool as it is, so its defaults and the order of its keys matter."""
    rest = {key: value for key, value in function.items() if key != "defer_loading"}
    tool = {"type": "function", "function": rest | {"strict": function.get("strict", False)}}
    return {**tool, "defer_loading": function["defer_loading"]} if "defer_loading" in function else tool
