"""Direct preference optimization: a record is a prompt with a chosen and a rejected reply."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, common_prefix
from ..config import TaskSettings
from ..formats import Record
from ..rows import TOKENS, Array, Documents, Field, MismatchError, RowFormat, trimmed_table
from ..tokenizers import HuggingFace
from .chat.columns import (
    ARGUMENTS,
    DOCUMENTS,
    HISTORY,
    PROMPT_IDS,
    PROMPTS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    PairColumns,
    pair_columns,
)
from .chat.conversations import ConversationReader, variables_of, with_json_chats
from .chat.coverage import check_ignored
from .chat.messages import Message, is_blank
from .chat.prompts import is_quoted, refuse_unless_ignored, with_numbers_as_text, with_whole_prompt
from .chat.renderer import renderer_of
from .chat.template_files import find_templates
from .chat.variables import is_switch
from .columns import TokenColumns, as_text, holds_ids
from .inputs import Values
from .task import Task

_MASK = "mask"
# The columns that only a chat template can write, each with its name in `chat_ignore`.
_CHAT_COLUMNS = {
    **dict.fromkeys(SYSTEM_COLUMNS, "system"),
    **dict.fromkeys(TOOL_COLUMNS, "tools"),
    HISTORY: "content",
    DOCUMENTS: DOCUMENTS,
}


class PairRows(RowFormat):
    """The prompt padded on the left, then both replies padded on the right."""

    def __init__(self, row_length: int, prompt_length: int) -> None:
        length = 2 * row_length - prompt_length
        super().__init__(length, Field(_MASK))
        self.parts = {
            "prompt": slice(0, prompt_length),
            "chosen": slice(prompt_length, row_length),
            "rejected": slice(row_length, length),
        }
        self.columns_made = tuple(
            f"{part}_{kind}" for part in self.parts for kind in ("ids", "mask")
        )

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        columns = {name: each for name, each in fields.items() if name not in (TOKENS, _MASK)}
        for name, part in self.parts.items():
            columns[f"{name}_ids"] = fields[TOKENS][:, part]
            columns[f"{name}_mask"] = fields[_MASK][:, part]
        return columns

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        real = row[_MASK][0] > 0
        learnt = np.arange(self.length) >= self.parts["prompt"].stop
        return real, learnt


class _Pair(NamedTuple):
    """A record's texts or ids. The replies of a "text" or a "chat" begin with the prompt."""

    form: Literal["ids", "text", "chat"]
    prompt: Any  # None if it is whatever the two replies share
    chosen: Any
    rejected: Any


class _PairMessages(NamedTuple):
    """The messages that both replies follow, and those of each reply."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]


class _PairIds(NamedTuple):
    """The ids of a pair. The replies do not repeat the prompt."""

    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray

    @property
    def token_count(self) -> int:
        return len(self.prompt) + len(self.chosen) + len(self.rejected)


class DpoTask(Task):
    """Turns each pair into one document, which is a whole row with its padding."""

    is_random = False
    holds_the_gil = False

    def setup(self) -> None:
        inputs = self.inputs
        check_ignored(inputs.settings.template.ignored)
        self._reader = ConversationReader(inputs)
        self._tokens = TokenColumns(inputs)
        self._rows = self.row_format(inputs.settings)
        self._columns = None if self._reader.formatter else pair_columns(inputs.spec)
        if inputs.tokenizes and isinstance(inputs.tokenizer.reference, HuggingFace):
            # Plain texts need no template. A worker can use only the files that are read here.
            with contextlib.suppress(ConfigError):
                self.template_texts = find_templates(
                    inputs.settings.template, inputs.tokenizer
                ).fingerprinted

    def row_format(self, settings: TaskSettings) -> PairRows:
        return PairRows(settings.row_length, settings.prompt_length)

    def read(self, record: Record, rng: Any) -> _Pair:
        columns = self._columns
        if columns is None:
            record = self._reader.formatted(record)
            columns = self._formatted_columns(record)
        if not self.inputs.tokenizes:
            return self._stored_ids(record, columns)

        record = with_numbers_as_text(record, columns.names)
        record = with_json_chats(record, columns.names)
        if columns.prompt in ("", HISTORY):
            prompt = self._unnamed_prompt(record, columns) or columns.prompt
            columns = columns._replace(prompt=prompt)
        if columns.prompt:
            record = with_numbers_as_text(record, columns.names)
            record = with_json_chats(record, columns.names)
            record = with_whole_prompt(record, columns.prompt, columns.inputs, self.inputs)
        if self._is_chat(record, columns):
            return self._render(record, columns)
        return self._plain_texts(record, columns)

    def _stored_ids(self, record: Record, columns: PairColumns) -> _Pair:
        if columns.inputs:
            raise MismatchError(
                f"holds ids, to which no {columns.inputs[0]!r} can be added. Take it out of "
                f"{self.inputs.spec.columns_key}"
            )
        prompt = None
        if columns.prompt:
            prompt = self._tokens.read(record, columns.prompt)
        chosen = self._tokens.read(record, columns.chosen)
        rejected = self._tokens.read(record, columns.rejected)
        if prompt is None:
            for name in PROMPT_IDS:
                if name in columns.names or not holds_ids(record.get(name)):
                    continue
                unnamed = self._tokens.read(record, name)
                if not _starts_with(chosen, unnamed) or not _starts_with(rejected, unnamed):
                    refuse_unless_ignored(name, self.inputs)
        return _Pair(form="ids", prompt=prompt, chosen=chosen, rejected=rejected)

    def _plain_texts(self, record: Record, columns: PairColumns) -> _Pair:
        prompt = None
        if columns.prompt:
            prompt = self._tokens.read(record, columns.prompt)
        opening = prompt or ""
        chosen = f"{opening}{self._tokens.read(record, columns.chosen)}"
        rejected = f"{opening}{self._tokens.read(record, columns.rejected)}"
        return _Pair(form="text", prompt=prompt, chosen=chosen, rejected=rejected)

    def _unnamed_prompt(self, record: Record, columns: PairColumns) -> str:
        """Finds the column of a prompt that the config does not name and the replies lack."""
        held = [name for name in PROMPTS if not is_blank(record.get(name))]
        column = next((name for name in held if name not in columns.names), "")
        if not column:
            return ""
        chosen = self._reader.messages_in(record, columns.chosen, "assistant")
        rejected = self._reader.messages_in(record, columns.rejected, "assistant")
        record = with_numbers_as_text(record, [column])
        given = self._reader.messages_in(record, column, "user")
        said = [message["content"] for message in given]
        if columns.prompt and is_quoted(said, record.get(columns.prompt)):
            return ""  # The history ends with it.

        shared = _shared_messages(chosen, rejected)
        if shared:  # The replies are whole conversations, so there is no place for another prompt.
            if not is_quoted(said, chosen[:shared]):
                refuse_unless_ignored(column, self.inputs)
            return ""
        texts = [record[columns.chosen], record[columns.rejected]]
        are_texts = all(isinstance(text, str | bytes) for text in texts)
        if are_texts:
            opening = os.path.commonprefix([chosen[0]["content"], rejected[0]["content"]])
            if is_quoted(said, opening):
                return ""
        return column

    def _formatted_columns(self, record: Record) -> PairColumns:
        """Finds the columns in what the formatting function gave: the usual ones, or the named."""
        if "chosen" in record and "rejected" in record:
            prompt = "prompt" if "prompt" in record else ""
            with contextlib.suppress(ConfigError):
                named = pair_columns(self.inputs.spec).prompt
                if not prompt and named in record:
                    prompt = named
            return PairColumns(prompt=prompt, chosen="chosen", rejected="rejected")
        if not all(name in record for name in self.inputs.spec.columns):
            raise MismatchError(
                "gets no 'chosen' and 'rejected' from formatting_func_path. Return a dict with them"
            )
        return pair_columns(self.inputs.spec)

    def _is_chat(self, record: Record, columns: PairColumns) -> bool:
        """Whether a pair goes through the chat template.

        Plain texts do so only if the config names a column that needs it. If that were left to
        each record, one source would mix two formats.
        """
        if any(_holds_messages(record.get(name)) for name in columns.names):
            return True
        spec = self.inputs.spec
        others = [name for name in _CHAT_COLUMNS if name not in columns.names]
        held = [name for name in others if not is_blank(record.get(name)) and record[name] != "[]"]
        if columns.prompt and any(name in spec.columns for name in (*others, ARGUMENTS)):
            return True
        kinds = {name: _CHAT_COLUMNS[name] for name in held}
        variables = variables_of({ARGUMENTS: record.get(ARGUMENTS)})
        if not all(is_switch(name, value) for name, value in variables.items()):
            kinds[ARGUMENTS] = ARGUMENTS
        for name, kind in kinds.items():
            if kind not in self.inputs.settings.template.ignored:
                raise MismatchError(
                    f"has a column {name!r}, which only a chat template can write, but its pair is "
                    f"plain text. Name it and a prompt in {spec.columns_key} to use the template, "
                    f"or set chat_ignore=[{kind}] to train without it"
                )
        return False

    def _render(self, record: Record, columns: PairColumns) -> _Pair:
        """Puts a pair through the chat template."""
        spec = self.inputs.spec
        given = []
        if columns.prompt:
            given = self._reader.messages_in(record, columns.prompt, "user")
        stored = _PairMessages(
            prompt=given,
            chosen=self._reader.messages_in(record, columns.chosen, "assistant"),
            rejected=self._reader.messages_in(record, columns.rejected, "assistant"),
        )
        pair = _split(stored, spec.columns_key)
        others = {name: value for name, value in record.items() if name not in columns.names}
        conversation = self._reader.conversation(others, pair.prompt, [])
        renderer = renderer_of(self.inputs.settings.template, self.inputs.tokenizer)
        chat_format = renderer.format_of(conversation)
        texts = chat_format.pair_texts(conversation, pair.chosen, pair.rejected)
        prompt, chosen, rejected = [as_text(text, columns.chosen, spec) for text in texts]
        return _Pair(form="chat", prompt=prompt, chosen=chosen, rejected=rejected)

    def encode(self, values: Values) -> Documents:
        """Lays each pair out as a row. A long prompt keeps its end, and a long reply its start."""
        length = self._rows.length
        prompt_stop = self._rows.parts["prompt"].stop
        rejected_start = self._rows.parts["rejected"].start
        reply_length = rejected_start - prompt_stop

        ids = np.zeros((len(values), length), np.int32)
        is_real = np.zeros(ids.shape, bool)
        padding = np.zeros(len(values), np.int64)
        cut_tokens = np.zeros(len(values), np.int64)
        is_spoilt = np.zeros(len(values), bool)
        for row, whole in enumerate(self._ids(values)):
            kept = _PairIds(
                prompt=whole.prompt[-prompt_stop:],
                chosen=whole.chosen[:reply_length],
                rejected=whole.rejected[:reply_length],
            )
            starts = (prompt_stop - len(kept.prompt), prompt_stop, rejected_start)
            for start, part in zip(starts, kept, strict=True):
                ids[row, start : start + len(part)] = part
                is_real[row, start : start + len(part)] = True
            padding[row] = length - kept.token_count
            cut_tokens[row] = whole.token_count - kept.token_count
            if max(len(whole.chosen), len(whole.rejected)) > reply_length:
                is_spoilt[row] = np.array_equal(kept.chosen, kept.rejected)

        offsets = np.arange(len(values) + 1) * length
        fields = {
            TOKENS: Ragged.cut(ids.ravel(), offsets),
            _MASK: Ragged.cut(is_real.ravel(), offsets),
        }
        trimmed = trimmed_table(added_padding=padding, cut_tokens=cut_tokens)
        return Documents(fields=fields, trimmed=trimmed, is_spoilt=is_spoilt)

    def _ids(self, pairs: list[_Pair]) -> list[_PairIds]:
        """Gives each pair's ids. Those of one form are tokenized together."""
        found: dict[int, _PairIds] = {}
        for form in ("ids", "text", "chat"):
            rows = [row for row, pair in enumerate(pairs) if pair.form == form]
            ids = self._ids_of_one_form([pairs[row] for row in rows], form)
            found.update(zip(rows, ids, strict=True))
        return [found[row] for row in range(len(pairs))]

    def _ids_of_one_form(self, pairs: list[_Pair], form: str) -> list[_PairIds]:
        # A template writes its own BOS and EOS. No EOS stands between a prompt and its reply.
        is_text = form == "text"
        given = [pair.prompt for pair in pairs if pair.prompt is not None]
        prompts = iter(self._encode(given, "prompt", opens=is_text, closes=False))
        all_chosen = self._encode([pair.chosen for pair in pairs], "chosen", is_text, is_text)
        all_rejected = self._encode([pair.rejected for pair in pairs], "rejected", is_text, is_text)
        found = []
        for pair, chosen, rejected in zip(pairs, all_chosen, all_rejected, strict=True):
            if pair.prompt is None:
                found.append(_cut_after_prompt(chosen, chosen, rejected))
            elif form == "ids":
                found.append(_PairIds(prompt=next(prompts), chosen=chosen, rejected=rejected))
            else:
                found.append(_cut_after_prompt(next(prompts), chosen, rejected))
        return found

    def _encode(self, values: Values, part: str, opens: bool, closes: bool) -> list[np.ndarray]:
        if not values:
            return []
        column = getattr(self._columns, part, "") or part  # for errors
        return list(self._tokens.encode(values, column, opens, closes))


def _holds_messages(value: object) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def _starts_with(ids: Any, prefix: Any) -> bool:
    return np.array_equal(ids[: len(prefix)], prefix)


def _cut_after_prompt(prompt: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> _PairIds:
    """Splits two whole sequences where the first of them stops following the prompt."""
    shared = min(common_prefix(prompt, chosen), common_prefix(prompt, rejected))
    return _PairIds(prompt=prompt[:shared], chosen=chosen[shared:], rejected=rejected[shared:])


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Counts the messages with which both start. Each keeps at least its last as its own."""
    most = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)


def _split(stored: _PairMessages, columns_key: str) -> _PairMessages:
    """Parts the prompt from the replies. Whole conversations hold it as the messages they share."""
    given, chosen, rejected = stored
    if not chosen or not rejected:
        raise MismatchError("has a reply with no messages")
    count = _shared_messages(chosen, rejected)
    said = [(message["role"], message["content"]) for message in chosen[:count]]
    share_prompt = count and all((each["role"], each["content"]) in said for each in given)
    if given and not share_prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return stored
    if not share_prompt:
        raise MismatchError(
            "has replies that are neither the assistant's alone, nor conversations that share its "
            f"prompt. Set {columns_key} to the prompt and the two replies, or to two conversations "
            "that start alike"
        )
    return _PairMessages(prompt=chosen[:count], chosen=chosen[count:], rejected=rejected[count:])
