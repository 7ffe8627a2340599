"""Requests of the shapes that agents send, a template that prints all of them, and kvbus's imitation of each."""

import json
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from harness.client import Body, fetch
from harness.traffic import MODEL
from kvbus.upstream.apis import APIS
from kvbus.upstream.tokenizer.routes import tokenize_call

_TEMPLATE = """\
effort: {{ reasoning_effort | default("unset") }}, thinking: {{ enable_thinking | default("unset") }}
{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{% for message in messages %}
{% if STRICT and message.role == "system" and not loop.first %}{{ raise_exception("system first") }}{% endif %}
[{{ message.role }}]{{ message.reasoning_content | default("", true) }}|
{% if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content or [] %}{{ part.type }}:{{ part.text or part.name }};{% endfor %}
{%- endif %}
{% for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""


def write_template(folder: Path, *, is_strict: bool) -> Path:
    """A strict one takes a system turn only at the start, and like some such templates refuses the effort "none"."""
    refusal = '{% if reasoning_effort == "none" %}{{ raise_exception("no such effort") }}{% endif %}'
    path = folder / f"{'strict' if is_strict else 'lenient'}.jinja"
    path.write_text(refusal * is_strict + _TEMPLATE.replace("STRICT", str(is_strict)))
    return path


def _turn(role: str, *content: Any) -> Body:
    return {"role": role, "content": content[0] if isinstance(content[0], str) else list(content)}


def _text(text: str, kind: str = "text") -> Body:
    return {"type": kind, "text": text}


def _result(*content: Any) -> Body:
    return {"type": "tool_result", "tool_use_id": "toolu_0123456789", "content": list(content)}


def _answer(*texts: str, status: str = "completed") -> Body:
    parts = [_text(text, "output_text") | {"annotations": []} for text in texts]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": status, "content": parts}


_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_ASK = _turn("user", "What is in the log?")
_NEXT = _turn("user", "Go on.")
_USE = _turn(
    "assistant", {"type": "tool_use", "id": "toolu_0123456789", "name": "read", "input": {"path": "é"}}
)
_READ = {"name": "read", "description": "Reads a file.", "input_schema": _SCHEMA}
_LATER = {"name": "find", "description": "Finds a file.", "input_schema": _SCHEMA, "defer_loading": True}
_REFERENCE = {"type": "tool_reference", "tool_name": "find"}
_SEARCH = {
    "type": "search_result",
    "title": "Logs",
    "source": "wiki",
    "content": [_text("One."), _text("Two.")],
}
_BILLING = _text("x-anthropic-billing-header: cch=1")
_CHANGES = (
    {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "find"}},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": _READ | {"name": "write"}}},
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
)
_MESSAGES = {
    "plain": {"messages": [_ASK]},
    "system turns": {
        "system": [_BILLING, _text("Be brief. ")],
        "messages": [
            _ASK,
            _turn("system", " 9 left. "),
            _USE,
            _turn("user", _result(_text("Empty."))),
            _turn("system", _text("8 left."), _text("Hurry.")),
            _turn("assistant", "Done."),
            _NEXT,
        ],
    },
    "a leading system turn": {"messages": [_turn("system", " First. "), _ASK]},
    "a cleared system turn": {
        "messages": [
            _ASK,
            _turn("system", "Once.") | {"clear_at": "next_user_message"},
            _turn("assistant", "No."),
            _NEXT,
        ]
    },
    "thinking disabled": {"messages": [_ASK], "thinking": {"type": "disabled"}},
    "thinking between tools": {"messages": [_ASK], "thinking": {"type": "between_tools"}},
    "thinking with an effort": {
        "messages": [_ASK],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "xhigh"},
    },
    "an effort": {"messages": [_ASK], "output_config": {"effort": "medium"}},
    "a deferred tool": {"messages": [_ASK], "tools": [_READ, _LATER]},
    "a reference to a tool": {
        "messages": [_ASK, _USE, _turn("user", _result(_text("Found:"), _REFERENCE))],
        "tools": [_READ, _LATER],
    },
    "changes of tools": {"messages": [_ASK, _turn("system", *_CHANGES)], "tools": [_READ, _LATER]},
    "search results": {
        "messages": [_turn("user", _SEARCH, _text("Why?")), _USE, _turn("user", _result(_SEARCH))]
    },
    "text before a result": {
        "messages": [
            _ASK,
            _USE,
            _turn("user", _text("Here."), _result(_text("a"), _text("b")), _text("Next.")),
        ]
    },
}

_FUNCTION = {"type": "function", "name": "read", "description": "Reads a file.", "parameters": _SCHEMA}
_CUSTOM = {"type": "custom", "name": "patch", "description": "Edits a file."}
_GRAMMAR = {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "{a}"'}}
_NAMESPACE = {"type": "namespace", "name": "disk", "description": "Files.", "tools": [_FUNCTION]}
_CALL = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "log"}'}
_OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "Empty."}
_THOUGHTS = [_text("One.", "reasoning_text"), _text("Two.", "reasoning_text")]
_REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [_text("Short.", "summary_text")],
    "content": _THOUGHTS,
}
_RESPONSES = {
    "plain": {"input": "What is in the log?"},
    "a developer's turn": {"input": [_turn("developer", "No jokes."), _ASK]},
    "an effort": {"input": [_ASK], "reasoning": {"effort": "minimal"}},
    "a deferred tool": {"input": [_ASK], "tools": [_FUNCTION | {"defer_loading": True}]},
    "a namespace": {
        "input": [_ASK, _CALL | {"namespace": "disk"}, _OUTPUT],
        "tools": [_FUNCTION, _NAMESPACE],
    },
    "custom tools": {"input": [_ASK], "tools": [_FUNCTION, _CUSTOM, _CUSTOM | _GRAMMAR | {"name": "draw"}]},
    "a custom tool in a namespace": {
        "input": [_ASK],
        "tools": [_NAMESPACE | {"tools": [_FUNCTION, _CUSTOM]}],
    },
    "a custom call": {
        "input": [
            _ASK,
            {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "é\n"},
            _OUTPUT | {"type": "custom_tool_call_output"},
        ],
        "tools": [_CUSTOM],
    },
    "a search for tools": {
        "input": [
            _ASK,
            {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "é"}},
            {"type": "tool_search_output", "call_id": "c1", "execution": "client", "tools": [_NAMESPACE]},
        ],
        "tools": [{"type": "tool_search", "execution": "client"}],
    },
    "an output in parts": {
        "input": [_ASK, _CALL, _OUTPUT | {"output": [_text("a", "input_text"), _text("b", "input_text")]}]
    },
    "several parts": {"input": [_ASK, _REASONING, _answer("Three.", "Four."), _NEXT]},
    "an unfinished answer": {"input": [_ASK, _answer("It has", status="in_progress")]},
}

SHAPES: dict[str, tuple[str, Body]] = {
    **{
        f"Messages: {name}": (
            "/v1/messages",
            {"model": MODEL, "max_tokens": 1, "system": "Be brief.", **fields},
        )
        for name, fields in _MESSAGES.items()
    },
    **{
        f"Responses: {name}": (
            "/v1/responses",
            {"model": MODEL, "max_output_tokens": 16, "store": False, "instructions": "Be brief.", **fields},
        )
        for name, fields in _RESPONSES.items()
    },
}


def imitations(
    engine: str, release: str, url: str, path: str, body: Body
) -> Iterator[tuple[tuple[str, ...], list[int]]]:
    """The tokens with each set of rewrites that the server's tokenize route accepts, the first guess first."""
    first = tokenize_call(engine, APIS[path], body, MODEL, release, ())
    assert first, "kvbus has no imitation of this request"
    for count in range(len(first.possible_rewrites) + 1):
        for rewrites in combinations(first.possible_rewrites, count):
            call = tokenize_call(engine, APIS[path], body, MODEL, release, rewrites)
            assert call
            try:
                yield rewrites, fetch(url + call.path, json.loads(call.json)).json["tokens"]
            except HTTPError as error:
                assert error.code in (400, 500)
