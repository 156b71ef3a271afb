"""Lays documents out as rows of tokens and marks."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from input_pipeline import marks, order
from input_pipeline.ragged import offsets_of
from input_pipeline.rows import packing
from input_pipeline.rows.tasks import Documents


class TokenStream(NamedTuple):
    """How MaxText's `mmap_*` keys mark the documents in a file of tokens."""

    indexed: bool  # whether its records are documents; if not they are rows
    eod_id: int
    reset_attention: bool
    mask_eod: bool
    shortest_segment: int


@dataclass(frozen=True)
class RowRules:
    length: int
    packing: str  # "whole", "concatenate", "none", or "pairs" for DPO
    truncate: bool
    most_segments: int
    mask_boundaries: bool
    stream: TokenStream | None = None


class Rows(NamedTuple):
    """Rows without their padding, one after another. Held as arrays, which the garbage collector need not walk."""

    tokens: np.ndarray
    marks: np.ndarray
    offsets: list[int]
    counts: np.ndarray  # [rows + 1, 3], cumulative: tokens, documents and truncated tokens
    pieces: np.ndarray  # [pieces, 3]: a document, and the first and the end token
    first_pieces: np.ndarray  # [rows + 1]


def assemble(documents: Documents, rules: RowRules, seed: int | None) -> Rows:
    """With a seed the rows are shuffled; without, they follow the documents' order."""
    ids, flags, lengths = documents.ids, documents.flags, documents.ids.lengths
    if not len(ids):
        nothing = np.empty(0, np.int32)
        return Rows(nothing, nothing, [0], np.zeros((1, 3), np.int64), nothing, nothing)
    kept = np.minimum(lengths, rules.length) if rules.truncate else lengths
    table, first_pieces = _arrange(_pack(kept, rules), seed)
    document, start, stop = table.T
    tokens = ids.parts(document, start, stop).joined()
    tokens = tokens.view(np.int32) if tokens.dtype == np.uint32 else tokens.astype(np.int32, copy=False)
    flagged = None if flags is None else flags.parts(document, start, stop).joined()

    dropped = lengths - kept if documents.truncated is None else documents.truncated
    totals = offsets_of(np.stack([stop - start, start == 0, (start == 0) * dropped[document]], axis=1))
    piece_offsets, counts = totals[:, 0], totals[first_pieces]
    offsets = piece_offsets[first_pieces]

    if rules.packing == "pairs":
        assert flagged is not None
        counts[:, 0] = offsets_of(flagged.reshape(len(table), -1).sum(axis=1))
        return Rows(tokens, flagged.astype(np.int32), offsets.tolist(), counts, table, first_pieces)
    edges = segments = piece_offsets
    if stream := rules.stream:
        after_eod = np.flatnonzero(tokens == stream.eod_id) + 1
        inner = after_eod
        if stream.indexed:
            # The index is the better witness: the id splits a document only if the document also ends with it.
            owners = document[np.searchsorted(piece_offsets, after_eod) - 1]
            inner = after_eod[ids.values[ids.stops[owners] - 1] == stream.eod_id]
        else:
            counts[:, 1] = np.searchsorted(after_eod, offsets, side="right")
        edges = np.union1d(piece_offsets, inner)
        segments = _merge(edges, offsets, stream, rules.most_segments) if stream.reset_attention else offsets
    marked = _mark(segments, offsets, rules.length)
    marked[(edges if rules.mask_boundaries else offsets)[1:] - 1] &= ~marks.LOSS
    if stream and stream.mask_eod:
        marked[after_eod - 1] &= ~marks.LOSS
    if flagged is not None:
        marked[:-1] &= ~marks.LOSS | flagged[1:].astype(np.int32)
    return Rows(tokens, marked, offsets.tolist(), counts, table, first_pieces)


def _pack(lengths: np.ndarray, rules: RowRules) -> packing.Packed:
    if rules.packing == "whole":
        return packing.best_fit_decreasing(lengths, rules.length, rules.most_segments)
    if rules.packing == "concatenate":
        return packing.concatenate(lengths, rules.length, rules.length if rules.stream else rules.most_segments)
    return packing.one_each(lengths, rules.length)


def _arrange(packed: packing.Packed, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The pieces in the order of their rows, and each row's first piece."""
    pieces, rows = packed
    sizes = np.bincount(rows)
    if seed is None:
        in_order = rows[np.lexsort((pieces[:, 1], pieces[:, 0]))]
        ranking = np.unique(in_order, return_index=True)[1].argsort()
    else:
        # Every stretch of a window then holds its share of the documents, which weights by documents rely on.
        ranking = order.balanced(sizes, seed)
    return pieces[ranking.argsort()[rows].argsort(kind="stable")], offsets_of(sizes[ranking])


def _merge(edges: np.ndarray, offsets: np.ndarray, stream: TokenStream, most_segments: int) -> np.ndarray:
    """Keeps an edge only if it is far enough past the last one kept, and the row may have another segment."""
    rows = np.searchsorted(offsets, edges, side="right") - 1
    kept = np.ones(len(edges), bool)
    if (shortest := stream.shortest_segment) > 1:
        close = np.flatnonzero((np.diff(edges) <= shortest) & (edges != offsets[rows])[1:])
        dropped: list[int] = []
        for i, before, edge in zip(close.tolist(), edges[close].tolist(), edges[close + 1].tolist(), strict=True):
            if not dropped or dropped[-1] != i:
                last = before
            if edge - last <= shortest:
                dropped.append(i + 1)
        kept[dropped] = False
    edges, rows = edges[kept], rows[kept]
    return edges[np.arange(len(edges)) - np.searchsorted(rows, rows) < most_segments]


@functools.lru_cache(maxsize=4)
def _ramp(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int32) << marks.POSITION_SHIFT


def _mark(segments: np.ndarray, offsets: np.ndarray, row_length: int) -> np.ndarray:
    """Marks with the loss on everywhere. Both arguments are offsets of tokens, with the end as their last."""
    starts, total = segments[:-1], int(segments[-1])
    base = ((1 - starts) << marks.POSITION_SHIFT) + marks.LOSS
    if marks.holds_segment(row_length):
        first_in_row = np.searchsorted(starts, offsets[np.searchsorted(offsets, starts, side="right") - 1])
        base += (np.arange(len(starts)) - first_in_row + 1) << marks.SEGMENT_SHIFT
    marked = np.repeat(base.astype(np.int32), np.diff(segments))
    marked += _ramp(1 << total.bit_length())[:total]
    return marked
