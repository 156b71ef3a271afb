"""Formats whose records follow one another with no index. A record belongs to the block in which it starts."""

from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import numpy as np

from ..base import DataError, Ragged
from ..storage import Inflater, RangedFile
from .data_file import Block, DataFile, FileInfo, ReadOptions
from .records import STORED, Column, Numbers
from .subsets import Stretches

_SLACK_BYTES = (
    8 << 10
)  # fetched past a block's end, so that its last record seldom costs another request


class Buffer:
    """The bytes of a file from `offset` on, fetched as they are needed."""

    def __init__(self, read: Callable[[int], bytes], offset: int) -> None:
        self._read, self.offset, self.data = read, offset, b""

    def reach(self, size: int) -> bool:
        """Whether `data` holds, or can be made to hold, `size` bytes."""
        if len(self.data) < size:
            self.data += self._read(size - len(self.data) + _SLACK_BYTES)
        return len(self.data) >= size

    def drop(self, size: int) -> None:
        self.data, self.offset = self.data[size:], self.offset + size


def in_blocks(
    records: Iterable[tuple[int, object, int]],
    block_bytes: int,
    stored: Callable[[int], int],
    load: int,
    held: int,
) -> Iterator[Block]:
    """Groups records, each with its number and size. `stored` gives the bytes of the file for a sum of sizes."""
    numbers: list[int] = []
    items: list[object] = []
    start = end = covered = 0
    for number, item, size in records:
        if end - start >= block_bytes:
            reached = max(covered, stored(end))
            yield Block(numbers, {STORED: items}, reached - covered, end - start, held, end)
            numbers, items, start, covered = [], [], end, reached
        numbers.append(number)
        items.append(item)
        end += size
    if items:
        yield Block(numbers, {STORED: items}, load - covered, end - start, held, end)


def share_of_load(inflater: Inflater, file: FileInfo) -> Callable[[int], int]:
    """From a number of inflated bytes to how much of the file's load they stand for."""
    return lambda inflated: inflater.stored(inflated) * file.data_bytes // file.size


class FramedFile(DataFile):
    bytes_per_token = 4
    may_be_empty = True
    option_names: ClassVar[tuple[str, ...]] = ("compression",)

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        is_sequential = file.sliced or file.compression is not None
        return file._replace(data_bytes=file.size, sequential_parts=int(is_sequential))

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        """Where the first record starts, from byte 1 on; `stop` if none starts before it."""
        raise NotImplementedError

    def _split(self, buffer: Buffer, start: int, stop: int) -> tuple[Numbers, Column, int]:
        """The offsets and contents of the records that start from `start` and before `stop`, and where they end."""
        raise NotImplementedError

    def _own_stretches(self) -> Stretches:
        return self._stretches(self.file.size)

    def _block(self, start: int, stop: int) -> Block:
        file = RangedFile(self._read, self.file.size)
        buffer = Buffer(file.read, file.seek(max(start - 1, 0)))
        stop -= buffer.offset
        buffer.reach(stop)
        offsets, items, _ = self._split(
            buffer, self._first_start(buffer, stop) if start else 0, stop
        )
        return Block(buffer.offset + np.asarray(offsets, np.int64), {STORED: items})

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        """Skipped blocks must be inflated and counted all the same."""
        file = self.file
        inflater = self._inflater()
        buffer, number, covered = Buffer(inflater.at_least, 0), 0, 0
        stored = share_of_load(inflater, file)
        end = file.first + file.records if file.sliced else 2**62
        while number < end and (buffer.reach(block_bytes) or buffer.data):
            _, items, size = self._split(buffer, 0, min(block_bytes, len(buffer.data)))
            buffer.drop(size)
            numbers = range(max(number, file.first), min(number + len(items), end))
            chosen = slice(numbers.start - number, numbers.start - number + len(numbers))
            number += len(items)
            if file.sliced:
                reached = (
                    file.data_bytes * (max(numbers.stop, file.first) - file.first) // file.records
                )
            else:
                reached = (
                    max(covered, stored(buffer.offset)) if buffer.reach(1) else file.data_bytes
                )
            if numbers and (skip := skip - 1) < 0:
                kept = items.take(chosen) if isinstance(items, Ragged) else items[chosen]
                held = inflater.held + len(buffer.data)
                yield Block(numbers, {STORED: kept}, reached - covered, size, held, buffer.offset)
            covered = reached if numbers else covered
        if file.sliced and number < end:
            raise DataError(
                f"{file.path} has fewer records than dataset_info.json says. Copy it again."
            )

    def where(self, number: int) -> str:
        return f"record {number}" if self.file.sequential_parts else f"the record at byte {number}"
