"""Loads the late fields of one row, such as its images, from what its window holds for them."""

import numpy as np

from ..base import ConfigError, DataError, describe
from ..rows import array_of, late_values
from .maker import WindowMaker


def load_late_fields(
    maker: WindowMaker, stored: np.ndarray, file: int, record: int
) -> dict[str, np.ndarray]:
    """Returns the words of each field that the task's `load` gives.

    `stored` is the row's entry in the field `LATE`. `file` and `record` name it in an error.
    """
    values = late_values(stored)
    if not values:
        return {}
    try:
        with maker.metrics.stage("decode"):
            loaded = maker.task.load(values)
            return {name: _words_of(maker, name, value) for name, value in loaded.items()}
    except ConfigError:
        raise
    except Exception as error:
        raise DataError(
            f"{maker.files.where(file, record)}: the task's `load` failed ({describe(error)}). It "
            "is too late to skip the record there, so refuse it in `read`."
        ) from error


def _words_of(maker: WindowMaker, name: str, value: object) -> np.ndarray:
    for field in maker.task.rows.fields:
        if field.late and field.name == name:
            array = array_of(value, field, field.shape)
            return field.to_words(np.ascontiguousarray(array).ravel())
    raise ConfigError(f"`load` gave {name!r}, which is not among the task's late fields.")
