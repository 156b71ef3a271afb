"""What Parquet and Arrow files share. Only the wanted columns are decoded."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import DataError, PipelineError, Ragged, Texts
from ..storage import RangedFile, refuse_compressed
from .data_file import DataFile, WantedColumns
from .records import Column, RecordBatch, TypedList, join_columns, text_or_bytes
from .typed_columns import Scalars, TypedColumn, as_array, stored_names

BUFFER_BYTES = 2 << 20


class ChosenColumns(NamedTuple):
    """Which of a file's columns a source uses."""

    sized: list[str]  # Their bytes decide where blocks are cut.
    read: list[str]  # those, and the extra ones


class TableFile(DataFile):
    """A format that PyArrow reads. Its blocks hold a decoded column for each name."""

    has_schema = True
    adds_nulls = True

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        may_have_padding = ids and any("attention_mask" in other for other in batch.columns)
        if may_have_padding or name not in batch.columns:
            return TypedColumn.all_irregular(len(batch))
        return typed_column(batch.columns[name], ids)

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        columns = {name: _flat_array(batch.columns.get(name)) for name in kinds}
        if all(column is not None for column in columns.values()):
            scalars = Scalars(columns=columns, is_unread=np.zeros(len(batch), bool))
        else:
            scalars = super().scalars(batch, kinds, wanted)
        return scalars.in_float32(name for name in kinds if _is_float32(batch, name))

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns what PyArrow raises into an error that names the file."""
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

    def _file_object(self, fetched: Mapping[int, bytes] | None = None) -> RangedFile:
        """Opens the file for PyArrow, which calls back from C++ for each read.

        `fetched` has the parts of the file that need no read, by their starts. It may change.
        """

        def read(start: int, stop: int) -> bytes:
            for offset, data in (fetched or {}).items():
                if offset <= start and stop <= offset + len(data):
                    return data[start - offset : stop - offset]
            if self._is_slow:
                return self.options.storage.pools.until_exit(self._read, start, stop)
            return self._read(start, stop)

        return RangedFile(read, self.file.size)

    def _narrowed(self, columns: dict[str, Column]) -> dict[str, Column]:
        """Copies 64-bit ids into fewer bits, so that a shuffle buffer of them is small.

        A user's code reads all columns, and gets them in their stored types.
        """
        for name in self.options.columns.names or ():
            column = columns.get(name)
            if isinstance(column, Ragged) and column.values.dtype == np.int64:
                columns[name] = Ragged(_in_fewest_bits(column.values), column.starts, column.stops)
        return columns

    def _choose_columns(self, names: list[str]) -> ChosenColumns:
        """Chooses among a file's columns. If it lacks a wanted one, all are read."""
        wanted = self.options.columns
        sized = names
        if wanted.names and set(wanted.names) <= set(names):
            sized = list(wanted.names)
        extra = [name for name in wanted.extra if name in names and name not in sized]
        return ChosenColumns(sized=sized, read=sized + extra)


def _in_fewest_bits(numbers: np.ndarray) -> np.ndarray:
    """Converts int64 to the narrower of uint16 and uint32 that holds them all, if either does."""
    largest = numbers.view(np.uint64).max(initial=0)  # A negative number looks huge.
    for dtype in (np.uint16, np.uint32):
        if largest <= np.iinfo(dtype).max:
            return numbers.astype(dtype)
    return numbers


def typed_column(column: Column, ids: bool) -> TypedColumn:
    """Takes the ids, or else the texts, from what `values_of` made of a column."""
    if isinstance(column, Ragged):
        if isinstance(column, Texts) and not ids:
            return TypedColumn.of_texts(column)
        if not isinstance(column, Texts) and ids:
            return TypedColumn.all_regular(column)
        return TypedColumn.all_irregular(len(column))
    regular_type = np.ndarray if ids else str
    is_regular = np.array([type(value) is regular_type for value in column], bool)
    values: list[Any] = [value for value in column if type(value) is regular_type]
    if ids:
        return TypedColumn.all_regular(Ragged.of(values)).among(is_regular)
    return TypedColumn.of_texts(Texts.encode(values)).among(is_regular)


def columns_of(batches: Sequence[Any]) -> dict[str, Column]:
    """Converts and joins the columns of some of PyArrow's record batches."""
    return {
        name: join_columns([values_of(batch.column(index)) for batch in batches])
        for index, name in enumerate(batches[0].schema.names)
    }


def values_of(array: Any) -> Column:
    """Converts an Arrow array: to `Texts` or a `Ragged` of ids if it can, or else to a list."""
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        return values_of(array.dictionary_decode())
    if array.null_count:
        return _python_values(array)
    if _is_list(array.type) and pa.types.is_integer(array.type.value_type):
        ids = array.flatten()
        if not ids.null_count:
            return Ragged.cut(ids.to_numpy(), _list_offsets(array))
    if array.type in (pa.string(), pa.large_string()) and len(array):
        with contextlib.suppress(pa.ArrowInvalid):  # A string is not UTF-8.
            array.validate(full=True)
            return Texts.from_arrow(array).compact()
    return _python_values(array)


def _python_values(array: Any) -> TypedList:
    """Converts an Arrow array to a list. A string that is not UTF-8 stays bytes."""
    import pyarrow as pa

    try:
        return TypedList(array.to_pylist(), {array.type})
    except UnicodeDecodeError:
        if pa.types.is_nested(array.type):
            raise
    items = array.cast(pa.large_binary()).to_pylist()
    return TypedList([item and text_or_bytes(item) for item in items], {array.type})


def _is_list(arrow_type: Any) -> bool:
    import pyarrow as pa

    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _list_offsets(array: Any) -> np.ndarray:
    """Returns where each list of an Arrow array starts in `array.flatten()`."""
    import pyarrow as pa

    if pa.types.is_fixed_size_list(array.type):
        return np.arange(len(array) + 1) * array.type.list_size
    offsets = np.asarray(array.offsets, np.int64)
    return offsets - offsets[0]


def _flat_array(column: Column | None) -> Any:
    """Returns a top-level column as scalars, or None if they must be looked for in the rows."""
    import pyarrow as pa

    if isinstance(column, Texts):
        return column.to_arrow()
    if isinstance(column, TypedList) and len(column.arrow_types) == 1:
        [arrow_type] = column.arrow_types
        if pa.types.is_struct(arrow_type):  # Its values alone would not say which are float32.
            with contextlib.suppress(pa.ArrowException):
                return pa.array(column, arrow_type)
    if isinstance(column, list):
        return as_array(column)
    return None


def _is_float32(batch: RecordBatch, name: str) -> bool:
    """Looks up whether the files store a column, which may be a nested one, as float32."""
    import pyarrow as pa

    stored_name = next((each for each in stored_names(name) if each in batch.columns), name)
    column = batch.columns.get(stored_name)
    if not isinstance(column, TypedList):
        return False
    inner_keys = name.removeprefix(stored_name).split(".")[1:]
    types = {_inner_type(arrow_type, inner_keys) for arrow_type in column.arrow_types}
    return set(filter(pa.types.is_floating, types)) == {pa.float32()}


def _inner_type(arrow_type: Any, keys: list[str]) -> Any:
    """Returns the type of the value that `value_of` finds under these nested keys."""
    import pyarrow as pa

    for key in keys:
        if not pa.types.is_struct(arrow_type) or arrow_type.get_field_index(key) < 0:
            return pa.null()
        arrow_type = arrow_type.field(key).type
    if _is_list(arrow_type):
        return arrow_type.value_type
    return arrow_type
