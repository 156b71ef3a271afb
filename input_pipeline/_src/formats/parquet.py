"""Parquet files. Only the wanted columns are fetched."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..base import order
from .data_file import Block, FileInfo, ReadOptions
from .predicates import Bounds, may_pass
from .records import Column
from .subsets import Ranges, total_size
from .tables import BUFFER_BYTES, TableFile, columns_of

_MOST_ROWS = 512  # in a block: a dictionary-encoded column can be far larger than its metadata says
_PAGE_BYTES = 1 << 20  # PyArrow's default
_ROWS_WRITTEN_TOGETHER = 1024  # PyArrow's default. A page ends only between two such batches.
_MOST_FETCHED_BYTES = 16 << 20
_GAP_BYTES = 32 << 10  # To read so many unwanted bytes costs less than another request.
_HELD_BLOCKS = 16  # The rows of a run this short take less memory than the buffers that read it.


class _Run(NamedTuple):
    """Consecutive rows that are decoded in one go."""

    groups: list[int]  # the row groups that hold them
    start: int
    stop: int
    size: int  # the bytes of their wanted columns

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def count_blocks(self, block_bytes: int) -> int:
        by_bytes = round(self.size / block_bytes)
        by_rows = math.ceil(self.rows / _MOST_ROWS)
        return min(self.rows, max(by_bytes, by_rows))

    def held_bytes(self, blocks: int, columns: int) -> int:
        """Estimates the memory that a scan holds while it is within this run."""
        if blocks <= _HELD_BLOCKS:
            return self.size
        page = max(_PAGE_BYTES, self.size * _ROWS_WRITTEN_TOGETHER // self.rows)
        return min(2 * self.size, columns * BUFFER_BYTES + 3 * page)


class Parquet(TableFile):
    """A Parquet file. Each row group can be read only from its start."""

    endings = (".parquet", ".parq", ".pq")
    skips_filtered = True

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        if not few:
            return file._replace(data_bytes=file.size, sequential_parts=1)
        metadata = cls(file, options).index
        return file._replace(
            data_bytes=file.size,
            sequential_parts=max(1, metadata.num_row_groups),
            records=metadata.num_rows,
        )

    def _open(self) -> Any:
        import pyarrow.parquet as pq

        with self._explaining_errors():
            return pq.read_metadata(self._file_object())

    def count(self) -> int:
        return self.index.num_rows

    def count_kept(self) -> int:
        if self.file.subset is None:
            return -1
        return self.file.subset.size(self.file.records)

    @functools.cached_property
    def _group_starts(self) -> list[int]:
        """The first row of each row group, and then the number of rows."""
        metadata = self.index
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        return [0, *itertools.accumulate(sizes)]

    @functools.cached_property
    def _own_rows(self) -> Ranges:
        """The rows that the source reads here."""
        return self._subset_ranges(self._group_starts[-1], entries=self._group_starts)

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        import pyarrow.parquet as pq

        total = self.index.num_row_groups
        groups = range(total * part // parts, total * (part + 1) // parts)
        fetched: dict[int, bytes] = {}
        with self._explaining_errors():
            file = pq.ParquetFile(
                self._file_object(fetched),
                metadata=self.index,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            columns = self._choose_columns(file.schema_arrow.names)
            runs = self._runs(groups, columns.sized, block_bytes)
            if self.file.subset is not None:
                runs = [own for run in runs for own in self._own_parts(run)]
            if seed is not None:
                runs = [runs[index] for index in order.permutation(len(runs), seed)]
            for run in runs:
                blocks = run.count_blocks(block_bytes)
                if skip < blocks:
                    yield from self._blocks(file, fetched, run, columns.read, blocks, skip)
                skip = max(0, skip - blocks)

    scan_subset = scan  # It cuts the subset by rows itself.

    def _runs(self, groups: range, columns: list[str], block_bytes: int) -> list[_Run]:
        """Makes a run of each row group. One smaller than a block takes in the next."""
        runs: list[_Run] = []
        for group in groups:
            size = self._bytes_of(group, columns)
            stop = self._group_starts[group + 1]
            if runs and runs[-1].size < block_bytes:
                last = runs[-1]
                runs[-1] = last._replace(
                    groups=[*last.groups, group], stop=stop, size=last.size + size
                )
            else:
                start = self._group_starts[group]
                runs.append(_Run(groups=[group], start=start, stop=stop, size=size))
        return runs

    def _own_parts(self, run: _Run) -> Iterator[_Run]:
        """Yields the parts of a run that lie in the file's subset."""
        starts = self._group_starts
        for own_start, own_stop in self._own_rows:
            start = max(own_start, run.start)
            stop = min(own_stop, run.stop)
            if start >= stop:
                continue
            groups = [
                each for each in run.groups if starts[each] < stop and start < starts[each + 1]
            ]
            size = run.size * (stop - start) // run.rows
            yield _Run(groups=groups, start=start, stop=stop, size=size)

    def _blocks(
        self,
        file: Any,
        fetched: dict[int, bytes],
        run: _Run,
        columns: list[str],
        blocks: int,
        skip: int,
    ) -> Iterator[Block]:
        """Cuts a run into so many blocks, and yields all but the first `skip`."""
        edges = [run.start + run.rows * block // blocks for block in range(skip, blocks + 1)]
        decoded = self._decode_run(file, fetched, run, columns, blocks, edges)
        data_bytes = self.file.data_bytes
        own_rows = total_size(self._own_rows)
        for start, stop in itertools.pairwise(edges):
            with self.options.storage.metrics.stage("decode"):
                block_columns = next(decoded)
            yield Block(
                numbers=range(start, stop),
                columns=block_columns,
                span=data_bytes * stop // own_rows - data_bytes * start // own_rows,
                size=run.size // blocks,
                held=run.held_bytes(blocks, len(columns)),
                behind=run.size * (stop - run.start) // run.rows,
            )

    def _decode_run(
        self,
        file: Any,
        fetched: dict[int, bytes],
        run: _Run,
        columns: list[str],
        blocks: int,
        edges: list[int],
    ) -> Iterator[dict[str, Column]]:
        """Yields the columns of the rows between each edge and the next.

        If the statistics show that no row can pass the filters, it reads nothing, and the blocks
        have no columns. `fetched` is what `file` looks into before it reads.
        """
        filters = self.options.filters
        if filters and not any(may_pass(filters, self._bounds(group)) for group in run.groups):
            return itertools.repeat({})
        batch_rows = math.ceil(run.rows / blocks)
        batches = file.iter_batches(batch_rows, run.groups, columns, use_threads=False)
        rows_before = edges[0] - self._group_starts[run.groups[0]]
        decoded = map(self._narrowed, _recut(batches, rows_before, np.diff(edges).tolist()))
        if blocks > _HELD_BLOCKS:
            return decoded
        if self._is_slow and not self._read_ahead:  # PyArrow would wait for each chunk in turn.
            fetched.update(self._fetch_chunks(run.groups, columns))
        storage = self.options.storage

        def decode_all() -> Iterator[dict[str, Column]]:
            with storage.metrics.stage("decode"):
                return _emptying(collections.deque(decoded))

        if not fetched:
            return decode_all()
        try:  # Hundreds of threads may wait for requests, but only a few should hold a decoder.
            return storage.pools.decoders.submit(decode_all).result()
        finally:
            fetched.clear()

    def _fetch_chunks(self, groups: list[int], columns: list[str]) -> dict[int, bytes]:
        """Reads some columns of some row groups at once, and returns the bytes by their starts.

        It reads nothing if they are large.
        """
        chunks = [chunk for group in groups for chunk in self._chunks_of(group, columns)]
        if sum(chunk.total_compressed_size for chunk in chunks) > _MOST_FETCHED_BYTES:
            return {}
        ranges = self._ranges_of_chunks(chunks)
        parts = self.options.storage.read_ranges(self.file.path, ranges)
        return {start: data for (start, _), data in zip(ranges, parts, strict=True)}

    def _scanned(self) -> Ranges:
        with self._explaining_errors():
            columns = self._choose_columns(self.index.schema.to_arrow_schema().names).read
        groups = range(self.index.num_row_groups)
        return self._ranges_of_chunks(
            [chunk for group in groups for chunk in self._chunks_of(group, columns)]
        )

    def _ranges_of_chunks(self, chunks: list[Any]) -> Ranges:
        """Returns where some chunks lie, in order. Neighbours share a range."""
        ranges: Ranges = []
        for start, stop in sorted(map(_byte_range, chunks)):
            if ranges and start <= ranges[-1][1] + _GAP_BYTES:
                start, _ = ranges.pop()
            ranges.append((start, min(stop, self.file.size)))
        return ranges

    def _chunks(self, group: int) -> list[Any]:
        """Returns the metadata of each column in a row group."""
        metadata = self.index.row_group(group)
        return [metadata.column(index) for index in range(metadata.num_columns)]

    def _bytes_of(self, group: int, columns: list[str]) -> int:
        """Sums the uncompressed bytes of some columns of a row group."""
        return sum(chunk.total_uncompressed_size for chunk in self._chunks_of(group, columns))

    def _chunks_of(self, group: int, columns: list[str]) -> list[Any]:
        """Returns the metadata of some columns of a row group, and of all nested in them."""
        prefixes = tuple(f"{column}." for column in columns)
        return [
            chunk
            for chunk in self._chunks(group)
            if f"{chunk.path_in_schema}.".startswith(prefixes)
        ]

    def _bounds(self, group: int) -> dict[str, Bounds]:
        """Returns the bounds of the filters' columns, where a row group has statistics."""
        filtered = {each.column for conditions in self.options.filters for each in conditions}
        bounds = {}
        for chunk in self._chunks(group):
            if chunk.path_in_schema not in filtered:  # Python may have no type for its bounds.
                continue
            statistics = chunk.statistics
            if statistics is not None and statistics.has_min_max:
                bounds[chunk.path_in_schema] = Bounds(low=statistics.min, high=statistics.max)
        return bounds

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        if block.columns:
            return None
        return np.ones(len(block.numbers), bool)


def _emptying(blocks: collections.deque[dict[str, Column]]) -> Iterator[dict[str, Column]]:
    """Yields the blocks, and holds on to none that it has given."""
    while blocks:
        yield blocks.popleft()


def _byte_range(chunk: Any) -> tuple[int, int]:
    """Returns where a column's chunk lies in the file. Its dictionary comes first."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def _recut(batches: Iterator[Any], skip: int, sizes: list[int]) -> Iterator[dict[str, Column]]:
    """Cuts PyArrow's record batches, less their first `skip` rows, into blocks of these sizes."""
    batch: Any = ()
    position = skip  # the next row of `batch`
    for size in sizes:
        parts = []
        lacking = size
        while lacking:
            while position >= len(batch):
                position -= len(batch)
                batch = next(batches, None)
                if batch is None:
                    raise OSError("a row group holds fewer rows than its metadata says")
            part = batch
            if position or lacking < len(batch):
                part = batch[position : position + lacking]
            parts.append(part)
            position += len(part)
            lacking -= len(part)
        yield columns_of(parts)
