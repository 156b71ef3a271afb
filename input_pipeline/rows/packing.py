"""Decides which pieces of which documents share a row."""

import bisect
from collections.abc import Sequence

Piece = tuple[int, int, int]
"""A document, and the first and the end token of the piece."""


def cut(lengths: Sequence[int], row_length: int, truncate: bool) -> list[Piece]:
    if truncate:
        return [(document, 0, min(length, row_length)) for document, length in enumerate(lengths)]
    return [
        (document, start, min(start + row_length, length))
        for document, length in enumerate(lengths)
        for start in range(0, length, row_length)
    ]


def best_fit_decreasing(pieces: list[Piece], row_length: int, most_segments: int) -> list[list[Piece]]:
    """Puts each piece, longest first, in the fullest row that has room for it."""
    rows: list[list[Piece]] = []
    room: list[int] = []  # for each open row, in order: its free tokens << 32 | its number
    for piece in sorted(pieces, key=lambda piece: piece[1] - piece[2]):
        needed = (piece[2] - piece[1]) << 32
        at = bisect.bisect_left(room, needed)
        if at == len(room):
            entry = row_length << 32 | len(rows)
            rows.append([])
        else:
            entry = room.pop(at)
        row = rows[entry & 0xFFFFFFFF]
        row.append(piece)
        if (entry := entry - needed) >> 32 and len(row) < most_segments:
            bisect.insort(room, entry)
    return rows


def concatenate(lengths: Sequence[int], row_length: int, most_segments: int) -> list[list[Piece]]:
    """Fills each row to its end; a document that does not fit goes on in the next."""
    rows: list[list[Piece]] = []
    free = 0
    for document, length in enumerate(lengths):
        start = 0
        while start < length:
            if not free or len(rows[-1]) == most_segments:
                rows.append([])
                free = row_length
            size = min(free, length - start)
            rows[-1].append((document, start, start + size))
            start, free = start + size, free - size
    return rows
