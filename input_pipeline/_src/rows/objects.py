"""Fields that hold any Python value, one for each row, such as a prompt's text or its answer.

Documents and rows hold each value pickled. No device can take them, so only a batch of NumPy
arrays has these columns.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from ..base import Blobs
from .fields import Field

_NUMBER_TYPES = (bool, int, float, np.bool_, np.number)


def pickled_values(values: Sequence[Any]) -> Blobs:
    """Makes a field's entry in `Documents.attached`."""
    return Blobs.join([cloudpickle.dumps(value) for value in values])


def object_column(field: Field, stored: Sequence[Any]) -> np.ndarray:
    """Makes a column from each row's pickle, which is empty if the row has no value.

    Numbers that are all of one type give an array of that type, whose padding is 0. All else
    gives an array of objects.

    >>> field = Field("answer", dtype=object).checked("a task")
    >>> object_column(field, [pickle.dumps(0.1), b""]).tolist()
    [0.1, 0.0]
    >>> object_column(field, [pickle.dumps(7), pickle.dumps([1, 2]), b""]).tolist()
    [7, [1, 2], None]
    """
    values = {row: pickle.loads(each) for row, each in enumerate(stored) if len(each)}
    types = {type(value) for value in values.values()}
    if len(types) == 1 and issubclass(types.pop(), _NUMBER_TYPES):
        numbers = np.array(list(values.values()))
        if numbers.tolist() == list(values.values()):  # NumPy may round very large integers.
            column = np.zeros(len(stored), numbers.dtype)
            column[list(values)] = numbers
            return column
    column = np.empty(len(stored), object)
    for row in range(len(stored)):
        column[row] = values.get(row, field.padding)
    return column
