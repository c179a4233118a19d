"""Bring a chat to one form, whichever format and convention its record has."""

import ast
import contextlib
import itertools
import json
import re
from typing import Any

from utils.errors import UsageError
from utils.reading.records import Record

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"},
    **dict.fromkeys(["observation", "function", "ipython"], "tool"),
}
TRAINING_SWITCHES = ("train", "training", "loss", "loss_mask")
THOUGHTS = ("reasoning_content", "reasoning", "thinking")
"""Where a turn may have them. In the one form they are in the first."""
THOUGHT = re.compile(r"\s*+(?:<think>)?(.*?)</think>\s*", re.DOTALL)
"""Thoughts at the start of a turn's content."""


def is_trained(message: Record) -> bool:
    """OpenAI's format leaves a turn out by a weight of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def has_thoughts(message: Record) -> bool:
    inline = is_trained(message) and THOUGHT.match(message["content"])
    return bool(any(map(message.get, THOUGHTS)) or (inline and inline[1].strip()))


def decoded(value: Any) -> Any:
    """A string may hold JSON, or a list as pandas writes it into a cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(Exception):  # literal_eval raises five kinds
                return parse(value)
    return value


def as_list(value: Any) -> list[Any]:
    value = decoded(value)
    return list(map(decoded, value)) if isinstance(value, list) else [value] if value else []


def are_turns(value: Any) -> bool:
    return any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in as_list(value))


def read_turn(turn: Any, origin: str) -> Record:
    """With a `role`, and text as its `content`."""
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        raise UsageError(
            f"{origin}: a chat must be a list of turns, each with a role, not of {turn!r:.60}. "
            'From pandas, save it with to_json(orient="records", lines=True).'
        )
    # Parquet gives each turn the keys of all, with null for those that it lacks.
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or role not in ROLES:
        raise UsageError(f"{origin}: the role {role!r} is none of {', '.join(ROLES)}.")
    content = message.get("content", message.get("value"))
    if role == "function_call" and isinstance(content, str):  # ShareGPT's, perhaps after thoughts
        thought, closing, message["tool_calls"] = content.rpartition("</think>")
        content = thought + closing
    elif content is None and any("call" in key for key in message):
        content = ""
    elif isinstance(content, list) and all(isinstance(_text_of(part), str) for part in content):
        if thoughts := [part for part in content if _is_a_thought(part)]:
            message[THOUGHTS[0]] = "".join(map(_text_of, thoughts))
        content = "".join(_text_of(part) for part in content if not _is_a_thought(part))
    elif ROLES[role] == "tool" and content is not None and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return message | {"role": ROLES[role], "content": content}


def _text_of(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if not (_is_a_thought(part) or str(part.get("type")).endswith("text")):
        return None if part.get("type") else part.get("text")
    texts = (part.get(key) for key in ("text", "value", "content", "thinking"))
    return next((text for text in texts if text is not None), None)


def _is_a_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in THOUGHTS


def in_one_form(
    turns: list[Record], tools: Any, is_parquet: bool, origin: str
) -> tuple[list[Record], list[Record]]:
    """Turns and tools as transformers documents them. Each result gets its call's id and name."""
    functions = [_function_of(t, origin) for t in as_list(_unpad(tools) if is_parquet else tools)]
    # A file that was converted from Parquet is padded too.
    is_padded = any(None in _properties(function).values() for function in functions)
    tools = [{"type": "function", "function": _unpad(f) if is_padded else f} for f in functions]

    messages: list[Record] = []
    waiting: list[Record] = []
    numbers = itertools.count(1)
    for turn in map(dict, turns):
        if any(turn.get(key) in (False, "false") for key in TRAINING_SWITCHES):
            turn["weight"] = 0
        thoughts = [turn.pop(name, None) for name in THOUGHTS]
        if thought := next(filter(None, thoughts), None):
            turn[THOUGHTS[0]] = str(thought)
        given = turn.pop("tool_calls", None) or turn.pop("function_call", None)
        given = as_list(_unpad(given) if is_parquet or is_padded else given)
        calls = [_call_of(call, next(numbers), origin) for call in given]
        waiting = (waiting if turn["role"] != "user" else []) + calls
        if turn["role"] == "tool" and waiting:
            own = (call for call in waiting if call["id"] == turn.get("tool_call_id"))
            waiting.remove(call := next(own, waiting[0]))
            turn = {"name": call["function"]["name"]} | turn | {"tool_call_id": call["id"]}
        only_calls = calls and not (turn["content"] or thought)
        # ShareGPT gives an answer's calls turns of their own.
        if not (only_calls and messages and messages[-1]["role"] == "assistant"):
            messages.append(turn)
        if calls:
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + calls
    return messages, tools


def _function_of(tool_or_call: Any, origin: str) -> Record:
    function = tool_or_call
    if isinstance(function, dict) and function.get("function"):
        function = decoded(function["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{origin}: a tool or a call needs a name, unlike {function!r:.60}.")
    return function | {k: decoded(function[k]) for k in function.keys() & {"parameters"}}


def _properties(function: Record) -> Record:
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _call_of(call: Any, number: int, origin: str) -> Record:
    function = _function_of(call, origin)
    arguments = decoded(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise UsageError(f"{origin}: a call's arguments must be a JSON object: {arguments!r:.60}.")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or f"{number:09}", "type": "function", "function": function}


def _unpad(value: Any) -> Any:
    """Parquet gives each object the keys of all, and makes a 2 beside a 2.5 a 2.0."""
    if isinstance(value, dict):
        return {key: _unpad(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_unpad, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
