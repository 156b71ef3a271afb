"""Takes a conversation from the columns of a record."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import NamedTuple

from ...base import ConfigError, Json
from ...config import RESERVED_ARGUMENTS, load_object
from ...formats import Record
from ...rows import MismatchError
from ..columns import as_text, column_of
from ..task import TaskInputs
from .columns import ARGUMENTS, HISTORY, SYSTEM, TOOLS, ChatColumns
from .messages import (
    MALFORMED,
    SYSTEM_ROLES,
    Message,
    is_message,
    messages_of,
    objects_of,
    tools_of,
)


class Conversation(NamedTuple):
    messages: list[Message]  # in the one form
    tools: list[Json] | None = None
    arguments: str = "{}"  # for the template, as JSON
    context: range = range(
        0
    )  # messages that were given as the prompt, so that no reply among them is learnt


class ConversationReader:
    """Reads the parts of a source's conversations, for SFT and DPO alike."""

    def __init__(self, inputs: TaskInputs) -> None:
        self._spec = inputs.spec
        self._has_added_nulls = inputs.file_class.adds_nulls
        self.formatter = _load_formatter(inputs)

    def formatted(self, record: Record) -> Record:
        """What the formatting function makes of a record.

        The record's tools and template arguments hold unless the function gives its own.
        """
        assert self.formatter
        result = self.formatter(dict(record))
        if not isinstance(result, Mapping):
            result = {"messages": result}
        kept = {name: record[name] for name in (TOOLS, ARGUMENTS) if name in record}
        return kept | dict(result)

    def chat(self, record: Record, columns: ChatColumns) -> Conversation:
        """The conversation in a record for SFT."""
        if not columns.prompt:
            messages = self._messages(column_of(record, columns.reply, self._spec), columns.reply)
            return self.conversation(record, [], messages)
        record = with_json_chats(record, (columns.prompt, columns.reply))
        prompt = self._prompt(record, columns)
        return self.conversation(record, prompt, self.side(record, "assistant", columns.reply))

    def conversation(
        self, record: Record, prompt: list[Message], rest: list[Message]
    ) -> Conversation:
        """These messages, with the record's system prompt, history, tools and template arguments."""
        messages = [*prompt, *rest]
        history = self._history(record.get(HISTORY))
        at = 0
        if (
            history
            and messages
            and messages[0]["role"] in SYSTEM_ROLES
            and history[0]["role"] not in SYSTEM_ROLES
        ):
            at = 1  # A system message stays first.
        if messages[at : at + len(history)] != history:  # The messages may repeat it.
            messages[at:at] = history
        if messages:
            messages[:0] = self._system(record.get(SYSTEM), messages)
        prompt_stop = len(messages) - len(rest)
        return Conversation(
            messages=messages,
            tools=self._tools(record.get(TOOLS)),
            arguments=_arguments(record.get(ARGUMENTS)),
            context=range(prompt_stop - len(prompt), prompt_stop),
        )

    def side(self, record: Record, role: str, column: str) -> list[Message]:
        """The messages in a column. A plain text is one message with this role."""
        value = column_of(record, column, self._spec)
        if isinstance(value, str | bytes):
            return [{"role": role, "content": as_text(value, column, self._spec)}]
        return self._messages(value, column)

    def _prompt(self, record: Record, columns: ChatColumns) -> list[Message]:
        if not columns.input:
            return self.side(record, "user", columns.prompt)
        # A line of JSON may leave the input out, but a table that lacks the column has it under another name.
        if self._has_added_nulls and columns.input not in record:
            column_of(record, columns.input, self._spec)
        if is_blank(record.get(columns.input)):
            return self.side(record, "user", columns.prompt)
        names = (columns.prompt, columns.input)
        texts = [as_text(column_of(record, name, self._spec), name, self._spec) for name in names]
        return [{"role": "user", "content": "\n\n".join(texts)}]

    def _messages(self, value: Json, column: str) -> list[Message]:
        try:
            return messages_of(value, self._has_added_nulls)
        except MALFORMED:
            raise MismatchError(
                f"has no list of messages, each with a role and content, in the column {column!r}. "
                f"Check {self._spec.columns_key}, or set formatting_func_path"
            ) from None

    def _system(self, stored: Json, messages: list[Message]) -> list[Message]:
        """The message for a `system` column, unless the conversation starts with it already."""
        if is_blank(stored):
            return []
        if isinstance(stored, str | bytes):
            stored = as_text(stored, SYSTEM, self._spec)
        system = self._messages([{"role": "system", "content": stored}], SYSTEM)
        first = messages[0]
        if first["role"] in SYSTEM_ROLES and first["content"] == system[0]["content"]:
            return []
        return system

    def _history(self, stored: Json) -> list[Message]:
        """Earlier turns, stored as messages or as pairs of a question and its answer."""
        if is_blank(stored):
            return []
        try:
            items = json.loads(stored) if isinstance(stored, str | bytes) else stored
            if not isinstance(items, list) or not all(
                isinstance(item, list | tuple) for item in items
            ):
                return messages_of(items, self._has_added_nulls)
            turns = []
            for question, answer in items:
                turns.append({"role": "user", "content": question})
                turns.append({"role": "assistant", "content": answer})
            return messages_of(turns, self._has_added_nulls)
        except MALFORMED:
            raise MismatchError(
                f"has neither messages nor pairs of a question and an answer in the column {HISTORY!r}. "
                "Change or remove it with formatting_func_path"
            ) from None

    def _tools(self, stored: Json) -> list[Json] | None:
        try:
            return tools_of(stored, self._has_added_nulls)
        except MALFORMED:
            raise MismatchError(
                f"has no list of tools, and no JSON of one, in the column {TOOLS!r}. "
                "Change or remove it with formatting_func_path"
            ) from None


def is_blank(value: Json) -> bool:
    """Whether an optional column holds nothing."""
    if value is None:
        return True
    if isinstance(value, str | bytes):
        return not value.strip()
    return isinstance(value, Sized) and len(value) == 0


def with_json_chats(record: Record, columns: Sequence[str]) -> Record:
    """Parses the columns that hold messages as JSON. If only one does, it is a text that quotes a chat."""
    chats = {name: _chat_in_json(record.get(name)) for name in columns}
    chats = {name: chat for name, chat in chats.items() if chat}
    if len(chats) < 2:
        return record
    return {**record, **chats}


def _chat_in_json(value: Json) -> list[Json]:
    texts = value if isinstance(value, list) else [value]
    if not all(
        isinstance(text, str | bytes) and text.lstrip()[:1] in ("[", "{", b"[", b"{")
        for text in texts
    ):
        return []
    try:
        items = objects_of(texts[0] if len(texts) == 1 else texts)
    except MALFORMED:
        return []
    return items if all(map(is_message, items)) else []


def _arguments(stored: Json) -> str:
    """A record's variables for the template, as JSON."""
    if is_blank(stored):
        return "{}"
    try:
        value = json.loads(stored) if isinstance(stored, str | bytes) else stored
        # Parquet gives every record the keys of all the others, as nulls.
        given = {key: each for key, each in (value or {}).items() if each is not None}
        if not given.keys() & RESERVED_ARGUMENTS:
            return json.dumps(given, sort_keys=True)
    except MALFORMED:
        pass
    raise MismatchError(
        f"needs an object in the column {ARGUMENTS!r}, with none of {', '.join(RESERVED_ARGUMENTS)}"
    )


def _load_formatter(inputs: TaskInputs) -> Callable[[Record], Json] | None:
    if not inputs.settings.formatter_path:
        return None
    arguments = dict(inputs.settings.formatter_arguments)
    path = arguments.pop("template_path", None)
    if path:
        try:
            arguments["template_config"] = json.loads(inputs.tokenizer.read_file(str(path)) or b"")
        except ValueError:
            raise ConfigError(
                f"formatting_func_kwargs.template_path={path!r} is missing or not JSON."
            ) from None
    return functools.partial(
        load_object(inputs.settings.formatter_path, "formatting_func_path"), **arguments
    )
