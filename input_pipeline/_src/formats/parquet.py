"""Parquet files. Only the wanted columns are fetched."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..base import order
from .data_file import Block, FileInfo, ReadOptions
from .predicates import may_pass
from .records import Column
from .subsets import Stretches
from .tables import BUFFER_BYTES, TableFile, columns_of

_MOST_ROWS = 512  # in a block: a dictionary-encoded column can be far larger than its metadata says
_PAGE_BYTES, _WRITTEN_TOGETHER = 1 << 20, 1024  # as PyArrow writes by default
_HELD_BLOCKS = 16  # The rows of a group this small take less memory than the buffers that read it.


class _Unit(NamedTuple):
    """Consecutive rows that are decoded in one go."""

    groups: list[int]
    first: int
    stop: int
    size: int  # of their wanted columns


class Parquet(TableFile):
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

        with self._explained():
            return pq.read_metadata(self._file())

    def count(self) -> int:
        return self.index.num_rows

    def count_kept(self) -> int:
        return self.file.subset.size(self.file.records) if self.file.subset else -1

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        import pyarrow.parquet as pq

        metadata = self.index
        groups = metadata.num_row_groups
        starts = [0, *itertools.accumulate(metadata.row_group(i).num_rows for i in range(groups))]
        stretches = self._stretches(starts[-1], starts)
        kept_rows = sum(stop - start for start, stop in stretches)
        with self._explained():
            file = pq.ParquetFile(
                self._file(),
                metadata=metadata,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            sized, columns = self._wanted(file.schema_arrow.names)
            units = [
                unit
                for whole in self._units(
                    range(groups * part // parts, groups * (part + 1) // parts), sized, block_bytes
                )
                for unit in _within(whole, starts, stretches, self.file.subset is not None)
            ]
            for i in range(len(units)) if seed is None else order.permutation(len(units), seed):
                unit = units[i]
                rows, size = unit.stop - unit.first, unit.size
                blocks = min(rows, max(round(size / block_bytes), -(-rows // _MOST_ROWS)))
                if skip < blocks:
                    edges = [
                        unit.first + rows * block // blocks for block in range(skip, blocks + 1)
                    ]
                    decoded = self._decoded(
                        file, unit, columns, blocks, edges, starts[unit.groups[0]]
                    )
                    # Each column holds a buffer, a dictionary and a page. Writers end pages between batches.
                    page = max(_PAGE_BYTES, size * _WRITTEN_TOGETHER // rows)
                    held = (
                        size
                        if blocks <= _HELD_BLOCKS
                        else min(2 * size, len(columns) * BUFFER_BYTES + 3 * page)
                    )
                    for start, stop in itertools.pairwise(edges):
                        with self.options.storage.metrics.stage("decode"):
                            found = next(decoded)
                        span = (
                            self.file.data_bytes * stop // kept_rows
                            - self.file.data_bytes * start // kept_rows
                        )
                        behind = size * (stop - unit.first) // rows
                        yield Block(range(start, stop), found, span, size // blocks, held, behind)
                skip = max(0, skip - blocks)

    scan_subset = scan

    def _decoded(
        self,
        file: Any,
        unit: _Unit,
        columns: list[str],
        blocks: int,
        edges: list[int],
        first_row: int,
    ) -> Iterator[dict[str, Column]]:
        """The columns of each block; or none, if the statistics show that no row can pass the filters."""
        import pyarrow as pa

        if self.options.filters and not any(
            may_pass(self.options.filters, self._bounds(g)) for g in unit.groups
        ):
            return itertools.repeat({})
        batches = file.iter_batches(
            -(-(unit.stop - unit.first) // blocks), unit.groups, columns, use_threads=False
        )
        decoded = _cut(batches, edges[0] - first_row, np.diff(edges).tolist())
        if blocks <= _HELD_BLOCKS:
            with self.options.storage.metrics.stage("decode"):
                decoded = iter(list(decoded))
            del batches
            pa.default_memory_pool().release_unused()
        return decoded

    def _bounds(self, number: int) -> dict[str, tuple[Any, Any]]:
        group = self.index.row_group(number)
        chunks = (group.column(i) for i in range(group.num_columns))
        known = (
            chunk
            for chunk in chunks
            if chunk.statistics is not None and chunk.statistics.has_min_max
        )
        return {
            chunk.path_in_schema: (chunk.statistics.min, chunk.statistics.max) for chunk in known
        }

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        return None if block.columns else np.ones(len(block.numbers), bool)

    def _units(
        self, groups: range, columns: list[str], block_bytes: int
    ) -> list[tuple[list[int], int]]:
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


def _within(
    whole: tuple[list[int], int], starts: list[int], stretches: Stretches, cut: bool
) -> Iterator[_Unit]:
    """What lies in the stretches, of some row groups with their size."""
    groups, size = whole
    first, end = starts[groups[0]], starts[groups[-1] + 1]
    if not cut:
        yield _Unit(groups, first, end, size)
        return
    for start, stop in ((max(start, first), min(stop, end)) for start, stop in stretches):
        if start < stop:
            own = [group for group in groups if starts[group] < stop and starts[group + 1] > start]
            yield _Unit(own, start, stop, size * (stop - start) // (end - first))


def _cut(batches: Iterator[Any], skip: int, sizes: list[int]) -> Iterator[dict[str, Column]]:
    """The columns of as many rows as each size says, from PyArrow's record batches less their first `skip` rows."""
    batch: Any = ()
    at = skip  # the next row of `batch`
    for size in sizes:
        parts = []
        while size:
            while at >= len(batch):
                at, batch = at - len(batch), next(batches, None)
                if batch is None:
                    raise OSError("a row group holds fewer rows than its metadata says")
            parts.append(batch if not at and size >= len(batch) else batch[at : at + size])
            at, size = at + len(parts[-1]), size - len(parts[-1])
        yield columns_of(parts)
