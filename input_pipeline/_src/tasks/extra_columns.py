"""`extra_columns`: values of a record that go with its document into the batch.

Numbers follow the tokens of a document. A prompt or a pair has one number for its row. A column of
the dtype `any` holds whatever the record does, one value for each row.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, suggest
from ..config import TaskSettings
from ..formats import DataFile, Record
from ..rows import (
    BadRecordError,
    CausalRows,
    Documents,
    Field,
    MismatchError,
    RowFormat,
    array_of,
    pickled_values,
)
from .columns import mask_of
from .inputs import Values
from .task import Task, WrappingTask

_ANY = "any"
_DTYPES = {"int32": np.int32, "float32": np.float32, _ANY: np.object_}


class SampledRecord(NamedTuple):
    """One of the first records of a source, after its transforms."""

    record: Record
    file_class: type[DataFile]


class _ValueWithExtras(NamedTuple):
    """What is taken from one record."""

    value: Any  # the inner task's
    extras: dict[str, Any]  # by column


def dtype_of(
    column: str,
    samples: Sequence[SampledRecord],
    rows: RowFormat,
    packs: bool,
    is_for_devices: bool,
) -> str:
    """Chooses the dtype of an extra column that the config gives none.

    `rows` are those that the sources' tasks make without the extra columns, and `packs` says
    whether documents share them.
    """
    held = [sample for sample in samples if sample.record.get(column) is not None]
    kinds = set()
    for sample in held:
        with contextlib.suppress(ValueError):  # Lists of unequal lengths make no array.
            values = np.asarray(sample.file_class.as_numbers(sample.record[column]))
            if values.size:
                kinds.add(values.dtype.kind)
    has_numbers = not kinds.isdisjoint("biuf")
    if not isinstance(rows, CausalRows) and not is_for_devices:
        _check_some_record_has(column, samples)
        return _ANY  # An answer must arrive as it is stored, which 32 bits cannot promise.
    if held and not has_numbers and not packs:
        return _ANY
    if kinds and "f" not in kinds:
        return "int32"
    return "float32"


def _check_some_record_has(column: str, samples: Sequence[SampledRecord]) -> None:
    names = {str(name) for sample in samples for name in sample.record}
    if samples and column not in names:
        raise ConfigError(
            f"The first records of every source have no column {column!r} for extra_columns."
            f"{suggest(column, names)} If only later ones do, write {{{column}: {_ANY}}}."
        )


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
        self._dtypes = dtypes
        self.is_random = inner.is_random

    def row_format(self, settings: TaskSettings) -> RowFormat:
        inner = self.inner.row_format(settings)
        fields = []
        for name, dtype in self._dtypes.items():
            field = Field(name, dtype=_DTYPES[dtype])
            if not isinstance(inner, CausalRows):
                field = field._replace(per="row")
            if name in inner.columns_made:
                raise ConfigError(
                    f"extra_columns has {name!r}, which the batch has already. "
                    "Rename it with a transform."
                )
            fields.append(field.checked("extra_columns"))
        return inner.with_fields(fields)

    def setup(self) -> None:
        super().setup()
        self.fields = [field for field in self.rows.all_fields if field.name in self._dtypes]

    def read(self, record: Record, rng: Any) -> _ValueWithExtras | None:
        value = self.inner.read(record, rng)
        if value is None:
            return None
        extras = {field.name: self._extra_of(record, field) for field in self.fields}
        return _ValueWithExtras(value=value, extras=extras)

    def _extra_of(self, record: Record, field: Field) -> Any:
        if field.holds_objects:
            return _as_stored(record.get(field.name))
        numbers = numbers_of(record, field.name, self.inputs.file_class)
        if self.inputs.tokenizes or field.per == "row":
            return numbers
        return _without_padding(numbers, record.get(mask_of(self.data_columns[0])))

    def encode(self, values: Values) -> Documents:
        documents = self.inner.documents([each.value for each in values])
        owners = documents.owner_of_each().tolist()
        lengths = documents.tokens.lengths.tolist()
        fields = dict(documents.fields)
        attached = dict(documents.attached)
        for field in self.fields:
            extras = [values[owner].extras[field.name] for owner in owners]
            if field.holds_objects:
                attached[field.name] = pickled_values(extras)
            elif field.per == "row":
                arrays = [_numbers(each, field, ()).ravel() for each in extras]
                attached[field.name] = Ragged.of([field.to_words(each) for each in arrays])
            else:
                pairs = zip(extras, lengths, strict=True)
                fields[field.name] = Ragged.of([_numbers(each, field, (n,)) for each, n in pairs])
        return documents._replace(fields=fields, attached=attached)


def _as_stored(value: Any) -> Any:
    """Undoes the array that some formats make of a list of numbers."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return value.tolist()
    return value


def _numbers(value: Any, field: Field, shape: tuple[int, ...]) -> np.ndarray:
    """Converts a record's value for a field of numbers. An error tells how to keep it as it is."""
    try:
        return array_of(value, field, shape)
    except BadRecordError as error:
        raise type(error)(
            f"{error.bad.problem}. To have it as it is stored, once for its row, set "
            f"extra_columns={{{field.name}: {_ANY}}} and use create_host_iterator"
        ) from None


def _without_padding(numbers: Any, attention_mask: Any) -> Any:
    """Drops the numbers that go with padding, as the ids have lost theirs."""
    if attention_mask is None:
        return numbers
    is_real = np.asarray(attention_mask) != 0
    if np.shape(numbers) != is_real.shape:
        return numbers
    return np.asarray(numbers)[is_real]
