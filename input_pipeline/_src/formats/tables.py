"""What Parquet and Arrow files share. Only the wanted columns are decoded."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base import Blobs, DataError, PipelineError, Ragged, Texts
from ..storage import RangedFile, is_remote, refuse_compressed
from .data_file import MAX_RECORD_BYTES, DataFile, text_or_bytes
from .records import Column, RecordBatch, join_columns

BUFFER_BYTES = 2 << 20


class TableFile(DataFile):
    adds_nulls = True

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | None:
        has_mask = ids and any("attention_mask" in other for other in batch.columns)
        return None if has_mask else whole_column(batch.columns.get(name, []), ids)

    @classmethod
    def scalars(cls, batch: RecordBatch, kinds: Mapping[str, type]) -> dict[str, Any] | None:
        columns = {name: batch.columns.get(name) for name in kinds}
        if not all(isinstance(column, Texts | list) for column in columns.values()):
            return None
        return {
            name: column.to_arrow() if isinstance(column, Texts) else column
            for name, column in columns.items()
        }

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except PipelineError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise DataError(
                f"{self.file.path} is truncated, damaged or not {type(self).__name__} ({error}). "
                "Copy it again, or set grain_file_type to its real format."
            ) from error

    def _file(self) -> RangedFile:
        remote, pools = is_remote(self.file.path), self.options.storage.pools
        return RangedFile(
            functools.partial(pools.until_exit, self._read) if remote else self._read,
            self.file.size,
        )

    def _wanted(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The columns that size the blocks, and all that are read."""
        columns, _, extra = self.options.columns
        sized = list(columns) if columns and set(columns) <= set(names) else names
        return sized, sized + [name for name in extra if name in names and name not in sized]


def whole_column(column: Column, ids: bool) -> Ragged | None:
    """The column, if it holds nothing but ids, or else nothing but texts that are neither empty nor too large."""
    if not isinstance(column, Ragged) or ids == isinstance(column, Texts):
        return None
    return (
        column
        if ids or 0 < column.lengths.min() <= column.lengths.max() <= MAX_RECORD_BYTES
        else None
    )


def columns_of(batches: Sequence[Any]) -> dict[str, Column]:
    """The columns of some of PyArrow's record batches, joined."""
    return {
        name: join_columns([values_of(b.column(i)) for b in batches])
        for i, name in enumerate(batches[0].schema.names)
    }


def values_of(column: Any) -> Column:
    """A string that is not UTF-8 stays bytes, and so spoils only its record."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return values_of(column.dictionary_decode())
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if (
        is_list
        and types.is_integer(kind.value_type)
        and not column.null_count
        and not column.flatten().null_count
    ):
        fixed = types.is_fixed_size_list(kind)
        offsets = (
            np.arange(len(column) + 1) * kind.list_size
            if fixed
            else np.asarray(column.offsets, np.int64)
        )
        return Ragged.cut(column.flatten().to_numpy(), offsets - offsets[0])
    if (
        (types.is_string(kind) or types.is_large_string(kind))
        and not column.null_count
        and len(column)
    ):
        _, edges, data = column.buffers()
        offsets = np.frombuffer(edges, "i4" if types.is_string(kind) else "i8")[column.offset :][
            : len(column) + 1
        ]
        if texts := Blobs.cut(
            np.frombuffer(data or b"", np.uint8), offsets.astype(np.int64)
        ).as_texts():
            return texts
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        if types.is_nested(kind):
            raise
        return [
            value and text_or_bytes(value) for value in column.cast(pa.large_binary()).to_pylist()
        ]
