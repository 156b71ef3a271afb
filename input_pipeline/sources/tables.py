"""Parquet and Arrow files. Only the wanted columns are decoded, and of Parquet only they are fetched."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from input_pipeline import order
from input_pipeline.errors import DataError
from input_pipeline.sources.inflate import refuse_compressed
from input_pipeline.sources.reader import Block, File, Options, Reader, text_or_bytes
from input_pipeline.sources.storage import RangedFile, is_remote

_MOST_ROWS = 512  # in a block: a dictionary-encoded column can be far larger than its metadata says
_HELD_BLOCKS = 16  # The rows of a group this small take less memory than the buffers that read it.
_BUFFER_BYTES = 2 << 20


class _Table(Reader):
    adds_nulls = True

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise DataError(
                f"{self.file.path} is truncated, damaged or not {type(self).__name__} ({error}). "
                "Copy it again, or set grain_file_type to its real format."
            ) from error

    def _file(self) -> RangedFile:
        remote, pools = is_remote(self.file.path), self.options.storage.pools
        return RangedFile(functools.partial(pools.until_exit, self._read) if remote else self._read, self.file.size)

    def _wanted(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The columns that size the blocks, and all that are read."""
        columns = self.options.columns
        sized = list(columns) if columns and set(columns) <= set(names) else names
        return sized, sized + [name for name in self.options.masks if name in names and name not in sized]


def _values(column: Any) -> list[Any]:
    """Lists of ids come as arrays. A string that is not UTF-8 stays bytes, and so spoils only its record."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _values(column.dictionary_decode())
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        try:
            return column.to_pylist()
        except UnicodeDecodeError:
            return [value and text_or_bytes(value) for value in column.cast(pa.large_binary()).to_pylist()]
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and types.is_integer(kind.value_type) and not column.null_count and not column.flatten().null_count:
        if types.is_fixed_size_list(kind):
            return list(column.flatten().to_numpy().reshape(len(column), kind.list_size))
        ids, offsets = column.flatten().to_numpy(), np.asarray(column.offsets)
        return [ids[start:stop] for start, stop in itertools.pairwise((offsets - offsets[0]).tolist())]
    return column.to_pylist()


def _rows(batches: Iterable[Any], skip: int) -> Iterator[dict[str, Any]]:
    for batch in batches:
        if skip < len(batch):
            columns = [_values(column) for column in batch.slice(skip).columns]
            names = batch.schema.names
            yield from (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
        skip = max(0, skip - len(batch))


class Parquet(_Table):
    endings = (".parquet", ".parq", ".pq")

    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        if not few:
            return file._replace(load=file.size, streams=1)
        metadata = cls(file, options).index
        return file._replace(load=file.size, streams=max(1, metadata.num_row_groups), records=metadata.num_rows)

    def _open(self) -> Any:
        import pyarrow.parquet as pq

        with self._explained():
            return pq.read_metadata(self._file())

    def count(self) -> int:
        return self.index.num_rows

    def stream(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        metadata = self.index
        groups = metadata.num_row_groups
        starts = [0, *itertools.accumulate(metadata.row_group(i).num_rows for i in range(groups))]
        with self._explained():
            file = pq.ParquetFile(
                self._file(),
                metadata=metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            sized, columns = self._wanted(file.schema_arrow.names)
            units = self._units(range(groups * part // parts, groups * (part + 1) // parts), sized, block_bytes)
            for i in range(len(units)) if seed is None else order.permutation(len(units), seed):
                unit, size = units[i]
                first, rows = starts[unit[0]], starts[unit[-1] + 1] - starts[unit[0]]
                blocks = min(rows, max(round(size / block_bytes), -(-rows // _MOST_ROWS)))
                if skip < blocks:
                    batch_rows, skipped = -(-rows // blocks), rows * skip // blocks
                    records = _rows(file.iter_batches(batch_rows, unit, columns, use_threads=False), skipped)
                    if blocks <= _HELD_BLOCKS:
                        with self.options.storage.meter.stage("decode"):
                            records = iter(list(records))
                        pa.default_memory_pool().release_unused()
                    for block in range(skip, blocks):
                        numbers = range(first + rows * block // blocks, first + rows * (block + 1) // blocks)
                        with self.options.storage.meter.stage("decode"):
                            items = list(itertools.islice(records, len(numbers)))
                        if len(items) < len(numbers):
                            raise OSError("a row group holds fewer rows than its metadata says")
                        before, after = (self.file.load * n // starts[-1] for n in (numbers.start, numbers.stop))
                        yield Block(numbers, items, after - before, size // blocks)
                skip = max(0, skip - blocks)

    def _units(self, groups: range, columns: list[str], block_bytes: int) -> list[tuple[list[int], int]]:
        """Row groups with their wanted bytes; small neighbours are joined."""
        units: list[tuple[list[int], int]] = []
        for number in groups:
            group = self.index.row_group(number)
            chunks = (group.column(i) for i in range(group.num_columns))
            size = sum(
                chunk.total_uncompressed_size
                for chunk in chunks
                if any(f"{chunk.path_in_schema}.".startswith(f"{column}.") for column in columns)
            )
            joined, held = units.pop() if units and units[-1][1] < block_bytes else ([], 0)
            units.append(([*joined, number], held + size))
        return units


class Arrow(_Table):
    endings = (".arrow", ".feather")

    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        return file._replace(load=file.size, streams=1)

    def stream(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        number = covered = 0
        with self._explained():
            for whole, end in self._batches():
                sized, batch = map(whole.select, self._wanted(whole.schema.names))
                blocks = min(len(batch), max(1, round(sized.nbytes / block_bytes)))
                span, covered = end - covered, end
                if skip < blocks:
                    _validate(batch)
                for block in range(skip, blocks):
                    start, stop = (len(batch) * i // blocks for i in (block, block + 1))
                    items = list(_rows([batch.slice(start, stop - start)], 0))
                    yield Block(range(number + start, number + stop), items, span // blocks, sized.nbytes // blocks)
                number, skip = number + len(batch), max(0, skip - blocks)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        """Each record batch and where it ends. A mapped file would hold a descriptor, and crash us if it shrank."""
        import pyarrow as pa

        size = self.file.size
        file = io.BufferedReader(self._file(), _BUFFER_BYTES if is_remote(self.file.path) else 64 << 10)
        if file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), file.tell()
            return
        if self._read(max(size - 8, 0), size) != b"\xff\xff\xff\xff\0\0\0\0":
            raise OSError("it lacks the mark that ends one")
        for batch in pa.ipc.open_stream(file):
            yield batch, file.tell()
        if file.tell() != size:  # PyArrow takes zeros for the end.
            raise OSError(f"its record batches stop at byte {file.tell():,} of {size:,}")


def _validate(batch: Any) -> None:
    """Arrow files have no checksums, and PyArrow would follow a damaged offset out of its buffers."""
    import pyarrow as pa

    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
    for column in batch.columns:
        column.validate()
        (column.view(as_bytes[column.type]) if column.type in as_bytes else column).validate(full=True)
