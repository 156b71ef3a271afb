"""Takes a conversation from a record, in one form however it was stored."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError
from input_pipeline.rows.chat_template import Message, with_arguments
from input_pipeline.rows.record_checks import BadRecord, as_text, column_of

Formatter = Callable[[dict[str, Any]], Any]
_PAIRS = (("prompt", "completion"), ("question", "answer"))
_MEDIA = ("image", "audio", "video", "file", "input_image", "input_audio", "input_file")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any
    history: int  # the leading messages that are context only, the assistant's among them too


class Conversations:
    """`added_nulls` says that the format gives every object the keys of all the others, as Parquet does."""

    def __init__(self, spec: SourceSpec, formatter: Formatter | None, added_nulls: bool) -> None:
        self.spec, self._formatter, self._added_nulls = spec, formatter, added_nulls
        columns = tuple(column for column in spec.columns if column != "tools")
        self.columns = next((pair for pair in _PAIRS if set(pair) == set(columns)), columns)
        if not formatter and len(columns) != 1 and self.columns not in _PAIRS:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_sft needs [messages], [prompt, completion] or "
                "[question, answer]. Set one of these, or a formatting_func_path."
            )

    def take(self, record: Mapping[str, Any]) -> Conversation:
        if self._formatter:
            result = self._formatter(dict(record))
            parts = [self._messages(result.get("messages") if isinstance(result, Mapping) else result, "messages")]
        elif len(self.columns) == 1:
            parts = [self._messages(column_of(record, self.columns[0], self.spec), self.columns[0])]
        else:
            parts = [self._side(record, *side) for side in zip(("user", "assistant"), self.columns, strict=True)]
        tools = self.tidy_tools(record.get("tools")) if "tools" in self.spec.columns else None
        return Conversation([message for part in parts for message in part], tools, sum(map(len, parts[:-1])))

    def _side(self, record: Mapping[str, Any], role: str, column: str) -> list[Message]:
        value = column_of(record, column, self.spec)
        if isinstance(value, str | bytes):
            return [{"role": role, "content": as_text(value, column, self.spec)}]
        return self._messages(value, column)

    def _messages(self, value: Any, column: str) -> list[Message]:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            # Parquet gives every message every field, with null for those that it did not have.
            messages = [{k: v for k, v in each.items() if v is not None or k == "content"} for each in _parsed(value)]
            if all(
                isinstance(m["role"], str) and (m.get("content") is not None or "tool_calls" in m) for m in messages
            ):
                return [self.tidy(message) for message in messages]
        raise BadRecord(
            f"has no list of messages, each with a role and content, in the column {column!r}. "
            f"Check {self.spec.columns_key}, or set formatting_func_path",
            misfit=True,
        )

    def tidy(self, message: Message) -> Message:
        if self._added_nulls:
            message = _without_nulls(message)
        if (content := message.get("content")) is None:
            message["content"] = ""
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and str(part.get("type")).removesuffix("_url") in _MEDIA:
                raise BadRecord(f"has a part of the type {part['type']!r} in a message, but only text is read", True)
        if calls := _parsed(message.get("tool_calls") or []):
            message["tool_calls"] = [with_arguments(call, _parsed_if_json) for call in calls]
        else:
            message.pop("tool_calls", None)
        return message

    def tidy_tools(self, tools: Any) -> Any:
        if tools is None or (isinstance(tools, str | bytes) and tools.strip() in ("", "null", b"")):
            return None
        try:
            return _parsed(_without_nulls(tools) if self._added_nulls else tools)
        except (ValueError, TypeError):
            raise BadRecord("has no list of tools, and no JSON of one, in the column 'tools'", misfit=True) from None


def _parsed(items: Any) -> list[Any]:
    """A tf.train.Example or a CSV file can hold a list of objects only as JSON: one string for all, or one for each."""
    items = json.loads(items) if isinstance(items, str | bytes) else items
    items = [items] if isinstance(items, dict) and "role" not in items else items
    return [json.loads(item) if isinstance(item, str | bytes) else item for item in items]


def _parsed_if_json(arguments: Any) -> Any:
    with contextlib.suppress(ValueError):
        if isinstance(arguments, str) and isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
