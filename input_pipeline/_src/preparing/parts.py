"""Cuts a source's files into parts. It goes by their sizes alone, so every job cuts them alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..formats import FileInfo


@dataclass(frozen=True)
class PartSizes:
    """In bytes of the source. They decide what is in which part, and so the output's bytes."""

    block: int = 1 << 20  # is fetched with one request, and tokenized together
    smallest_part: int = 1 << 20
    largest_part: int = 512 << 20

    def part_bytes(self, source_bytes: int) -> int:
        """Returns the size of a part. A source of four times the size gets twice as many.

        >>> [size // PartSizes().part_bytes(size) for size in (1 << 24, 1 << 30, 1 << 44)]
        [8, 64, 32768]
        """
        size = math.isqrt(source_bytes * self.smallest_part // 4)
        return min(max(size, self.smallest_part), self.largest_part)


class Piece(NamedTuple):
    """The shares from `start` to `stop`, of a file that is cut into `shares` near-equal ones.

    In a file that can be entered anywhere, each share is a block. Any other file has as many
    shares as pieces, and each is read from its start.
    """

    file: int
    start: int
    stop: int
    shares: int
    bytes: int


class Part(NamedTuple):
    """Consecutive pieces, which become one `.bin` file."""

    pieces: tuple[Piece, ...]

    @property
    def bytes(self) -> int:
        return sum(piece.bytes for piece in self.pieces)


def cut_into_parts(files: Sequence[FileInfo], sizes: PartSizes) -> list[Part]:
    """Returns parts that together have every record once, in the order of the files."""
    data_files = {index: file for index, file in enumerate(files) if not file.left_out}
    part_bytes = sizes.part_bytes(sum(file.data_bytes for file in data_files.values()))
    parts = []
    pieces: list[Piece] = []
    filled = 0
    for index, file in data_files.items():
        for piece in _pieces_of(index, file, part_bytes, sizes.block):
            is_nearer_without = filled + piece.bytes // 2 > part_bytes
            if pieces and is_nearer_without:
                parts.append(Part(tuple(pieces)))
                pieces = []
                filled = 0
            pieces.append(piece)
            filled += piece.bytes
    return [*parts, Part(tuple(pieces))]


def _pieces_of(index: int, file: FileInfo, part_bytes: int, block_bytes: int) -> Iterator[Piece]:
    pieces = max(1, round(file.data_bytes / part_bytes))
    if file.sequential_parts:
        pieces = min(pieces, file.sequential_parts)
        shares = pieces
    else:
        shares = max(pieces, round(file.data_bytes / block_bytes))
    for number in range(pieces):
        start = shares * number // pieces
        stop = shares * (number + 1) // pieces
        size = file.data_bytes * stop // shares - file.data_bytes * start // shares
        yield Piece(file=index, start=start, stop=stop, shares=shares, bytes=size)
