"""From fetched records to the values that a task takes from them.

There are two ways. A task that needs only one column of texts or ids gets it whole, as a typed
column. All other records are decoded, transformed and read row by row.
"""

import collections
import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, describe, order
from ..config import SourceSpec
from ..formats import (
    BadRecord,
    Column,
    Filtered,
    Record,
    RecordBatch,
    Row,
    TypedColumn,
    WantedColumns,
)
from ..rows import BadRecordError
from ..tasks import Task, generator_of
from .encoded import Origin, RecordFault


@dataclass
class LeftOut:
    """The records of a window that give no document, and the documents that do not fit a row."""

    bad: list[tuple[Origin, BadRecord]] = dataclasses.field(default_factory=list)
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    too_long: int = 0
    dropped: int = 0
    dropped_tokens: int = 0


class TaskValues(NamedTuple):
    """What a task took from the records of a batch, in their order."""

    indices: np.ndarray  # of the records that gave a value
    values: Column


def without_damaged(batch: RecordBatch, left_out: LeftOut) -> RecordBatch:
    """Drops the records that were already found to be bad when they were fetched."""
    if not isinstance(batch.stored, list) or BadRecord not in map(type, batch.stored):
        return batch
    is_damaged = np.array([type(item) is BadRecord for item in batch.stored])
    for index in np.flatnonzero(is_damaged):
        left_out.bad.append((batch.origins[index].tolist(), batch.stored[index]))
    return batch.take(np.flatnonzero(~is_damaged))


@dataclass(frozen=True)
class Decoder:
    """Takes a task's values from the records of one window, and counts those that give none."""

    task: Task
    columns: WantedColumns
    epoch_seed: int
    left_out: LeftOut
    _transform_seconds: dict[int, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )

    def seconds_by_transform(self) -> dict[str, float]:
        """Returns the time spent so far in each transform, by its number and its class."""
        transforms = self.task.inputs.spec.transforms
        return {
            f"{number}:{type(transforms[number]).__name__}": seconds
            for number, seconds in self._transform_seconds.items()
        }

    def values_of(self, batch: RecordBatch) -> TaskValues:
        """Takes a whole column if the task can, and reads only its irregular records as rows."""
        column: Column | TypedColumn | None = None
        if len(batch) and not self.task.inputs.spec.transforms:
            column = self.task.read_all(batch)
        if column is None:
            return self._by_rows(batch)
        if not isinstance(column, TypedColumn):
            return TaskValues(np.arange(len(batch)), column)
        if column.is_irregular.all():
            return self._by_rows(batch)

        regular = TaskValues(np.flatnonzero(~column.is_irregular), column.values)
        irregular = np.flatnonzero(column.is_irregular)
        if not len(irregular):
            return regular
        others = self._by_rows(batch.take(irregular))
        return _merged(regular, others._replace(indices=irregular[others.indices]))

    def _by_rows(self, batch: RecordBatch) -> TaskValues:
        rows = self.task.inputs.file_class.decode(batch, self.columns)
        indices = []
        values = []
        for index, (origin, row) in enumerate(zip(batch.origins.tolist(), rows, strict=True)):
            value = self._value_of(row, origin)
            if value is not None:
                indices.append(index)
                values.append(value)
        return TaskValues(np.array(indices, np.int64), values)

    def _value_of(self, row: Row, origin: Origin) -> object:
        """Returns the task's value for one row, or None if the record is left out."""
        if row is None:
            self.left_out.empty += 1
            return None
        if isinstance(row, Filtered):
            self.left_out.filtered += 1
            return None
        if isinstance(row, BadRecord):
            self.left_out.bad.append((origin, row))
            return None
        try:
            return self._transform_and_read(row, origin)
        except BadRecordError as error:
            self.left_out.bad.append((origin, error.bad))
            return None
        except ConfigError:
            raise
        except Exception as error:
            culprit = "a transform or formatter"
            if self.task.inputs.spec.has_user_task:
                culprit = "the task or a transform"
            raise RecordFault(DataError, origin, f": {culprit} raised {describe(error)}") from error

    def _transform_and_read(self, stored: Record, origin: Origin) -> object:
        spec = self.task.inputs.spec
        record = transformed(stored, spec, origin, self.epoch_seed, self._transform_seconds)
        if record is None:
            self.left_out.filtered += 1
            return None
        rng = None
        if self.task.is_random:
            rng = generator_of(order.seed_of(self.epoch_seed, *origin, "task"))
        try:
            value = self.task.read(record, rng)
        except DataError as error:
            raise as_bad_record(error) from None
        if value is None:
            self.left_out.empty += 1
        return value


def _merged(regular: TaskValues, others: TaskValues) -> TaskValues:
    """Puts the values of a batch's irregular records in their places among the regular ones."""
    if not len(others.indices):
        return regular
    indices = np.concatenate([regular.indices, others.indices])
    values = [*regular.values, *others.values]
    in_order = np.argsort(indices)
    return TaskValues(indices[in_order], [values[index] for index in in_order.tolist()])


def transformed(
    record: Record,
    spec: SourceSpec,
    origin: Origin,
    epoch_seed: int,
    seconds: dict[int, float] | None = None,
) -> Record | None:
    """Applies a source's transforms to a record. Returns None if one filters it out.

    It adds the time that each takes to `seconds`, under the transform's number.
    """
    if not spec.transforms:
        return record
    value = dict(record)
    for number, transform in enumerate(spec.transforms):
        began_at = time.perf_counter()
        is_kept = True
        if hasattr(transform, "filter"):
            is_kept = transform.filter(value)
        elif hasattr(transform, "random_map"):
            rng = generator_of(order.seed_of(epoch_seed, *origin, number))
            value = transform.random_map(value, rng)
        else:
            value = transform.map(value)
        if seconds is not None:
            seconds[number] += time.perf_counter() - began_at
        if not is_kept:
            return None
    if isinstance(value, Mapping):
        return value
    return {spec.columns[0]: value}


def as_bad_record(error: DataError) -> BadRecordError:
    """Converts the public error, by which a user's task refuses a record."""
    if isinstance(error, BadRecordError):
        return error
    return BadRecordError(f"is refused by the task: {str(error).removesuffix('.')}")
