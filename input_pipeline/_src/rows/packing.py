"""Decides which pieces of which documents share a row."""

import bisect
from typing import NamedTuple

import numpy as np

from ..base import offsets_of


class Packed(NamedTuple):
    pieces: np.ndarray  # [pieces, 3]: a document, and the first and the end token
    rows: np.ndarray  # the row of each piece; a row's pieces stand in it in this order


def cut(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """Pieces that fit a row, in the documents' order."""
    counts = -(-lengths // row_length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(documents)) - offsets_of(counts)[documents]) * row_length
    return np.stack(
        [documents, starts, np.minimum(starts + row_length, lengths[documents])], axis=1
    )


def one_each(lengths: np.ndarray, row_length: int) -> Packed:
    pieces = cut(lengths, row_length)
    return Packed(pieces, np.arange(len(pieces)))


def best_fit_decreasing(lengths: np.ndarray, row_length: int, max_segments: int) -> Packed:
    """Puts each piece, longest first, in the fullest row that has room for it."""
    pieces = cut(lengths, row_length)
    pieces = pieces[(pieces[:, 1] - pieces[:, 2]).argsort(kind="stable")]
    rows: list[int] = []
    held: list[int] = []  # the pieces in each row
    room: list[int] = []  # for each open row, in order: its free tokens << 32 | its number
    for needed in ((pieces[:, 2] - pieces[:, 1]) << 32).tolist():
        if room and room[-1] >= needed:
            entry = room.pop(bisect.bisect_left(room, needed))
        else:
            entry = row_length << 32 | len(held)
            held.append(0)
        rows.append(row := entry & 0xFFFFFFFF)
        held[row] += 1
        if (entry := entry - needed) >> 32 and held[row] < max_segments:
            bisect.insort(room, entry)
    return Packed(pieces, np.array(rows, np.int64))


def concatenate(lengths: np.ndarray, row_length: int, max_segments: int) -> Packed:
    """Fills each row to its end; a document that does not fit goes on in the next."""
    table: list[int] = []
    row, free, held = -1, 0, 0
    for document, length in enumerate(lengths.tolist()):
        start = 0
        while start < length:
            if not free or held == max_segments:
                row, free, held = row + 1, row_length, 0
            size = min(free, length - start)
            table += document, start, start + size, row
            start, free, held = start + size, free - size, held + 1
    columns = np.array(table, np.int64).reshape(-1, 4)
    return Packed(columns[:, :3], columns[:, 3])
