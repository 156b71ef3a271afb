"""`extra_columns`: numbers of a record that follow its tokens into the batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged, suggest
from ..formats import DataFile, Record
from ..rows import BadRecordError, Documents, Field, MismatchError, array_of
from .columns import mask_of
from .task import Task, Values, WrappingTask


class _ValueWithExtras(NamedTuple):
    """What is taken from one record."""

    value: Any  # the inner task's
    extras: dict[str, Any]  # by column: one number, or one for each token


def numbers_of(record: Record, name: str, format: type[DataFile]) -> Any:
    """Returns the number or the list of numbers in a column, however the format spells it."""
    if name not in record:
        problem = f"has no column {name!r} for extra_columns.{suggest(name, map(str, record))}"
        raise MismatchError(problem.rstrip("."))
    if record[name] is None:
        raise BadRecordError(f"has null in the column {name!r}")
    return format.as_numbers(record[name])


class WithExtraColumns(WrappingTask):
    """Adds a field for each extra column to the documents of another task."""

    def __init__(self, inner: Task, dtypes: Mapping[str, str]) -> None:
        super().__init__(inner)
        self.fields = [Field(name, dtype=np.dtype(dtype).type) for name, dtype in dtypes.items()]
        self.is_random = inner.is_random

    def read(self, record: Record, rng: Any) -> _ValueWithExtras | None:
        value = self.inner.read(record, rng)
        if value is None:
            return None
        format = self.inputs.file_class
        extras = {field.name: numbers_of(record, field.name, format) for field in self.fields}
        if not self.inputs.tokenizes:
            extras = _without_padding(extras, record.get(mask_of(self.data_columns[0])))
        return _ValueWithExtras(value=value, extras=extras)

    def encode(self, values: Values) -> Documents:
        documents = self.inner.documents([each.value for each in values])
        owners = documents.owner_of_each().tolist()
        lengths = documents.tokens.lengths.tolist()
        fields = dict(documents.fields)
        for field in self.fields:
            arrays = [
                array_of(values[owner].extras[field.name], field, (length,))
                for owner, length in zip(owners, lengths, strict=True)
            ]
            fields[field.name] = Ragged.of(arrays)
        return documents._replace(fields=fields)


def _without_padding(extras: dict[str, Any], attention_mask: Any) -> dict[str, Any]:
    """Drops the numbers that go with padding, as the ids have lost theirs."""
    if attention_mask is None:
        return extras
    is_real = np.asarray(attention_mask) != 0
    unpadded = dict(extras)
    for name, numbers in extras.items():
        if np.shape(numbers) == is_real.shape:
            unpadded[name] = np.asarray(numbers)[is_real]
    return unpadded
