"""Checks that the texts which a record gives its template as variables show in the chat.

Those are its `documents` and its `chat_template_kwargs`. A switch holds no text, so nothing is
lost if the template ignores it.
"""

import json
import re

from ...base import Json
from .columns import ARGUMENTS, DOCUMENTS
from .conversations import Conversation
from .messages import texts_in
from .outlines import mark_of
from .prompts import is_quoted
from .templates import ChatTemplate

_NAME_OF_A_SWITCH = re.compile(r"(effort|level|mode|thinking)$")
_WORD = re.compile(r"[\w/-]{1,20}")


def kind_of_variable(name: str) -> str:
    """The name in `chat_ignore` that lets a template leave this variable out."""
    if name == DOCUMENTS:
        return DOCUMENTS
    return ARGUMENTS


def is_switch(name: str, value: Json, template_source: str = "") -> bool:
    """Whether a variable only chooses among a template's ways, as `reasoning_effort: low` does."""
    if not texts_in(value):
        return True
    if not isinstance(value, str) or not _WORD.fullmatch(value):
        return False
    return bool(_NAME_OF_A_SWITCH.search(name)) or name in template_source


def lost_variables(template: ChatTemplate, conversation: Conversation) -> list[str]:
    """Names the record's own variables whose text would be missing from the rendered chat."""
    if conversation.arguments == "{}":
        return []
    lost = []
    for name, value in json.loads(conversation.arguments).items():
        if is_switch(name, value, template.source):
            continue
        if not _shows(template, conversation, name, value):
            lost.append(name)
    return lost


def _shows(template: ChatTemplate, conversation: Conversation, name: str, value: Json) -> bool:
    """Whether the longest text of each entry shows. The others are such as a title or an id."""
    entries = value if isinstance(value, list) else [value]
    longest = [max(texts, key=len) for texts in map(texts_in, entries) if texts]
    wanted = [text for text in longest if not is_quoted(text, conversation.messages)]
    if not wanted:
        return True
    if name not in template.source:
        return False
    marks = {text: mark_of(number) for number, text in enumerate(wanted)}
    variables = {name: _marked(value, marks)}
    rendered = template.attempt(conversation.messages, conversation.tools, variables=variables)
    return all(mark in rendered for mark in marks.values())


def _marked(value: Json, marks: dict[str, str]) -> Json:
    """The value with each of these texts followed by its mark."""
    if isinstance(value, str):
        return value + marks.get(value, "")
    if isinstance(value, dict):
        return {key: _marked(item, marks) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, marks) for item in value]
    return value
