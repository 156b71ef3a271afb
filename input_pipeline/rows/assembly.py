"""Lays documents out as rows of tokens and marks."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from input_pipeline import marks, order
from input_pipeline.rows import packing
from input_pipeline.rows.joining import join
from input_pipeline.rows.packing import Piece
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
    lengths = [len(ids) for ids in documents.ids]
    rows = _pack(lengths, rules)
    if not rows:
        nothing = np.empty(0, np.int32)
        return Rows(nothing, nothing, [0], np.zeros((1, 3), np.int64), nothing, nothing)
    if seed is None:
        rows.sort(key=min)
    else:
        # Every stretch of a window then holds its share of the documents, which weights by documents rely on.
        rows = [rows[i] for i in order.balanced(np.fromiter(map(len, rows), np.int64), seed).tolist()]
    pieces = list(itertools.chain.from_iterable(rows))
    ids, flags = documents.ids, documents.flags
    tokens = join([ids[d][a:b] for d, a, b in pieces]).astype(np.int32, copy=False)
    flagged = None if flags is None else join([flags[d][a:b] for d, a, b in pieces])

    table = np.fromiter(itertools.chain.from_iterable(pieces), np.int64).reshape(-1, 3)
    document, start, stop = table.T
    piece_offsets = np.concatenate([[0], np.cumsum(stop - start)])
    first_pieces = np.cumsum([0, *map(len, rows)])
    offsets = piece_offsets[first_pieces]
    kept = np.bincount(document, stop - start, len(lengths)).astype(np.int64)
    dropped = np.array(documents.truncated if documents.truncated else lengths - kept)
    per_piece = np.stack([stop - start, start == 0, (start == 0) * dropped[document]], axis=1)
    counts = np.concatenate([[[0, 0, 0]], np.cumsum(per_piece, axis=0)])[first_pieces]

    if rules.packing == "pairs":
        assert flagged is not None
        counts[1:, 0] = np.cumsum(flagged.reshape(len(rows), -1).sum(axis=1))
        return Rows(tokens, flagged.astype(np.int32), offsets.tolist(), counts, table, first_pieces)
    edges = segments = piece_offsets
    if stream := rules.stream:
        after_eod = np.flatnonzero(tokens == stream.eod_id) + 1
        inner = after_eod
        if stream.indexed:
            # The index is the better witness: the id splits a document only if the document also ends with it.
            owners = document[np.searchsorted(piece_offsets, after_eod) - 1]
            inner = after_eod[np.array([ids[d][-1] == stream.eod_id for d in owners.tolist()], bool)]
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


def _pack(lengths: list[int], rules: RowRules) -> list[list[Piece]]:
    if rules.packing == "pairs":
        return [[(document, 0, length)] for document, length in enumerate(lengths)]
    if rules.packing == "concatenate":
        kept = [min(length, rules.length) for length in lengths] if rules.truncate else lengths
        return packing.concatenate(kept, rules.length, rules.length if rules.stream else rules.most_segments)
    pieces = packing.cut(lengths, rules.length, rules.truncate)
    if rules.packing == "none":
        return [[piece] for piece in pieces]
    return packing.best_fit_decreasing(pieces, rules.length, rules.most_segments)


def _merge(edges: np.ndarray, offsets: np.ndarray, stream: TokenStream, most_segments: int) -> np.ndarray:
    """Keeps an edge only if it is far enough past the last one kept, and the row may have another segment."""
    row_starts, kept, in_row = set(offsets.tolist()), [0], 1
    shortest = stream.shortest_segment if stream.shortest_segment > 1 else 0
    for edge in edges[1:].tolist():
        if edge in row_starts:
            in_row = 0
        elif edge - kept[-1] <= shortest or in_row == most_segments:
            continue
        kept.append(edge)
        in_row += 1
    return np.array(kept)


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
