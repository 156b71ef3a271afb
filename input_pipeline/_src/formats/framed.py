"""Formats whose records follow one another with no index.

A record belongs to the block in which it starts.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from ..base import DataError
from ..storage import Inflater, RangedFile
from .data_file import Block, DataFile, FileInfo, ReadOptions
from .records import STORED, Column, Numbers, slice_column
from .subsets import Ranges

# So much is fetched past a block's end, so that its last record seldom costs another request.
_SLACK_BYTES = 8 << 10


class Buffer:
    """The bytes of a file from `offset` on, fetched as they are needed."""

    def __init__(self, read: Callable[[int], bytes], offset: int) -> None:
        self._read = read
        self.offset = offset
        self.data = b""

    def reach(self, size: int) -> bool:
        """Fetches until `data` has `size` bytes. Returns False if the file ends before that."""
        if len(self.data) < size:
            self.data += self._read(size - len(self.data) + _SLACK_BYTES)
        return len(self.data) >= size

    def drop(self, size: int) -> None:
        """Forgets the first bytes."""
        self.data = self.data[size:]
        self.offset += size


class Frames(NamedTuple):
    """The records that were found in a part of a buffer."""

    offsets: Numbers  # where each starts in the buffer
    items: Column
    end: int  # where the next record starts


class FramedFile(DataFile):
    """A format in which the start of the next record can be found from any byte.

    Such a file is read in ranges of bytes. If it is compressed, or sliced by records, it is read
    from its start. A format whose records cannot be found from the middle may still use this class:
    its `describe` then always gives `sequential_parts=1`.
    """

    bytes_per_token = 4
    may_be_empty = True
    option_names: ClassVar[tuple[str, ...]] = ("compression",)

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        if file.sliced or file.compression is not None:
            return file._replace(data_bytes=file.size, sequential_parts=1)
        return file._replace(data_bytes=file.size, sequential_parts=0)

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        """Finds the first record that starts after byte 0. Returns `stop` if none is before it."""
        raise NotImplementedError

    def _split(self, buffer: Buffer, start: int, stop: int) -> Frames:
        """Takes the record at `start`, and those that follow it and start before `stop`."""
        raise NotImplementedError

    def _own_ranges(self) -> Ranges:
        return self._subset_ranges(self.file.size)

    def _block(self, start: int, stop: int) -> Block:
        # The byte before the range shows whether a record starts with the range.
        file = RangedFile(self._read, self.file.size)
        buffer = Buffer(file.read, file.seek(max(start - 1, 0)))
        size = stop - buffer.offset
        buffer.reach(size)
        first = self._first_start(buffer, size) if start else 0
        frames = self._split(buffer, first, size)
        return Block(buffer.offset + np.asarray(frames.offsets, np.int64), {STORED: frames.items})

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        blocks = self._blocks(block_bytes)
        if self.file.sliced:
            blocks = self._sliced(blocks)
        return itertools.islice(blocks, skip, None)

    def _blocks(self, block_bytes: int) -> Iterator[Block]:
        """Yields all the file's records, numbered from 0."""
        inflater = self._inflater()
        buffer = Buffer(inflater.at_least, 0)
        span_up_to = span_function(inflater, self.file)
        number = 0
        covered = 0
        while buffer.reach(block_bytes) or buffer.data:
            frames = self._split(buffer, 0, min(block_bytes, len(buffer.data)))
            buffer.drop(frames.end)
            reached = self.file.data_bytes
            if not self.file.sliced and buffer.reach(1):  # `_sliced` gives spans by records.
                reached = max(covered, span_up_to(buffer.offset))
            if not len(frames.items):
                continue
            yield Block(
                numbers=range(number, number + len(frames.items)),
                columns={STORED: frames.items},
                span=reached - covered,
                size=frames.end,
                held=inflater.held + len(buffer.data),
                behind=buffer.offset,
            )
            number += len(frames.items)
            covered = reached

    def _sliced(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Cuts the records of a TFDS slice out of the blocks of the whole file."""
        file = self.file
        end = file.first + file.records
        covered = 0
        for block in blocks:
            base = block.numbers[0]
            start = max(base, file.first)
            stop = min(base + len(block.numbers), end)
            if start < stop:
                reached = file.data_bytes * (stop - file.first) // file.records
                items = slice_column(block.columns[STORED], start - base, stop - base)
                yield block._replace(
                    numbers=range(start, stop), columns={STORED: items}, span=reached - covered
                )
                covered = reached
            if stop == end:
                return
        raise DataError(
            f"{file.path} has fewer records than dataset_info.json says. Copy it again."
        )

    def where(self, number: int) -> str:
        if self.file.sequential_parts:
            return f"record {number}"
        return f"the record at byte {number}"


class SizedRecord(NamedTuple):
    """An undecoded record, from a format that finds its records one at a time."""

    number: int
    item: object
    size: int  # its bytes in the inflated file


def in_blocks(
    records: Iterable[SizedRecord],
    block_bytes: int,
    span_up_to: Callable[[int], int],
    data_bytes: int,
    held: int,
) -> Iterator[Block]:
    """Groups records into blocks of about `block_bytes`, whose spans add up to `data_bytes`.

    `span_up_to` converts a sum of the records' sizes to the span that they stand for.
    """
    numbers: list[int] = []
    items: list[object] = []
    start = 0  # of the block, in inflated bytes
    end = 0
    covered = 0  # the spans of the blocks before it

    def block(span: int) -> Block:
        return Block(numbers, {STORED: items}, span=span, size=end - start, held=held, behind=end)

    for record in records:
        if end - start >= block_bytes:
            reached = max(covered, span_up_to(end))
            yield block(reached - covered)
            numbers = []
            items = []
            start = end
            covered = reached
        numbers.append(record.number)
        items.append(record.item)
        end += record.size
    if items:
        yield block(data_bytes - covered)


def span_function(inflater: Inflater, file: FileInfo) -> Callable[[int], int]:
    """Returns a function from a count of inflated bytes to the `data_bytes` that they stand for."""
    return lambda inflated: inflater.stored(inflated) * file.data_bytes // file.size
