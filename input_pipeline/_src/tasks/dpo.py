"""Direct preference optimization: a record is a prompt with a chosen and a rejected reply."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, common_prefix
from ..config import TaskSettings
from ..formats import Record
from ..tokenizers import HuggingFace
from .chat_template import Message, find_templates
from .chats import renderer_of
from .columns import TokenColumns, as_text
from .conversation import ConversationParser
from .documents import Documents, MisfitError
from .fields import TOKENS, Array, Field, RowFormat
from .task import Task, Values

_MASK = "mask"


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

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        kinds = {"ids": fields[TOKENS], "mask": fields[_MASK]}
        return {f"{name}_{kind}": kinds[kind][:, part] for name, part in self.parts.items() for kind in kinds}

    def real_and_learnt(self, row: Mapping[str, Array], batch: Mapping[str, Array]) -> tuple[np.ndarray, np.ndarray]:
        return row[_MASK][0] > 0, np.arange(self.length) >= self.parts["prompt"].stop


class _Rendered(NamedTuple):
    """The text of the prompt, and of the whole conversation with each reply."""

    prompt: str
    chosen: str
    rejected: str


class DpoTask(Task):
    """A document is a whole row."""

    is_random = holds_the_gil = False
    columns_type = TokenColumns

    def setup(self) -> None:
        inputs, self._parser = self.inputs, ConversationParser(self.inputs)
        self._names, self._columns = self._parser.columns, self.columns_type(inputs)
        if len(self._names) not in (2, 3):
            raise ConfigError(
                f"{inputs.spec.columns_key}={list(inputs.spec.columns)}, but use_dpo needs "
                "[prompt, chosen, rejected] or [chosen, rejected]."
            )
        self._template, self._rows = (
            inputs.settings.template._replace(completion_only=False),
            self.row_format(inputs.settings),
        )
        if inputs.tokenizes and isinstance(inputs.tokenizer.reference, HuggingFace):
            with contextlib.suppress(ConfigError):  # A worker can use only the files that have been read here.
                find_templates(self._template, inputs.tokenizer)

    def row_format(self, settings: TaskSettings) -> PairRows:
        return PairRows(settings.row_length, settings.prompt_length)

    def read(self, record: Record, rng: Any) -> list[str | np.ndarray] | _Rendered:
        record = self._parser.with_json_chats(record) if self.inputs.tokenizes else record
        if self.inputs.tokenizes and any(_is_messages(record.get(name)) for name in self._names):
            return self._render(record)
        return [self._columns.read(record, name) for name in self._names]

    def _render(self, record: Record) -> _Rendered:
        given = self._parser.side(record, "user", self._names[0]) if len(self._names) == 3 else []
        prompt, *replies = _split(given, *(self._parser.side(record, "assistant", name) for name in self._names[-2:]))
        renderer = renderer_of(self._template, self.inputs.tokenizer)

        def text(messages: list[Message], asks: bool = False) -> str:
            rendered, _ = renderer.render(self._parser.with_settings(record, messages), asks)
            return as_text(rendered, self._names[0], self.inputs.spec)

        return _Rendered(text(prompt, prompt[-1]["role"] != "assistant"), *(text(prompt + each) for each in replies))

    def _parts(self, values: Values) -> list[tuple[np.ndarray, ...]]:
        """Each record's prompt, chosen reply and rejected reply."""
        # A reply goes on from its prompt, so neither an EOS nor a BOS stands between the two.
        edges = [(True, False), (False, True), (False, True)] if len(self._names) == 3 else [(True, True)] * 2
        texts = [each for each in values if not isinstance(each, _Rendered)]
        columns = [self._columns.encode([each[i] for each in texts], n, *edges[i]) for i, n in enumerate(self._names)]
        chats = [text for each in values if isinstance(each, _Rendered) for text in each]
        plain, rendered = zip(*columns, strict=True), iter(self._columns.encode(chats, self._names[0], False, False))
        found = []
        for each in values:
            parts = tuple(itertools.islice(rendered, 3)) if isinstance(each, _Rendered) else next(plain)
            if len(parts) == 2 or isinstance(each, _Rendered):
                shared = min(common_prefix(parts[0], whole) for whole in parts[1:])
                parts = (parts[0][:shared], parts[-2][shared:], parts[-1][shared:])
            found.append(parts)
        return found

    def encode(self, values: Values) -> Documents:
        prompt, chosen, rejected = self._rows.parts.values()
        ids, reply_length = np.zeros((len(values), self._rows.length), np.int32), chosen.stop - chosen.start
        real, padded = np.zeros(ids.shape, bool), np.zeros((len(ids), 2), np.int64)
        for row, parts in enumerate(self._parts(values)):
            kept = (parts[0][-prompt.stop :], parts[1][:reply_length], parts[2][:reply_length])
            for at, part in zip((prompt.stop - len(kept[0]), chosen.start, rejected.start), kept, strict=True):
                ids[row, at:][: len(part)], real[row, at:][: len(part)] = part, True
            padded[row] = np.array([self._rows.length, sum(map(len, parts))]) - sum(map(len, kept))
        offsets = np.arange(len(ids) + 1) * self._rows.length
        return Documents({TOKENS: Ragged.cut(ids.ravel(), offsets), _MASK: Ragged.cut(real.ravel(), offsets)}, padded)


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _split(given: list[Message], chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
    """The prompt and the two replies. Whole conversations hold the prompt themselves, as the messages they share."""
    if not chosen or not rejected:
        raise MisfitError("has a reply with no messages")
    repeats = all(len(reply) > len(given) and reply[: len(given)] == given for reply in (chosen, rejected))
    if given and not repeats and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return given, chosen, rejected
    most = min(len(chosen), len(rejected)) - 1
    count = next((i for i in range(most) if chosen[i] != rejected[i]), most)
    said = [(message["role"], message["content"]) for message in chosen[:count]]
    if not count or any((message["role"], message["content"]) not in said for message in given):
        raise MisfitError("has replies that are neither the assistant's alone, nor conversations that share its prompt")
    return chosen[:count], chosen[count:], rejected[count:]
