"""Decides where attention and loss stop within rows.

A segment is a range of tokens that may attend to each other. Usually each piece of a document is
one. In a file of tokens, MaxText's `mmap_*` keys decide.

All offsets here count the tokens of rows laid end to end, without padding. A list of edges is
sorted, starts with 0, and ends with the number of tokens.
"""

from typing import NamedTuple

import numpy as np

from ..base import Ragged
from .rules import RowRules


class Edges(NamedTuple):
    """Where things begin and end among the tokens."""

    rows: np.ndarray
    pieces: np.ndarray
    after_eod: np.ndarray  # in a file of tokens, the offset just past each end-of-document token


class Segments(NamedTuple):
    """The segments of some rows, and the tokens from which nothing is predicted."""

    edges: np.ndarray
    without_loss: np.ndarray  # the tokens whose successor is not learnt


def find_segments(edges: Edges, whole_documents: Ragged, rules: RowRules) -> Segments:
    """Finds the segments. `whole_documents` has, for each piece, all the tokens of its document."""
    token_file = rules.token_file
    document_edges = edges.pieces
    segment_edges = edges.pieces
    if token_file:
        inner_edges = edges.after_eod
        if token_file.has_documents:
            inner_edges = _true_document_ends(edges, whole_documents, token_file.eod_id)
        document_edges = np.union1d(edges.pieces, inner_edges)
        segment_edges = edges.rows
        if token_file.reset_attention:
            kept = _without_short_segments(document_edges, edges.rows, token_file.shortest_segment)
            segment_edges = _within_limit(kept, edges.rows, rules.max_segments)

    loss_stops = document_edges[1:]
    if not rules.packing.mask_boundaries:
        loss_stops = np.unique(edges.rows)[1:]
    if token_file and token_file.mask_eod:
        loss_stops = np.append(loss_stops, edges.after_eod)
    return Segments(edges=segment_edges, without_loss=loss_stops - 1)


def _true_document_ends(edges: Edges, whole_documents: Ragged, eod_id: int) -> np.ndarray:
    """Keeps an end-of-document token only if the indexed document around it also ends with one.

    If it does not, the file was written without such tokens, and the id stands for something else.
    """
    pieces = np.searchsorted(edges.pieces, edges.after_eod) - 1
    last_ids = whole_documents.values[whole_documents.stops[pieces] - 1]
    return edges.after_eod[last_ids == eod_id]


def _without_short_segments(edges: np.ndarray, row_edges: np.ndarray, shortest: int) -> np.ndarray:
    """Drops each edge that is at most `shortest` past the last one kept, unless it starts a row.

    >>> _without_short_segments(np.array([0, 2, 4, 5, 8]), np.array([0, 8]), shortest=3).tolist()
    [0, 4, 8]
    """
    if shortest <= 1:
        return edges
    starts_row = edges == row_edges[_row_of(edges, row_edges)]
    # Only an edge that is close to its neighbour can be dropped, so the loop visits no other.
    close = np.flatnonzero((np.diff(edges) <= shortest) & ~starts_row[1:]) + 1
    dropped: list[int] = []
    last_kept = 0
    for index, previous, edge in zip(
        close.tolist(), edges[close - 1].tolist(), edges[close].tolist(), strict=True
    ):
        is_previous_kept = not dropped or dropped[-1] != index - 1
        if is_previous_kept:
            last_kept = previous
        if edge - last_kept <= shortest:
            dropped.append(index)
    return np.delete(edges, dropped)


def _within_limit(edges: np.ndarray, row_edges: np.ndarray, max_segments: int) -> np.ndarray:
    """Keeps the first `max_segments` edges of each row, so that its last segment takes the rest."""
    rows = _row_of(edges, row_edges)
    place_in_row = np.arange(len(edges)) - np.searchsorted(rows, rows)
    return edges[place_in_row < max_segments]


def _row_of(offsets: np.ndarray, row_edges: np.ndarray) -> np.ndarray:
    return np.searchsorted(row_edges, offsets, side="right") - 1
