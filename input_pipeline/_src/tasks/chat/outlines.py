"""The outline of a conversation: its shape, with a slot in the place of each thing that it holds.

An outline is JSON text, so that chats of one shape can share what is found out about it. With a
numbered mark in each slot it is a conversation again, which a template can render.
"""

import json
import re
from typing import NamedTuple

from ...base import Json
from .conversations import Conversation
from .messages import REASONING, RESULT_ROLES, SYSTEM_ROLES, Message, function_of, is_text_parts, with_field
from .samples import FUNCTION, sample_parameters

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
MARK = re.compile(r"@~(\d+)~@")  # in ASCII, which no filter escapes
KINDS = {
    "reasoning": "reasoning",
    "tools": "tools",
    "system": "a system message",
    "tool_calls": "a tool call",
    "tool_results": "a tool's result",
    "text_beside_calls": "text beside a tool call",
    "content": "text",
}
"""The kinds of part by their names in `chat_ignore`, each with what an error calls it."""

_SLOTS = {kind: f"@~{kind}~@" for kind in KINDS}
_SLOT = re.compile(f"@~({'|'.join(KINDS)})~@")
_OUTLINED_KEYS = frozenset({"role", "content", REASONING, "tool_calls", "tool_call_id", "name"})
# Some templates have keys of their own for these parts.
_KINDS_OF_KEYS = {
    "tools": "tools",
    "functions": "tools",
    "function_calls": "tool_calls",
    "tool_responses": "tool_results",
    "refusal": "content",
}
_NOTHING = ("", "[]", "null")


class Part(NamedTuple):
    """One thing that a record holds."""

    kind: str
    message: int | None  # None for the conversation's tools


class MarkedConversation(NamedTuple):
    messages: list[Message]
    tools: Json
    parts: list[Part]  # A mark's number is its place here.


def mark_of(number: int) -> str:
    return f"@~{number}~@"


class Outliner:
    """Makes outlines for one template, from whose source it knows what may matter to it."""

    def __init__(self, source: str) -> None:
        # A template may cut a text at a tag that it spells, so those tags are part of the shape.
        tags = {"<think>", "</think>", *re.findall(TAG, source)}
        self._tag = re.compile(f"({'|'.join(map(re.escape, sorted(tags)))})")
        self._words = frozenset(re.findall(r"\w+", source))

    def outline(self, conversation: Conversation) -> str:
        ids: dict[str, str] = {}
        messages = [self._message(message, ids) for message in conversation.messages]
        return json.dumps([messages, _tools(conversation.tools)], default=str)

    def _message(self, message: Message, ids: dict[str, str]) -> Message:
        outline = {"role": message["role"], "content": self._content(message)}
        if len(message) == len(outline):
            return outline
        if REASONING in message:
            outline[REASONING] = self._text(message[REASONING] or "", "reasoning")
        if "tool_calls" in message:
            outline["tool_calls"] = [_call(call, ids) for call in message["tool_calls"]]
        if "tool_call_id" in message:
            outline["tool_call_id"] = _id(message["tool_call_id"], ids)
        if "name" in message:
            outline["name"] = FUNCTION
        for key, value in message.items():
            if key in _KINDS_OF_KEYS:
                outline[key] = _entries(value, _SLOTS[_KINDS_OF_KEYS[key]])
            elif key in self._words and key not in _OUTLINED_KEYS:
                outline[key] = value
        return outline

    def _content(self, message: Message) -> Json:
        content = message["content"]
        kind = _kind_of_content(message)
        if isinstance(content, str):
            return self._text(content, kind, may_reason=message["role"] == "assistant")
        if is_text_parts(content):
            may_reason = message["role"] == "assistant"
            return [{"type": "text", "text": self._text(part["text"], kind, may_reason)} for part in content]
        return _value(content, _SLOTS[kind])

    def _text(self, text: str, kind: str, may_reason: bool = False) -> str:
        """The text's tags, with a slot for each stretch between them."""
        pieces = self._tag.split(text)
        if len(pieces) == 1 and text and not text.isspace():
            return _SLOTS[kind]
        thought = range(0)
        if may_reason and "</think>" in pieces:
            stop = pieces.index("</think>")
            start = pieces.index("<think>") if "<think>" in pieces[:stop] else 0
            thought = range(start, stop)
        for at in range(0, len(pieces), 2):
            if pieces[at].strip():
                pieces[at] = _SLOTS["reasoning" if at in thought else kind]
        return "".join(pieces)


def marked(outline: str) -> MarkedConversation:
    """The conversation that has a numbered mark in each of an outline's slots."""
    parts: list[Part] = []

    def fill(value: Json, message: int | None) -> Json:
        def next_mark(slot: re.Match[str]) -> str:
            parts.append(Part(kind=slot[1], message=message))
            return mark_of(len(parts) - 1)

        return json.loads(_SLOT.sub(next_mark, json.dumps(value)))

    messages, tools = json.loads(outline)
    return MarkedConversation(
        messages=[fill(message, index) for index, message in enumerate(messages)],
        tools=fill(tools, None),
        parts=parts,
    )


def _kind_of_content(message: Message) -> str:
    if message["role"] in SYSTEM_ROLES:
        return "system"
    if message["role"] in RESULT_ROLES:
        return "tool_results"
    if "tool_calls" in message:
        return "text_beside_calls"
    return "content"


def _value(value: Json, slot: str) -> Json:
    """A value of the same type with one slot, for the arguments of a call or for its result."""
    if value is None or value in ("", [], {}):
        return value
    if isinstance(value, dict):
        return {"key": slot}
    if isinstance(value, list):
        return [_value(value[0], slot) or slot]
    return slot


def _id(stored: Json, ids: dict[str, str]) -> str:
    """Templates match results to calls by their ids, and Mistral's want nine characters."""
    return ids.setdefault(str(stored), f"call{len(ids):05}")


def _call(call: Json, ids: dict[str, str]) -> Json:
    slot = _SLOTS["tool_calls"]
    function = function_of(call)
    outline = {}
    for key, value in function.items():
        if key == "type":
            outline[key] = value
        elif key in ("arguments", "parameters", "input") or (key == "name" and value):
            outline[key] = _value(value, slot)
    if "name" not in outline:  # A call of an unknown shape shows if any text in it does.
        outline = {key: _value(value, slot) if key not in ("id", "type") else value for key, value in function.items()}
    if function is not call:
        outline = call | {"function": outline}
    if "id" in call:
        outline["id"] = _id(call["id"], ids)
    return outline


def _tools(tools: list[Json] | None) -> list[Json] | None:
    """Two tools of each shape are enough to show a template that writes only one."""
    if not tools:
        return None
    outlines: list[Json] = []
    for tool in tools:
        outline = _tool(tool)
        if outlines.count(outline) < 2:
            outlines.append(outline)
    return outlines


def _tool(tool: Json) -> Json:
    slot = _SLOTS["tools"]
    if not isinstance(tool, dict):
        return _value(tool, slot)
    function = function_of(tool)
    outline = {}
    for key, value in function.items():
        if key in ("name", "description"):
            outline[key] = _value(value, slot)
        elif key in ("parameters", "input_schema"):
            outline[key] = _parameters(value, slot)
        elif key == "type":
            outline[key] = value if "name" in function else slot
    return outline if function is tool else tool | {"function": outline}


def _parameters(schema: Json, slot: str) -> Json:
    if not isinstance(schema, dict):
        return _value(schema, slot)
    if schema.get("properties"):
        return sample_parameters(slot) | {"required": []}
    if "properties" in schema or isinstance(schema.get("type"), str) or not schema:
        return {"type": "object", "properties": {}}
    return sample_parameters(slot)["properties"]  # The parameters by name, with no schema around them.


def _entries(value: Json, slot: str) -> Json:
    """A text, or a list of named objects, under a key that only some templates know."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [with_field(entry, "name", lambda _: slot) for entry in value]
    if not value or value in _NOTHING:
        return value
    return _value(value, slot)
