"""The rows of `mmap_npy` and `olmo_grain`, whose records are rows already."""

from typing import Any

import numpy as np

from ..base import Ragged
from ..formats import Column, Record, RecordBatch
from ..rows import TOKENS, Array, Documents, Field
from .columns import TokenColumns
from .task import Task, Values

_LAST_TARGET, _IS_CLEAN = "last_target", "is_clean"
_LONGEST_PERIOD, _MOST_REPEATS = 13, 32


class _StoredRows(Task):
    reads_token_files, is_random, holds_the_gil = True, False, False

    def read(self, record: Record, rng: Any) -> np.ndarray:
        return record[self.data_columns[0]]

    def read_all(self, batch: RecordBatch) -> Column | None:
        return Ragged.of(batch.stored)

    def _rows(self, values: Values, width: int) -> np.ndarray:
        return (
            TokenColumns(self.inputs).encode(values, self.data_columns[0]).values.reshape(-1, width)
        )

    def _documents(self, rows: np.ndarray, for_each: np.ndarray) -> Documents:
        """`for_each` has the value of the task's field for each row."""
        starts = np.arange(len(rows)) * rows.shape[1]
        attached = {
            self.fields[0].name: Ragged.cut(for_each.astype(np.int32), np.arange(len(rows) + 1))
        }
        return Documents(
            {TOKENS: Ragged(rows.ravel(), starts, starts + self.row_length)}, None, attached
        )


class MegatronSamples(_StoredRows):
    """A sample has one token more than the row, so that the last target is real."""

    fields = (Field(_LAST_TARGET, per="row"),)

    def __init__(self, unlearnt_input: int | None) -> None:
        self._unlearnt_input = unlearnt_input

    def encode(self, values: Values) -> Documents:
        rows = self._rows(values, self.row_length + 1)
        return self._documents(rows, rows[:, -1])

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        inputs, xp = batch["inputs"], batch["inputs"].__array_namespace__()
        learnt = batch["inputs_segmentation"] > 0
        if self._unlearnt_input is not None:
            learnt &= inputs != self._unlearnt_input
        targets = xp.concat([inputs[:, 1:], batch.pop(_LAST_TARGET)[:, None]], axis=1)
        return batch | {"targets": targets, "targets_segmentation": learnt.astype(xp.int32)}


class OlmoRows(_StoredRows):
    fields = (Field(_IS_CLEAN, per="row"),)

    def encode(self, values: Values) -> Documents:
        rows = self._rows(values, self.row_length)
        return self._documents(
            rows, ~have_repeats(rows) if self.inputs.settings.masks_repeats else np.ones(len(rows))
        )

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        del batch["targets_position"]
        batch["targets_segmentation"] *= batch.pop(_IS_CLEAN)[:, None]
        return batch


def have_repeats(rows: np.ndarray) -> np.ndarray:
    """For each row, whether some stretch of up to 13 tokens comes 32 times in a row.

    >>> have_repeats(np.array([[1, 2] * 32, [1, 2] * 31 + [1, 3]]))
    array([ True, False])
    """
    found = np.zeros(len(rows), bool)
    for period in range(1, min(_LONGEST_PERIOD, rows.shape[1] // _MOST_REPEATS) + 1):
        same = rows[:, period:] == rows[:, :-period]
        suspects = (np.packbits(same, axis=1) == 0xFF).any(
            axis=1
        )  # Any long run covers a whole byte.
        for row in np.flatnonzero(suspects & ~found):
            breaks = np.flatnonzero(np.concatenate([[True], ~same[row], [True]]))
            found[row] = np.diff(breaks).max() > (_MOST_REPEATS - 1) * period
    return found
