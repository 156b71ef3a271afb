"""Takes a conversation from a record, in one form however it was stored."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..base import ConfigError, Json
from ..config import RESERVED_ARGUMENTS, load_object
from ..formats import Record
from .chat_template import Message, with_field
from .columns import as_text, column_of
from .documents import BadRecordError, MisfitError
from .task import TaskInputs

ARGUMENTS = "chat_template_kwargs"
_ALPACA = ("instruction", "input", "output")
_SHAPES = (("prompt", "completion"), ("question", "answer"), _ALPACA[::2], _ALPACA)
_SPEAKERS = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_MEDIA = ("image", "audio", "video", "file", "input_image", "input_audio", "input_file")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Json
    history: int  # the leading messages that are context only, the assistant's among them too
    arguments: str = "{}"  # for the template, as JSON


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
        columns = tuple(column for column in spec.columns if column not in ("tools", ARGUMENTS))
        self.columns = next((shape for shape in _SHAPES if set(shape) == set(columns)), columns)

    def check_columns(self) -> None:
        if not self._formatter and len(self.columns) != 1 and self.columns not in _SHAPES:
            raise ConfigError(
                f"{self.spec.columns_key}={list(self.spec.columns)}, but use_sft needs [messages], [conversations], "
                "[prompt, completion], [question, answer] or [instruction, input, output]. Set one of these, or a "
                "formatting_func_path."
            )

    def parse(self, record: Record) -> Conversation:
        if self._formatter:
            result = self._formatter(dict(record))
            parts = [self._messages(result.get("messages") if isinstance(result, Mapping) else result, "messages")]
        elif len(self.columns) == 1:
            parts = [self._messages(column_of(record, self.columns[0], self.spec), self.columns[0])]
        else:
            record = self.with_json_chats(record)
            parts = [self.side(record, "user", self.columns[0]), self.side(record, "assistant", self.columns[-1])]
            if self.columns == _ALPACA and (more := self._alpaca_input(record)) not in (None, "", b"", []):
                asked = (as_text(record["instruction"], "instruction", self.spec), as_text(more, "input", self.spec))
                parts[0] = [{"role": "user", "content": "\n\n".join(asked)}]
        return self.with_settings(record, [message for part in parts for message in part], sum(map(len, parts[:-1])))

    def _alpaca_input(self, record: Record) -> Json:
        """A line of JSON may leave it out, but a table that lacks the column has it under another name."""
        is_lacking = self._added_nulls and "input" not in record
        return column_of(record, "input", self.spec) if is_lacking else record.get("input")

    def with_json_chats(self, record: Record) -> Record:
        """Parses the columns that hold messages as JSON. If only one does, that is a text which quotes a chat."""
        chats = {name: chat for name in self.columns if (chat := _chat_in_json(record.get(name)))}
        return {**record, **chats} if len(chats) > 1 else record

    def with_settings(self, record: Record, messages: list[Message], history: int = 0) -> Conversation:
        """These messages, with the record's tools and its arguments for the template."""
        tools = self.tidy_tools(record.get("tools")) if "tools" in self.spec.columns else None
        arguments = _arguments(record.get(ARGUMENTS)) if ARGUMENTS in self.spec.columns else "{}"
        return Conversation(messages, tools, history, arguments)

    def side(self, record: Record, role: str, column: str) -> list[Message]:
        value = column_of(record, column, self.spec)
        if isinstance(value, str | bytes):
            return [{"role": role, "content": as_text(value, column, self.spec)}]
        return self._messages(value, column)

    def _messages(self, value: Json, column: str) -> list[Message]:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            # Parquet gives every message every field, with null for those that it did not have.
            stored = map(self.from_sharegpt, _parsed(value))
            messages = [{k: v for k, v in each.items() if v is not None or k == "content"} for each in stored]
            if all(
                isinstance(m["role"], str) and (m.get("content") is not None or "tool_calls" in m) for m in messages
            ):
                return [self.tidy(message) for message in messages]
        raise MisfitError(
            f"has no list of messages, each with a role and content, in the column {column!r}. "
            f"Check {self.spec.columns_key}, or set formatting_func_path"
        )

    def from_sharegpt(self, message: Message) -> Message:
        if message.get("role") is not None or (speaker := message.get("from")) is None:
            return message
        if speaker not in _SPEAKERS:
            raise BadRecordError(f"has the unknown speaker {speaker!r}. The known ones are {', '.join(_SPEAKERS)}")
        others = {key: value for key, value in message.items() if key not in ("from", "value")}
        return others | {"role": _SPEAKERS[speaker], "content": message["value"]}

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


def _arguments(value: Json) -> str:
    """Parquet gives every record the keys of all the others, as nulls."""
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        value = json.loads(value) if value and isinstance(value, str | bytes) else value
        given = {key: each for key, each in (value or {}).items() if each is not None}
        if not given.keys() & RESERVED_ARGUMENTS:
            return json.dumps(given, sort_keys=True)
    raise MisfitError(f"needs an object in the column {ARGUMENTS!r}, with none of {', '.join(RESERVED_ARGUMENTS)}")


def _parsed(items: Json) -> list[Json]:
    """A tf.train.Example or a CSV file can hold a list of objects only as JSON: one string for all, or one for each."""
    items = json.loads(items) if isinstance(items, str | bytes) else items
    items = [items] if isinstance(items, dict) and "role" not in items else items
    return [json.loads(item) if isinstance(item, str | bytes) else item for item in items]


def _chat_in_json(value: Json) -> list[Message] | None:
    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(text, str | bytes) and text.lstrip()[:1] in ("[", "{", b"[", b"{") for text in texts):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = list(map(json.loads, texts))
            chat = parsed[0] if len(parsed) == 1 and isinstance(parsed[0], list) else parsed
            if all(isinstance(each, dict) and any(each.keys() >= keys for keys in _MESSAGE_KEYS) for each in chat):
                return chat
    return None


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
