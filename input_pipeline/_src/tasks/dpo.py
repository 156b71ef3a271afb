"""Direct preference optimization: a record is a prompt with a chosen and a rejected reply."""

from collections.abc import Mapping

import numpy as np

from ..base import ConfigError, Ragged, common_prefix
from ..config import TaskSettings
from ..formats import Record
from .columns import TokenColumns
from .task import TOKENS, Array, Documents, Field, RowFormat, Task, TaskInputs, Values

_MASK = "mask"


class PairRows(RowFormat):
    """The prompt padded on the left, then both replies padded on the right."""

    def __init__(self, row_length: int, prompt_length: int) -> None:
        length = 2 * row_length - prompt_length
        super().__init__(length, Field(_MASK, (length,)))
        self.parts = {
            "prompt": slice(0, prompt_length),
            "chosen": slice(prompt_length, row_length),
            "rejected": slice(row_length, length),
        }

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        kinds = {"ids": fields[TOKENS], "mask": fields[_MASK]}
        return {f"{name}_{kind}": kinds[kind][:, part] for name, part in self.parts.items() for kind in kinds}

    def real_and_learnt(self, row: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return row[_MASK] > 0, np.arange(self.length) >= self.parts["prompt"].stop


class DpoTask(Task):
    """A document is a whole row."""

    def __init__(self, inputs: TaskInputs, columns: type[TokenColumns] = TokenColumns) -> None:
        super().__init__(inputs)
        if len(inputs.spec.columns) not in (2, 3):
            raise ConfigError(
                f"{inputs.spec.columns_key}={list(inputs.spec.columns)}, but use_dpo needs "
                "[prompt, chosen, rejected] or [chosen, rejected]."
            )
        self._names, self._columns = inputs.spec.columns, columns(inputs)
        self._rows = self.row_format(inputs.settings)

    @staticmethod
    def row_format(settings: TaskSettings) -> PairRows:
        return PairRows(settings.row_length, settings.prompt_length)

    def read(self, record: Record) -> list[str | np.ndarray]:
        return [self._columns.read(record, name) for name in self._names]

    def encode(self, values: Values) -> Documents:
        # A reply goes on from its prompt, so neither an EOS nor a BOS stands between the two.
        edges = [(True, False), (False, True), (False, True)] if len(self._names) == 3 else [(True, True)] * 2
        columns = [
            self._columns.encode([each[i] for each in values], name, *edges[i]) for i, name in enumerate(self._names)
        ]
        prompt, chosen, rejected = self._rows.parts.values()
        ids, reply_length = np.zeros((len(values), self._rows.length), np.int32), chosen.stop - chosen.start
        real, padded = np.zeros(ids.shape, bool), np.zeros((len(ids), 2), np.int64)
        for row, parts in enumerate(zip(*columns, strict=True)):
            if len(parts) == 2:
                shared = common_prefix(*parts)
                parts = (parts[0][:shared], parts[0][shared:], parts[1][shared:])
            kept = (parts[0][-prompt.stop :], parts[1][:reply_length], parts[2][:reply_length])
            for at, part in zip((prompt.stop - len(kept[0]), chosen.start, rejected.start), kept, strict=True):
                ids[row, at:][: len(part)], real[row, at:][: len(part)] = part, True
            padded[row] = np.array([self._rows.length, sum(map(len, parts))]) - sum(map(len, kept))
        offsets = np.arange(len(ids) + 1) * self._rows.length
        return Documents({TOKENS: Ragged.cut(ids.ravel(), offsets), _MASK: Ragged.cut(real.ravel(), offsets)}, padded)
