"""Decides which pieces of which documents share a row. It sees only the documents' lengths."""

import bisect
from typing import NamedTuple

import numpy as np

from ..base import offsets_of

_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1


class Pieces(NamedTuple):
    """Ranges of tokens. Piece `i` is `documents[i]` from `starts[i]` up to `stops[i]`."""

    documents: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def take(self, chosen: np.ndarray) -> "Pieces":
        """Selects pieces by their indices, or by a mask."""
        return Pieces(
            documents=self.documents[chosen], starts=self.starts[chosen], stops=self.stops[chosen]
        )

    def table(self) -> np.ndarray:
        """The pieces as one array of `[pieces, 3]`: document, start and stop."""
        return np.stack([self.documents, self.starts, self.stops], axis=1)


class Packed(NamedTuple):
    """Pieces, each with its row. Those of one row stand in it in this order."""

    pieces: Pieces
    rows: np.ndarray

    def without_last_row(self) -> "Packed":
        """Drops the row of the last piece, and any after it."""
        is_kept = self.rows < self.rows[-1]
        return Packed(pieces=self.pieces.take(is_kept), rows=self.rows[is_kept])


def cut(lengths: np.ndarray, row_length: int) -> Pieces:
    """Cuts each document into pieces of a whole row, and one for what is left.

    >>> cut(np.array([5, 2]), row_length=4).table().tolist()
    [[0, 0, 4], [0, 4, 5], [1, 0, 2]]
    """
    piece_counts = (lengths + row_length - 1) // row_length
    documents = np.repeat(np.arange(len(lengths)), piece_counts)
    place_in_document = np.arange(len(documents)) - offsets_of(piece_counts)[documents]
    starts = place_in_document * row_length
    stops = np.minimum(starts + row_length, lengths[documents])
    return Pieces(documents=documents, starts=starts, stops=stops)


def one_each(lengths: np.ndarray, row_length: int) -> Packed:
    """Gives each piece a row of its own."""
    pieces = cut(lengths, row_length)
    return Packed(pieces=pieces, rows=np.arange(len(pieces.documents)))


def best_fit_decreasing(lengths: np.ndarray, row_length: int, max_segments: int) -> Packed:
    """Puts each piece, longest first, in the fullest row that has room for it.

    >>> packed = best_fit_decreasing(np.array([1, 2, 3, 2]), row_length=4, max_segments=4)
    >>> packed.pieces.documents.tolist(), packed.rows.tolist()
    ([2, 1, 3, 0], [0, 1, 1, 0])
    """
    pieces = cut(lengths, row_length)
    pieces = pieces.take(np.argsort(-pieces.lengths, kind="stable"))

    # An open row is the integer `free tokens << _ROW_BITS | row`. It sorts as that pair would,
    # and is much quicker to compare. This loop runs once for every document of a run.
    open_rows: list[int] = []  # sorted, so that the fullest comes first
    pieces_in_row: list[int] = []
    rows: list[int] = []
    for needed in (pieces.lengths << _ROW_BITS).tolist():
        if open_rows and open_rows[-1] >= needed:
            open_row = open_rows.pop(bisect.bisect_left(open_rows, needed))
        else:
            open_row = row_length << _ROW_BITS | len(pieces_in_row)
            pieces_in_row.append(0)
        row = open_row & _ROW_MASK
        rows.append(row)
        pieces_in_row[row] += 1
        open_row -= needed
        has_free_tokens = open_row > _ROW_MASK
        if has_free_tokens and pieces_in_row[row] < max_segments:
            bisect.insort(open_rows, open_row)
    return Packed(pieces=pieces, rows=np.array(rows, np.int64))


def concatenate(lengths: np.ndarray, row_length: int, max_segments: int) -> Packed:
    """Fills each row to its end. A document that does not fit goes on in the next row.

    >>> packed = concatenate(np.array([3, 3]), row_length=4, max_segments=4)
    >>> packed.pieces.table().tolist(), packed.rows.tolist()
    ([[0, 0, 3], [1, 0, 1], [1, 1, 3]], [0, 0, 1])
    """
    table: list[int] = []  # four numbers for each piece
    row = 0
    free_tokens = row_length
    pieces_in_row = 0
    for document, length in enumerate(lengths.tolist()):
        start = 0
        while start < length:
            if free_tokens == 0 or pieces_in_row == max_segments:
                row += 1
                free_tokens = row_length
                pieces_in_row = 0
            size = min(free_tokens, length - start)
            table += (document, start, start + size, row)
            start += size
            free_tokens -= size
            pieces_in_row += 1
    documents, starts, stops, rows = np.array(table, np.int64).reshape(-1, 4).T
    return Packed(pieces=Pieces(documents=documents, starts=starts, stops=stops), rows=rows)
