"""Takes a conversation from a record, in one form however it was stored."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..base import ConfigError, Json
from ..config import load_object
from ..formats import Record
from .chat_template import Message, with_field
from .columns import MisfitError, as_text, column_of
from .task import TaskInputs

_PAIRS = (("prompt", "completion"), ("question", "answer"))
_MEDIA = ("image", "audio", "video", "file", "input_image", "input_audio", "input_file")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Json
    history: int  # the leading messages that are context only, the assistant's among them too


def _load_formatter(inputs: TaskInputs) -> Callable[[Record], Json]:
    arguments = dict(inputs.settings.formatter_arguments)
    if path := arguments.pop("template_path", None):
        try:
            arguments["template_config"] = json.loads(inputs.tokenizer.read_file(str(path)) or b"")
        except ValueError:
            raise ConfigError(f"formatting_func_kwargs.template_path={path!r} is missing or not JSON.") from None
    return functools.partial(load_object(inputs.settings.formatter_path, "formatting_func_path"), **arguments)


class ConversationParser:
    def __init__(self, inputs: TaskInputs) -> None:
        spec, formatter = inputs.spec, _load_formatter(inputs) if inputs.settings.formatter_path else None
        self.spec, self._formatter, self._added_nulls = spec, formatter, inputs.file_class.adds_nulls
        columns = tuple(column for column in spec.columns if column != "tools")
        self.columns = next((pair for pair in _PAIRS if set(pair) == set(columns)), columns)
        if not formatter and len(columns) != 1 and self.columns not in _PAIRS:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_sft needs [messages], [prompt, completion] or "
                "[question, answer]. Set one of these, or a formatting_func_path."
            )

    def parse(self, record: Record) -> Conversation:
        if self._formatter:
            result = self._formatter(dict(record))
            parts = [self._messages(result.get("messages") if isinstance(result, Mapping) else result, "messages")]
        elif len(self.columns) == 1:
            parts = [self._messages(column_of(record, self.columns[0], self.spec), self.columns[0])]
        else:
            parts = [self._side(record, *side) for side in zip(("user", "assistant"), self.columns, strict=True)]
        tools = self.tidy_tools(record.get("tools")) if "tools" in self.spec.columns else None
        return Conversation([message for part in parts for message in part], tools, sum(map(len, parts[:-1])))

    def _side(self, record: Record, role: str, column: str) -> list[Message]:
        value = column_of(record, column, self.spec)
        if isinstance(value, str | bytes):
            return [{"role": role, "content": as_text(value, column, self.spec)}]
        return self._messages(value, column)

    def _messages(self, value: Json, column: str) -> list[Message]:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            # Parquet gives every message every field, with null for those that it did not have.
            messages = [{k: v for k, v in each.items() if v is not None or k == "content"} for each in _parsed(value)]
            if all(
                isinstance(m["role"], str) and (m.get("content") is not None or "tool_calls" in m) for m in messages
            ):
                return [self.tidy(message) for message in messages]
        raise MisfitError(
            f"has no list of messages, each with a role and content, in the column {column!r}. "
            f"Check {self.spec.columns_key}, or set formatting_func_path"
        )

    def tidy(self, message: Message) -> Message:
        if self._added_nulls:
            message = _without_nulls(message)
        if (content := message.get("content")) is None:
            message["content"] = ""
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and str(part.get("type")).removesuffix("_url") in _MEDIA:
                raise MisfitError(f"has a part of the type {part['type']!r} in a message, but only text is read")
        if calls := _parsed(message.get("tool_calls") or []):
            message["tool_calls"] = [with_field(call, "arguments", _parsed_if_json) for call in calls]
        else:
            message.pop("tool_calls", None)
        return message

    def tidy_tools(self, tools: Json) -> Json:
        if tools is None or (isinstance(tools, str | bytes) and tools.strip() in ("", "null", b"")):
            return None
        try:
            return _parsed(_without_nulls(tools) if self._added_nulls else tools)
        except (ValueError, TypeError):
            raise MisfitError("has no list of tools, and no JSON of one, in the column 'tools'") from None


def _parsed(items: Json) -> list[Json]:
    """A tf.train.Example or a CSV file can hold a list of objects only as JSON: one string for all, or one for each."""
    items = json.loads(items) if isinstance(items, str | bytes) else items
    items = [items] if isinstance(items, dict) and "role" not in items else items
    return [json.loads(item) if isinstance(item, str | bytes) else item for item in items]


def _parsed_if_json(arguments: Json) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(arguments, str) and isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
