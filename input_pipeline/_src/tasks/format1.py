"""The tasks as the first release had them, to learn what one of its states has delivered. None makes a batch."""

import json
from typing import Any

import numpy as np

from ..base import Json, Ragged, describe, order
from ..formats import Record
from .chat_template import Message
from .columns import TokenColumns, as_text, mask_of
from .conversation import ConversationParser
from .documents import BadRecordError, Documents
from .dpo import DpoTask
from .fields import TOKENS
from .pretrain import PretrainTask
from .sft import RenderedChat, SftTask
from .task import Task, TaskInputs, Values

_STAND_IN = {"role": "assistant", "content": "\ue000\ue001"}


def format_1_fingerprint(task: Task) -> str:
    if not task.inputs.tokenizes:
        return ""
    specials = _specials(task.inputs).values()
    return order.fingerprint(task.inputs.tokenizer.files.fingerprint, *specials, task.template_texts["default"])


def format_1_task(task: Task) -> Task:
    tasks = {"pretrain": _PretrainTask(), "dpo": _DpoTask(), "sft": _SftTask()}
    return tasks[task.inputs.settings.name].bound(task.inputs)


def _specials(inputs: TaskInputs) -> dict[str, int | None]:
    """The model's config.json was not read."""
    reference = inputs.tokenizer.reference
    bos, eos = getattr(reference, "own_specials", (reference.bos, reference.eos))
    return {"bos": bos, "eos": eos}


class _Columns(TokenColumns):
    """Padding was kept, and every text had both special tokens."""

    def _special(self, inputs: TaskInputs, name: str) -> list[int]:
        return [id for id in super()._special(inputs, name) if id == _specials(inputs)[name]]

    def read(self, record: Record, column: str) -> str | np.ndarray:
        return super().read({key: record[key] for key in record if key == column or key != mask_of(column)}, column)

    def encode(self, values: Values, column: str, opens: bool = True, closes: bool = True) -> Ragged:
        return super().encode(values, column)


class _PretrainTask(PretrainTask):
    columns_type = _Columns


class _DpoTask(DpoTask):
    """Lists of messages were bad records."""

    columns_type = _Columns

    def read(self, record: Record, rng: Any) -> list[str | np.ndarray]:
        return [self._columns.read(record, name) for name in self._names]


class _Parser(ConversationParser):
    """Messages and tools went to the template as they were stored."""

    def from_sharegpt(self, message: Message) -> Message:
        return message

    def with_json_chats(self, record: Record) -> Record:
        return record

    def tidy(self, message: Message) -> Message:
        return message

    def tidy_tools(self, tools: Json) -> Json:
        return tools


class _SftTask(SftTask):
    """Only the tokens matter here, and which records were bad."""

    parser_type = _Parser

    def read(self, record: Record, rng: Any) -> RenderedChat | None:
        parser, render = self._conversations, self._renderer.variant("default", "{}")[0].render
        messages, tools, *_ = parser.parse(record)
        if not messages:
            return None
        try:
            tools = json.loads(tools) if isinstance(tools, str | bytes) else tools
            text = render(messages, tools)
            if self._renderer.finds_replies:  # Each reply was found by replacing it.
                replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
                texts = [render([*messages[:i], _STAND_IN, *messages[i + 1 :]], tools) for i in replies]
                if not any(_STAND_IN["content"] in each for each in texts):
                    raise ValueError("it has no reply")
        except Exception as error:
            raise BadRecordError(f"was refused by the first release ({describe(error)})") from None
        return RenderedChat(as_text(text, parser.columns[0], self.inputs.spec), [])

    def encode(self, values: Values) -> Documents:
        return Documents({TOKENS: Ragged.of(self._tokenizer.encode([chat.text for chat in values]))})
