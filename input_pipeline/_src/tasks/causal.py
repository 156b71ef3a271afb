"""Rows for learning the next token: the six columns of MaxText's batches.

Each token travels with one int32 in the field `SEGMENTS`. Bit 0 says that the next token is to be learnt. Then come the
position plus one, and from bit 16 the segment. In rows too long for that, the position takes all the bits and the
devices count the segments.
"""

import functools
from collections.abc import Mapping

import numpy as np

from .task import SEGMENTS, TOKENS, Array, Field, RowFormat

LOSS_BIT = 1
_POSITION_SHIFT = 1
_SEGMENT_SHIFT = 16


def _holds_segment(row_length: int) -> bool:
    return row_length < 1 << (_SEGMENT_SHIFT - _POSITION_SHIFT)


@functools.lru_cache(maxsize=4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int32) << _POSITION_SHIFT


def encode_segments(segment_edges: np.ndarray, row_edges: np.ndarray, row_length: int) -> np.ndarray:
    """`SEGMENTS` for rows laid end to end, with the loss on everywhere. Edges are offsets, and include the end."""
    starts, total = segment_edges[:-1], int(segment_edges[-1])
    base = ((1 - starts) << _POSITION_SHIFT) + LOSS_BIT
    if _holds_segment(row_length):
        first_in_row = np.searchsorted(starts, row_edges[np.searchsorted(row_edges, starts, side="right") - 1])
        base += (np.arange(len(starts)) - first_in_row + 1) << _SEGMENT_SHIFT
    codes = np.repeat(base.astype(np.int32), np.diff(segment_edges))
    codes += _counting(1 << total.bit_length())[:total]
    return codes


class CausalRows(RowFormat):
    """Any further fields become columns as they are."""

    def __init__(self, length: int, *fields: Field) -> None:
        super().__init__(length, Field(SEGMENTS, (length,)), *fields)

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        others = dict(fields)
        tokens, codes = others.pop(TOKENS), others.pop(SEGMENTS)
        xp = tokens.__array_namespace__()
        if _holds_segment(self.length):
            segments, counted = codes >> _SEGMENT_SHIFT, (codes & ((1 << _SEGMENT_SHIFT) - 1)) >> _POSITION_SHIFT
        else:
            counted = codes >> _POSITION_SHIFT
            segments = xp.where(counted > 0, xp.cumsum(counted == 1, axis=1, dtype=xp.int32), 0)
        positions = xp.maximum(counted - 1, 0)
        return others | {
            "inputs": tokens,
            "inputs_position": positions,
            "inputs_segmentation": segments,
            "targets": xp.pad(tokens[:, 1:], ((0, 0), (0, 1))),
            "targets_position": positions,
            "targets_segmentation": xp.pad(segments[:, 1:], ((0, 0), (0, 1))) * (codes & LOSS_BIT),
        }

    def real_and_learnt(self, row: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return row[SEGMENTS] != 0, np.append(False, row[SEGMENTS][:-1] & LOSS_BIT > 0)
