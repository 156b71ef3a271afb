"""Takes a conversation from the columns of a record."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...base import ConfigError, Json
from ...config import RESERVED_ARGUMENTS, load_object
from ...formats import Record
from ...rows import MismatchError
from ..columns import as_text, column_of
from ..inputs import TaskInputs
from .columns import (
    ARGUMENTS,
    DOCUMENTS,
    FOR_THE_TEMPLATE,
    HISTORY,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    ChatColumns,
)
from .messages import (
    MALFORMED,
    SYSTEM_ROLES,
    Message,
    function_of,
    is_blank,
    is_message,
    messages_of,
    objects_of,
    tools_of,
    without_nulls,
)
from .prompts import with_numbers_as_text, with_whole_prompt

# The task itself reads these in what a formatting function returns.
_FORMATTED_COLUMNS = ("messages", "prompt", "chosen", "rejected", *FOR_THE_TEMPLATE)


class Conversation(NamedTuple):
    """All that a template is given for one chat."""

    messages: list[Message]  # in the one form
    tools: list[Json] | None = None
    arguments: str = "{}"  # the record's own variables for the template, as JSON
    context: range = range(0)  # the messages given as the prompt. No reply among them is learnt.


class ConversationReader:
    """Reads the parts of a source's conversations, for SFT, DPO and prompts alike."""

    def __init__(self, inputs: TaskInputs) -> None:
        self._inputs = inputs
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
        self._refuse_changed_extra_columns(record, result)
        kept = [ARGUMENTS]
        if not any(name in result for name in TOOL_COLUMNS):
            kept.extend(TOOL_COLUMNS)
        return {name: record[name] for name in kept if name in record} | dict(result)

    def _refuse_changed_extra_columns(self, record: Record, result: Record) -> None:
        """Extra columns come from the record, so the function's own values would be lost."""
        for name in self._inputs.settings.extra_columns:
            if name not in result or name in _FORMATTED_COLUMNS or result[name] is record.get(name):
                continue
            if not np.array_equal(result[name], record.get(name)):  # type: ignore[arg-type]
                raise MismatchError(
                    f"gets another {name!r} from formatting_func_path, but extra_columns takes "
                    "the record's own. Change that column with a transform"
                )

    def chat(self, record: Record, columns: ChatColumns) -> Conversation:
        """Reads the conversation in a record for SFT."""
        if not columns.prompt:
            messages = self._messages(column_of(record, columns.reply, self._spec), columns.reply)
            return self.conversation(record, [], messages)
        record = with_numbers_as_text(record, (columns.prompt, columns.reply))
        record = with_json_chats(record, (columns.prompt, columns.reply))
        record = with_whole_prompt(record, columns.prompt, columns.inputs, self._inputs)
        prompt = self.messages_in(record, columns.prompt, "user")
        reply = self.messages_in(record, columns.reply, "assistant")
        return self.conversation(record, prompt, reply)

    def conversation(
        self, record: Record, prompt: list[Message], rest: list[Message]
    ) -> Conversation:
        """Adds the record's system prompt, history, tools and variables to these messages."""
        messages = _with_history([*prompt, *rest], self._history(record.get(HISTORY)))
        for column in reversed(SYSTEM_COLUMNS):
            if messages and column in record:
                messages[:0] = self._system(record[column], column, messages)
        prompt_stop = len(messages) - len(rest)
        prompt_start = prompt_stop - len(prompt)
        if prompt and prompt[0]["role"] in SYSTEM_ROLES:
            prompt_start += 1  # The history may lie between that message and the others.
        return Conversation(
            messages=messages,
            tools=self._tools(record),
            arguments=_as_json(variables_of(record)),
            context=range(prompt_start, prompt_stop),
        )

    def messages_in(self, record: Record, column: str, role: str) -> list[Message]:
        """Reads the messages in a column. A plain text is one message with this role."""
        value = column_of(record, column, self._spec)
        if isinstance(value, str | bytes):
            return [{"role": role, "content": as_text(value, column, self._spec)}]
        return self._messages(value, column)

    def _messages(self, value: Json, column: str) -> list[Message]:
        try:
            return messages_of(value, self._has_added_nulls)
        except MALFORMED:
            raise MismatchError(
                f"has no list of messages, each with a role and content, in the column {column!r}. "
                f"Check {self._spec.columns_key}, or set formatting_func_path"
            ) from None

    def _system(self, stored: Json, column: str, messages: list[Message]) -> list[Message]:
        """The message for a `system` column, unless the conversation starts with it already."""
        if is_blank(stored):
            return []
        if isinstance(stored, str | bytes):
            stored = as_text(stored, column, self._spec)
        system = self._messages([{"role": "system", "content": stored}], column)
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
                f"has neither messages nor pairs of a question and an answer in the column "
                f"{HISTORY!r}. Change or remove it with formatting_func_path"
            ) from None

    def _tools(self, record: Record) -> list[Json] | None:
        """Reads the tools of both their columns. One that stands in both is taken once."""
        tools: list[Json] = []
        for column in TOOL_COLUMNS:
            try:
                listed = tools_of(record.get(column), self._has_added_nulls)
            except MALFORMED:
                raise MismatchError(
                    f"has no list of tools, and no JSON of one, in the column {column!r}. "
                    "Change or remove it with formatting_func_path"
                ) from None
            if listed and tools:
                known = [function_of(tool) for tool in tools]
                tools = tools + [tool for tool in listed if function_of(tool) not in known]
            elif listed:
                tools = listed
        return tools or None


def _with_history(messages: list[Message], history: list[Message]) -> list[Message]:
    """Puts earlier turns before the messages, unless those repeat them."""
    if not history:
        return messages
    at = 0
    opens_with_system = bool(messages) and messages[0]["role"] in SYSTEM_ROLES
    if opens_with_system and history[0]["role"] not in SYSTEM_ROLES:
        at = 1  # A system message stays first.
    if messages[at : at + len(history)] == history:
        return messages
    return [*messages[:at], *history, *messages[at:]]


def with_json_chats(record: Record, columns: Sequence[str]) -> Record:
    """Parses the columns that hold messages as JSON.

    If only one does, it is a text that quotes a chat.
    """
    chats = {name: chat_in_json(record.get(name)) for name in columns}
    chats = {name: chat for name, chat in chats.items() if chat}
    if len(chats) < 2:
        return record
    return {**record, **chats}


def chat_in_json(value: Json) -> list[Json]:
    """Returns the messages that a value holds as JSON text, or [] if it is anything else."""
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


def variables_of(record: Record) -> dict[str, Json]:
    """Reads a record's own variables for the template, of which its documents are one."""
    variables = _arguments(record.get(ARGUMENTS))
    documents = _documents(record.get(DOCUMENTS))
    if documents and documents != variables.get(DOCUMENTS):
        variables[DOCUMENTS] = [*documents, *_documents(variables.get(DOCUMENTS))]
    return variables


def _as_json(variables: dict[str, Json]) -> str:
    if not variables:
        return "{}"
    return json.dumps(variables, default=str)


def _documents(stored: Json) -> list[Json]:
    """Brings the documents of a RAG chat to the form that templates read: a list of objects."""
    if is_blank(stored):
        return []
    stored = without_nulls(stored)
    if not isinstance(stored, list):
        stored = [stored]
    documents = []
    for entry in stored:
        if isinstance(entry, bytes):
            entry = entry.decode(errors="replace")
        try:
            objects = objects_of(entry)
        except MALFORMED:
            objects = [entry]
        for each in objects:
            documents.append(each if isinstance(each, dict) else {"text": each})
    return documents


def _arguments(stored: Json) -> dict[str, Json]:
    if is_blank(stored):
        return {}
    try:
        value = json.loads(stored) if isinstance(stored, str | bytes) else stored
        # Parquet gives every record the keys of all the others, as nulls.
        given = {key: each for key, each in (value or {}).items() if each is not None}
        if not given.keys() & RESERVED_ARGUMENTS:
            return json.loads(json.dumps(given, sort_keys=True))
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
