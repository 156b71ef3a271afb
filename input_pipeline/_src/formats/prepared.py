"""A part that `prepare` wrote: Megatron's `.bin` and `.idx`, with a `.columns` file beside them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged
from .columns_file import (
    COLUMNS_ENDING,
    EXTRA,
    FILE,
    KEPT,
    MARKS,
    RECORD,
    ColumnsReader,
    values_in,
)
from .data_file import RecordPlace, WantedColumns
from .mmap import Megatron
from .records import BadRecord, Column, Record, RecordBatch
from .registry import register_format
from .typed_columns import Scalars, TypedColumn

PREPARED = "prepared"
"""The name of this format. No key and no ending chooses it, but only a folder's manifest."""
MARKS_KEY = "marks of prepare"
"""The key under which a decoded record has its `MARKS`."""
_OVERHEAD_BYTES = 400  # about what Python needs for a `_Document`


class PartDetails(NamedTuple):
    """What a part's `.columns` file has. It is the `FileInfo.details` of the part."""

    columns: Sequence[str]  # the names of the kept and the extra ones
    has_marks: bool
    are_text: bool  # whether the source's format stored numbers as strings


class _StoredTypes(NamedTuple):
    """What Python's values do not say of the kept columns."""

    float32: frozenset[str]
    are_text: bool


class _Document(NamedTuple):
    """A document's ids, with its row of the `.columns` file."""

    ids: np.ndarray
    kept: dict[str, Any]
    for_task: dict[str, Any]  # the extra columns and the marks
    types: _StoredTypes

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + _OVERHEAD_BYTES


class PreparedPart(Megatron):
    """It reads the `.columns` file only for a source that uses a column."""

    endings = ()
    has_schema = True

    def records(self, start: int, stop: int) -> Column:
        all_ids = super().records(start, stop)
        if not self._needs_columns or start == stop:
            return all_ids
        documents: list[_Document | BadRecord] = []
        for table in self._columns.tables(start, stop):
            types = _StoredTypes(_float32_columns(table), self._details.are_text)
            for kept, for_task in zip(_kept_rows(table), _task_rows(table), strict=True):
                ids = all_ids[len(documents)]
                if isinstance(ids, BadRecord):
                    documents.append(ids)
                else:
                    documents.append(_Document(ids=ids, kept=kept, for_task=for_task, types=types))
        return documents

    def origin(self, number: int) -> RecordPlace:
        [table] = self._columns.tables(number, number + 1)
        return RecordPlace(path=values_in(table, FILE)[0], record=values_in(table, RECORD)[0])

    def where(self, number: int) -> str:
        origin = self.origin(number)
        return f"record {number} (from {origin.path}, {origin.record})"

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record]:
        if not _has_columns(batch):
            return super().decode(batch, wanted)
        return [each.kept | each.for_task | {wanted.bare: each.ids} for each in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        if not _has_columns(batch):
            return super().column(batch, name, ids)
        return TypedColumn.all_regular(Ragged.of([each.ids for each in batch.stored]))

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        if not _has_columns(batch):
            return super().scalars(batch, kinds, wanted)
        scalars = Scalars.of_rows([each.kept for each in batch.stored], kinds)
        types = {each.types for each in batch.stored}
        float32 = {name for each in types for name in each.float32}
        scalars = scalars.in_float32(float32.intersection(kinds))
        return scalars._replace(are_text=any(each.are_text for each in types))

    @functools.cached_property
    def _details(self) -> PartDetails:
        return PartDetails(*self.file.details)

    @functools.cached_property
    def _needs_columns(self) -> bool:
        wanted = self.options.columns
        if self._details.has_marks:
            return True
        if wanted.names is None:
            return bool(self._details.columns)
        return any(name in wanted.extra for name in self._details.columns)

    @functools.cached_property
    def _columns(self) -> ColumnsReader:
        path = self.file.path.removesuffix(".bin") + COLUMNS_ENDING
        return ColumnsReader(self.options.storage, path, rows=self.count())


register_format(PREPARED, PreparedPart)


def _has_columns(batch: RecordBatch) -> bool:
    return len(batch) > 0 and isinstance(batch.stored[0], _Document)


def _names_after(prefix: str, table: Any) -> list[str]:
    return [name.removeprefix(prefix) for name in table.schema.names if name.startswith(prefix)]


def _float32_columns(table: Any) -> frozenset[str]:
    """Returns their names, which have dots if they are nested."""
    import pyarrow as pa

    found = set()
    fields = [field for field in table.schema if field.name.startswith(KEPT)]
    while fields:
        field = fields.pop()
        if pa.types.is_struct(field.type):
            fields += field.flatten()
        elif field.type == pa.float32():
            found.add(field.name.removeprefix(KEPT))
    return frozenset(found)


def _kept_rows(table: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in _names_after(KEPT, table):
        for row, value in zip(rows, values_in(table, KEPT + name), strict=True):
            row[name] = value
    return rows


def _task_rows(table: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in _names_after(EXTRA, table):
        for row, numbers in zip(rows, _arrays_in(table, EXTRA + name), strict=True):
            row[name] = numbers
            if len(numbers) == 1:  # It holds for every token.
                row[name] = numbers[0]
    if MARKS in table.schema.names:
        for row, marks in zip(rows, _arrays_in(table, MARKS), strict=True):
            row[MARKS_KEY] = marks
    return rows


def _arrays_in(table: Any, name: str) -> Ragged:
    lists = table.column(name)
    return Ragged.cut(lists.values.to_numpy(), lists.offsets.to_numpy())
