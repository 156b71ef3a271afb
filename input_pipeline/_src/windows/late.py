"""Loads the late fields of one row, such as its images, from what its window holds for them."""

from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, describe
from ..rows import LATE, array_of, late_values
from .encoded import Window
from .maker import WindowMaker


class LateRow(NamedTuple):
    """What a window holds for the late fields of one row."""

    stored: np.ndarray  # the row's entry in the field `LATE`; empty if the row is
    file: int = 0  # These two name its record in an error.
    record: int = 0

    @classmethod
    def of(cls, window: Window, row: int) -> "LateRow":
        rows = window.rows
        stored = rows.field(LATE)[row]
        if not len(stored):
            return cls(stored)
        document = rows.pieces[rows.first_pieces[row], 0]
        file, record = window.origins[document, :2].tolist()
        return cls(stored, file, record)


def load_late_fields(maker: WindowMaker, row: LateRow) -> dict[str, np.ndarray]:
    """Returns the words of each field that the task's `load` gives."""
    values = late_values(row.stored)
    if not values:
        return {}
    try:
        with maker.metrics.stage("decode", maker.spec.name):
            loaded = maker.task.load(values)
            return {name: _words_of(maker, name, value) for name, value in loaded.items()}
    except ConfigError:
        raise
    except Exception as error:
        raise DataError(
            f"{maker.files.where(row.file, row.record)}: the task's `load` failed "
            f"({describe(error)}). It is too late to skip the record there, so refuse it in `read`."
        ) from error


def _words_of(maker: WindowMaker, name: str, value: object) -> np.ndarray:
    for field in maker.task.rows.fields:
        if field.late and field.name == name:
            array = array_of(value, field, field.shape)
            return field.to_words(np.ascontiguousarray(array).ravel())
    raise ConfigError(f"`load` gave {name!r}, which is not among the task's late fields.")
