"""The outline of a conversation: its shape, with a numbered mark in the place of each part.

A template can render an outline like any conversation. Chats of one shape have equal outlines, so
they can share what is found out about one.
"""

import dataclasses
import re
from collections.abc import Callable

from ...base import Json
from .conversations import Conversation
from .messages import (
    REASONING,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Message,
    function_of,
    is_text_parts,
    texts_in,
    with_field,
)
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
    "names": "a speaker's name",
}
"""The kinds of part by their names in `chat_ignore`, each with what an error calls it."""

_CALL_KEYS = ("name", "arguments", "parameters", "input")
# Some templates have keys of their own for these parts.
_KINDS_OF_KEYS = {
    "tools": "tools",
    "functions": "tools",
    "function_calls": "tool_calls",
    "tool_responses": "tool_results",
    "refusal": "content",
}
_NOTHING = ("", "[]", "null")


@dataclasses.dataclass(unsafe_hash=True)
class Outline:
    """A mark's number is its place in `kinds` and `owners`."""

    shape: str  # all the rest as text, by which outlines are compared
    messages: list[Message] = dataclasses.field(compare=False)
    tools: Json = dataclasses.field(compare=False)
    kinds: list[str] = dataclasses.field(compare=False)  # of each part
    owners: list[int | None] = dataclasses.field(compare=False)  # their messages; None for a tool


def mark_of(number: int) -> str:
    return f"@~{number}~@"


class Outliner:
    """Makes outlines for one template, from whose source it knows what may matter to it.

    With `keeps_texts`, each text stays between two marks, and so few chats have equal outlines.
    """

    def __init__(self, source: str, keeps_texts: bool = False) -> None:
        self._keeps_texts = keeps_texts
        # A template may cut a text at a tag that it spells, so those tags are part of the shape.
        tags = {"<think>", "</think>", *re.findall(TAG, source)}
        self._tag = re.compile(f"({'|'.join(map(re.escape, sorted(tags)))})")
        self._words = frozenset(re.findall(r"\w+", source))

    def outline(self, conversation: Conversation) -> Outline:
        marks = _Marks(names_calls=_has_choice_of_function(conversation))
        messages = []
        for index, message in enumerate(conversation.messages):
            marks.owner = index
            messages.append(self._message(message, conversation, marks))
        marks.owner = None
        tools = _tools(conversation.tools, marks)
        return Outline(
            repr((messages, tools)),
            messages=messages,
            tools=tools,
            kinds=marks.kinds,
            owners=marks.owners,
        )

    def _message(self, message: Message, conversation: Conversation, marks: "_Marks") -> Message:
        outline = {"role": message["role"], "content": self._content(message, marks)}
        if len(message) == len(outline):
            return outline
        for key, value in message.items():
            if key == REASONING:
                outline[key] = self._text(value or "", "reasoning", marks)
            elif key == "tool_calls":
                outline[key] = [_call(call, marks) for call in value]
            elif key == "tool_call_id":
                outline[key] = marks.call_id(value)
            elif key == "name" and _has_own_name(message, conversation):
                outline[key] = marks.new("names")
            elif key == "name":
                outline[key] = FUNCTION
            elif key in _KINDS_OF_KEYS:
                outline[key] = _entries(value, _KINDS_OF_KEYS[key], marks)
            elif key in self._words and key not in outline:
                outline[key] = value
        return outline

    def _content(self, message: Message, marks: "_Marks") -> Json:
        content = message["content"]
        kind = _kind_of_content(message)
        may_reason = message["role"] == "assistant"
        if isinstance(content, str):
            return self._text(content, kind, marks, may_reason)
        if is_text_parts(content):
            return [
                {"type": "text", "text": self._text(part["text"], kind, marks, may_reason)}
                for part in content
            ]
        return _value(content, kind, marks.new)

    def _text(self, text: str, kind: str, marks: "_Marks", may_reason: bool = False) -> str:
        """The text's tags, with a mark for each run of text between them."""
        if not text or text.isspace():
            return text
        may_have_tags = "<" in text or "[" in text  # This is quicker than the search.
        if not may_have_tags or not self._tag.search(text):
            return self._mark_for(text, kind, marks)
        pieces = self._tag.split(text)
        thought = range(0)
        if may_reason and "</think>" in pieces:
            stop = pieces.index("</think>")
            start = pieces.index("<think>") if "<think>" in pieces[:stop] else 0
            thought = range(start, stop)
        for at in range(0, len(pieces), 2):
            if pieces[at].strip():
                pieces[at] = self._mark_for(
                    pieces[at], "reasoning" if at in thought else kind, marks
                )
        return "".join(pieces)

    def _mark_for(self, text: str, kind: str, marks: "_Marks") -> str:
        if self._keeps_texts:
            return marks.new(kind) + text + marks.new(kind)
        return marks.new(kind)


class _Marks:
    """Numbers the parts of one conversation, and the ids of its calls."""

    def __init__(self, names_calls: bool) -> None:
        self.names_calls = names_calls  # whether a call's name is a part beside its arguments
        self.kinds: list[str] = []
        self.owners: list[int | None] = []
        self.owner: int | None = None  # of the next marks
        self._call_ids: dict[str, str] = {}

    def new(self, kind: str) -> str:
        self.kinds.append(kind)
        self.owners.append(self.owner)
        return mark_of(len(self.kinds) - 1)

    def call_id(self, stored: Json) -> str:
        """Templates match results to calls by their ids, and Mistral's want nine characters."""
        return self._call_ids.setdefault(str(stored), f"call{len(self._call_ids):05}")


def _has_choice_of_function(conversation: Conversation) -> bool:
    """A format for a single function may write only the arguments of a call."""
    if conversation.tools:
        return True
    calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
    return len({str(function_of(call).get("name")) for call in calls}) > 1


def _has_own_name(message: Message, conversation: Conversation) -> bool:
    """Whether a message's name says more than its role, or than the call that it answers."""
    name = str(message["name"])
    if name.strip().lower() in ("", message["role"]):
        return False
    if message["role"] not in RESULT_ROLES:
        return True
    replies = [each for each in conversation.messages if each["role"] == "assistant"]
    for reply in replies:
        if any(function_of(call).get("name") == name for call in reply.get("tool_calls", ())):
            return False
    return not any(name in text for text in texts_in(replies))  # The call may be plain text.


def _kind_of_content(message: Message) -> str:
    if message["role"] in SYSTEM_ROLES:
        return "system"
    if message["role"] in RESULT_ROLES:
        return "tool_results"
    if "tool_calls" in message:
        return "text_beside_calls"
    return "content"


def _value(value: Json, kind: str, mark: Callable[[str], str]) -> Json:
    """A value of the same type with one mark, such as for the arguments of a call or its result."""
    if value is None or (isinstance(value, str | list | dict) and not value):
        return value
    if isinstance(value, dict):
        return {"key": mark(kind)}
    if isinstance(value, list):
        return [_value(value[0], kind, mark) or mark(kind)]
    return mark(kind)


def _call(call: Json, marks: _Marks) -> Json:
    function = function_of(call)
    outline = {}
    for key, value in function.items():
        if key == "type":
            outline[key] = value
        elif key == "name" and function.get("arguments") and not marks.names_calls:
            outline[key] = FUNCTION
        elif key in _CALL_KEYS or (key != "id" and "name" not in function):
            outline[key] = _value(value, "tool_calls", marks.new)
    if function is not call:
        outline = call | {"function": outline}
    if "id" in call:
        outline["id"] = marks.call_id(call["id"])
    return outline


def _tools(tools: list[Json] | None, marks: _Marks) -> list[Json] | None:
    """Two tools of each shape are enough to show a template that writes only one."""
    if not tools:
        return None
    shapes: list[Json] = []
    outlines = []
    for tool in tools:
        shape = _tool(tool, mark=str)
        if shapes.count(shape) < 2:
            shapes.append(shape)
            outlines.append(_tool(tool, marks.new))
    return outlines


def _tool(tool: Json, mark: Callable[[str], str]) -> Json:
    if not isinstance(tool, dict):
        return _value(tool, "tools", mark)
    function = function_of(tool)
    outline = {}
    for key, value in function.items():
        if key in ("name", "description"):
            outline[key] = _value(value, "tools", mark)
        elif key in ("parameters", "input_schema"):
            outline[key] = _parameters(value, mark)
        elif key == "type" and "name" in function:
            outline[key] = value
        elif key == "type":
            outline[key] = mark("tools")  # A built-in tool has only a type.
    return outline if function is tool else tool | {"function": outline}


def _parameters(schema: Json, mark: Callable[[str], str]) -> Json:
    if not isinstance(schema, dict):
        return _value(schema, "tools", mark)
    if schema.get("properties"):
        return sample_parameters(mark("tools"))
    if "properties" in schema or isinstance(schema.get("type"), str) or not schema:
        return {"type": "object", "properties": {}}
    # The parameters are listed by name, with no schema around them.
    return sample_parameters(mark("tools"))["properties"]


def _entries(value: Json, kind: str, marks: _Marks) -> Json:
    """A text, or a list of named objects, under a key that only some templates know."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [with_field(entry, "name", lambda _: marks.new(kind)) for entry in value]
    if not value or value in _NOTHING:
        return value
    return _value(value, kind, marks.new)
