"""Prompts for reinforcement learning: a record is a question or a chat that the model goes on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged
from ..config import TaskSettings
from ..formats import Record
from ..rows import (
    TOKENS,
    Array,
    Documents,
    Field,
    MismatchError,
    RowFormat,
    pickled_values,
    trimmed_table,
)
from .chat.columns import INPUTS, PromptColumns, prompt_columns
from .chat.conversations import Conversation, ConversationReader, chat_in_json
from .chat.coverage import LAST_REPLY, check_ignored
from .chat.prompts import with_numbers_as_text, with_whole_prompt
from .chat.renderer import renderer_of
from .chat.template_files import has_template
from .columns import TokenColumns, as_text
from .inputs import Values
from .task import Task

_LENGTH = Field("length of the prompt", per="row")  # No extra column is likely to have that name.
_TEXT = Field("prompts", dtype=np.object_, padding="", per="row")


class PromptRows(RowFormat):
    """One prompt a row. It travels without padding, and is then moved to the end of its row."""

    columns_made = ("prompt_ids", "prompt_mask")

    def __init__(self, length: int, *fields: Field) -> None:
        super().__init__(length, _LENGTH, *fields)

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        further = dict(fields)
        tokens = further.pop(TOKENS)
        xp = tokens.__array_namespace__()
        padding = self.length - further.pop(_LENGTH.name)
        places = xp.arange(self.length) - padding[:, None]  # in the prompt; below 0 for padding
        is_real = places >= 0
        ids = xp.take_along_axis(tokens, xp.maximum(places, 0), axis=1)
        return further | {
            "prompt_ids": xp.where(is_real, ids, 0),
            "prompt_mask": is_real.astype(xp.int32),
        }

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        is_real = np.arange(self.length) < row[_LENGTH.name][0]
        return is_real, np.zeros(self.length, bool)


class PromptTask(Task):
    """Writes each prompt with the chat template, up to where the assistant's reply begins.

    A tokenizer that has no template takes a text as it is, after its BOS.
    """

    is_random = False

    def setup(self) -> None:
        inputs = self.inputs
        template = inputs.settings.template
        check_ignored(template.ignored)
        self._reader = ConversationReader(inputs)
        self._tokens = TokenColumns(inputs, uses_eos=False)
        self._columns = PromptColumns(prompt="prompt")
        if not self._reader.formatter:
            self._columns = prompt_columns(inputs.spec)
        self._has_template = inputs.tokenizes and has_template(template, inputs.tokenizer)
        if self._has_template:
            self.template_texts = renderer_of(template, inputs.tokenizer).templates.fingerprinted
        self._decoder = None
        if inputs.tokenizes or inputs.settings.tokenizer.path:
            self._decoder = inputs.tokenizer.reference

    def row_format(self, settings: TaskSettings) -> PromptRows:
        if settings.is_for_devices:
            return PromptRows(settings.row_length)
        return PromptRows(settings.row_length, _TEXT)

    def read(self, record: Record, rng: Any) -> str | np.ndarray | None:
        """Returns the prompt's text, or its stored ids."""
        if self._reader.formatter:
            record = self._formatted(record)
        if not self.inputs.tokenizes:
            return self._tokens.read(record, self._columns.prompt)
        conversation = self._conversation(record)
        if not conversation.messages:
            return None
        if not self._has_template and _is_bare_text(conversation):
            return conversation.messages[0]["content"]
        renderer = renderer_of(self.inputs.settings.template, self.inputs.tokenizer)
        text = renderer.format_of(conversation).text(conversation, add_generation_prompt=True)
        return as_text(text, self._columns.prompt, self.inputs.spec)

    def _formatted(self, record: Record) -> Record:
        """Runs the formatting function, which may give messages or a record with a `prompt`."""
        formatted = self._reader.formatted(record)
        for name in ("prompt", "messages"):
            if formatted.get(name) is not None:
                return {**formatted, self._columns.prompt: formatted[name]}
        raise MismatchError("gets no prompt from formatting_func_path. Return {'prompt': ...}")

    def _conversation(self, record: Record) -> Conversation:
        column = self._columns.prompt
        # An `input` that the config sends along beside the prompt is no part of it.
        beside = set(INPUTS).intersection(self.inputs.settings.extra_columns)
        beside -= {column, *self._columns.inputs}
        record = {name: value for name, value in record.items() if name not in beside}
        record = with_numbers_as_text(record, [column])
        chat = chat_in_json(record.get(column))
        if chat:
            record = {**record, column: chat}
        record = with_whole_prompt(record, column, self._columns.inputs, self.inputs)
        messages = self._reader.messages_in(record, column, "user")
        if messages and messages[-1]["role"] == "assistant":
            messages = self._without_last_reply(messages)
        return self._reader.conversation(record, messages, [])

    def _without_last_reply(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Refuses a chat that holds its own answer, unless `chat_ignore` says to take that off."""
        ignored = self.inputs.settings.template.ignored
        if LAST_REPLY not in ignored:
            raise MismatchError(
                "ends with the assistant's reply, which a prompt would give away. To ask for it "
                f"anew, set chat_ignore=[{', '.join([*ignored, LAST_REPLY])}]"
            )
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return messages

    def encode(self, values: Values) -> Documents:
        """Tokenizes the prompts. One that is longer than a row keeps its end."""
        # A template writes its own BOS.
        whole = self._tokens.encode(values, self._columns.prompt, opens=not self._has_template)
        cut_tokens = np.maximum(whole.lengths - self.row_length, 0)
        kept = Ragged(whole.values, whole.starts + cut_tokens, whole.stops)
        lengths = kept.lengths.astype(np.int32)
        attached = {_LENGTH.name: Ragged.cut(lengths, np.arange(len(lengths) + 1))}
        if _TEXT in self.rows.object_fields:
            prompts = map(_Prompt, values, kept, cut_tokens > 0)
            attached[_TEXT.name] = pickled_values([self._text_of(each) for each in prompts])
        trimmed = trimmed_table(added_padding=np.zeros_like(cut_tokens), cut_tokens=cut_tokens)
        return Documents(fields={TOKENS: kept}, trimmed=trimmed, attached=attached)

    def _text_of(self, prompt: "_Prompt") -> str | None:
        """Returns the text of the ids that are kept. Ids with no tokenizer have none."""
        if isinstance(prompt.value, str) and not prompt.is_cut:
            return prompt.value
        if self._decoder is None:
            return None
        return self._decoder.decode(prompt.kept_ids.tolist())


class _Prompt(NamedTuple):
    value: str | np.ndarray  # as `read` gave it
    kept_ids: np.ndarray
    is_cut: bool


def _is_bare_text(conversation: Conversation) -> bool:
    """Whether a chat is one text of the user's and nothing else, so that it needs no template."""
    content = conversation.messages[0]["content"]
    bare = Conversation([{"role": "user", "content": content}], context=conversation.context)
    return isinstance(content, str) and conversation == bare
