"""Finds where a template puts what each message says, by rendering it again with marks inside."""

import itertools
import re
from typing import NamedTuple

from ...base import Json
from .messages import REASONING_KEYS, SYSTEM_ROLES, Message, is_text_parts, with_field
from .outlines import MARK, TAG, mark_of
from .templates import ChatTemplate

# Templates trim spaces and look for tags, so marks go inside both.
_EDGE = re.compile(rf"(?:\s|{TAG})*")
_REVERSED_EDGE = re.compile(r"(?:\s|>[^<>\s]{1,40}<|\][A-Z_]{1,40}/?\[)*")


class Passage(NamedTuple):
    """From the first to the last of a message's marks that follow one another in the text."""

    message: int
    start: int = -1  # Both are -1 for a message that has no marks.
    stop: int = -1

    @property
    def is_marked(self) -> bool:
        return self.start >= 0


def find_passages(
    template: ChatTemplate, messages: list[Message], tools: Json, text: str
) -> list[Passage] | None:
    """Finds the passages of adapted messages, in order. Gives None if marks change the text."""
    marker = _Marker()
    marked = [marker.message(index, message) for index, message in enumerate(messages)]
    pieces = MARK.split(template.render(marked, tools))
    between = pieces[::2]
    if "".join(between) != text:
        return None
    offsets: dict[int, int] = {}
    for number, offset in zip(pieces[1::2], itertools.accumulate(map(len, between)), strict=False):
        # A call's name may come again with its result, so only its first place counts.
        offsets.setdefault(int(number), offset)

    passages = []
    for index, numbers in itertools.groupby(offsets, key=marker.owners.__getitem__):
        own = [offsets[number] for number in numbers]
        passages.append(Passage(index, own[0], own[-1]))
    unmarked = set(range(len(messages))) - {passage.message for passage in passages}
    for index in sorted(unmarked):
        at = next(
            (at for at, passage in enumerate(passages) if passage.message > index), len(passages)
        )
        passages.insert(at, Passage(index))
    return passages


class _Marker:
    """Puts marks around the texts of messages."""

    def __init__(self) -> None:
        self.owners: list[int] = []  # for each mark's number, the message that has it
        self._index = 0

    def message(self, index: int, message: Message) -> Message:
        if index == 0 and message["role"] in SYSTEM_ROLES:
            return message  # Templates move it, and look for switches in it.
        self._index = index
        marked = dict(message)
        if is_text_parts(message["content"]):
            marked["content"] = [
                part | {"text": self._text(part["text"])} for part in message["content"]
            ]
        else:
            marked["content"] = self._value(message["content"])
        for key in REASONING_KEYS:
            if key in message:
                marked[key] = self._value(message[key])
        if "tool_calls" in message:
            named = [with_field(call, "name", self._value) for call in message["tool_calls"]]
            marked["tool_calls"] = [with_field(call, "arguments", self._leaves) for call in named]
        return marked

    def _value(self, value: Json) -> Json:
        if not isinstance(value, dict) or not value:
            return self._leaves(value)
        # A tool's result may hold only numbers, so a key is marked too.
        # The greatest key keeps its place if the template sorts them.
        greatest = max(value)
        return {
            key + self._mark() if key == greatest else key: self._leaves(item)
            for key, item in value.items()
        }

    def _leaves(self, value: Json) -> Json:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {key: self._leaves(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._leaves(item) for item in value]
        return value

    def _text(self, text: str) -> str:
        start = _EDGE.match(text).end()  # type: ignore[union-attr]
        stop = len(text) - _REVERSED_EDGE.match(text[::-1]).end()  # type: ignore[union-attr]
        if start >= stop:
            return text
        return text[:start] + self._mark() + text[start:stop] + self._mark() + text[stop:]

    def _mark(self) -> str:
        self.owners.append(self._index)
        return mark_of(len(self.owners) - 1)
