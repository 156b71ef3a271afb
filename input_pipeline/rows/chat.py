"""Supervised fine-tuning: a record is a conversation."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError, describe
from input_pipeline.ragged import Ragged
from input_pipeline.rows.chat_template import ChatTemplate, Message
from input_pipeline.rows.record_checks import BadRecord, as_text, column_of, readable
from input_pipeline.rows.tasks import Documents, common_prefix
from input_pipeline.rows.tokenizers import Tokenizer

_PAIRS = (("prompt", "completion"), ("question", "answer"))


class Chat:
    def __init__(
        self,
        spec: SourceSpec,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        completion_only: bool,
        formatter: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        self._spec, self._tokenizer, self._template = spec, tokenizer, template
        self._completion_only, self._formatter = completion_only, formatter
        self._with_tools = "tools" in spec.columns
        columns = tuple(column for column in spec.columns if column != "tools")
        self._columns = next((pair for pair in _PAIRS if set(pair) == set(columns)), columns)
        if not formatter and len(columns) != 1 and self._columns not in _PAIRS:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_sft needs [messages], [prompt, completion] or "
                "[question, answer]. Set one of these, or a formatting_func_path."
            )

    def take(self, record: Mapping[str, Any]) -> Any:
        messages = self._messages(record)
        if not messages:
            return None
        try:
            tools = record.get("tools") if self._with_tools else None
            tools = json.loads(tools) if isinstance(tools, str | bytes) else tools
            text = self._template.render(messages, tools)
            spans = self._template.replies(messages, tools, text) if self._completion_only else []
        except Exception as error:
            raise BadRecord(f"is refused by the chat template ({describe(error)})") from None
        if self._completion_only and not spans:
            raise BadRecord("has no message with the role 'assistant', so nothing in it would be learnt", misfit=True)
        return as_text(text, self._columns[0], self._spec), spans

    def _messages(self, record: Mapping[str, Any]) -> list[Message]:
        if self._formatter:
            result = self._formatter(readable(record))
            return self._checked(result.get("messages") if isinstance(result, Mapping) else result, "messages")
        values = [column_of(record, column, self._spec) for column in self._columns]
        if len(values) == 1:
            return self._checked(values[0], self._columns[0])
        messages = []
        for role, column, value in zip(("user", "assistant"), self._columns, values, strict=True):
            if isinstance(value, str | bytes):
                messages.append({"role": role, "content": as_text(value, column, self._spec)})
            else:
                messages += self._checked(value, column)
        return messages

    def _checked(self, value: Any, column: str) -> list[Message]:
        try:
            # A tf.train.Example can hold messages only as JSON: one string for all, or one for each.
            value = json.loads(value) if isinstance(value, str | bytes) else value
            messages = [json.loads(item) if isinstance(item, str | bytes) else item for item in value]
            # Parquet gives every message every field, with null for those that it did not have.
            messages = [{k: v for k, v in message.items() if v is not None or k == "content"} for message in messages]
            if all(
                isinstance(message["role"], str) and (message.get("content") is not None or "tool_calls" in message)
                for message in messages
            ):
                return messages
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise BadRecord(
            f"has no list of messages, each with a role and content, in the column {column!r}. "
            f"Check {self._spec.columns_key}, or set formatting_func_path",
            misfit=True,
        )

    def encode(self, taken: list[Any]) -> Documents:
        documents = Ragged.of(self._tokenizer.encode([text for text, _ in taken]))
        if not self._completion_only:
            return Documents(documents)
        learnt = [self._learnt(ids, *one) for ids, one in zip(documents, taken, strict=True)]
        return Documents(documents, Ragged.of(learnt))

    def _learnt(self, ids: np.ndarray, text: str, spans: list[tuple[int, int]]) -> np.ndarray:
        """A token that straddles the edge of a reply counts as part of it. Not every library gives offsets."""
        learnt = np.zeros(len(ids), bool)
        prefixes = list(self._tokenizer.encode([text[:edge] for span in spans for edge in span]))
        for before, through in zip(prefixes[::2], prefixes[1::2], strict=True):
            stop = common_prefix(through, ids)
            learnt[common_prefix(before, ids) : stop + (stop < len(through))] = True
        return learnt
