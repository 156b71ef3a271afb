"""Rows for learning the next token: the six columns of MaxText's batches.

Besides its tokens, a row carries four words for each group of 32 tokens, in the field `SEGMENTS`:

0. a bit for each token that starts a segment, with the first token's as the highest;
1. a bit for each token whose successor is to be learnt;
2. how many segments the row has begun before the group;
3. how many tokens the segment has before the group, shifted past the number of the group's real tokens.

That is an eighth of the tokens' size, and a device derives every column from it with no scan along the row.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ..base import ConfigError, Ragged, offsets_of
from .fields import SEGMENTS, TOKENS, Array, Field, RowFormat

_GROUP, _WORDS, _COUNT_BITS = 32, 4, 6
Finish = Callable[[dict[str, Array]], Mapping[str, Array]]


def encode_segments(
    row_edges: np.ndarray, segment_edges: np.ndarray, without_loss: np.ndarray
) -> Ragged:
    """`SEGMENTS` for rows laid end to end. Edges are offsets that include the end, and the last lists tokens."""
    every_edge, row_edges = (
        row_edges,
        np.unique(row_edges),
    )  # A row is empty if its documents are all excluded.
    lengths = np.diff(row_edges)
    groups = -(-lengths // _GROUP)
    first_groups = offsets_of(groups)
    # From here on, offsets count as if each row began a new group.
    shifts, size = first_groups[:-1] * _GROUP - row_edges[:-1], int(first_groups[-1])

    def aligned(tokens: np.ndarray) -> np.ndarray:
        return tokens + shifts[row_edges.searchsorted(tokens, "right") - 1]

    def bits(tokens: np.ndarray) -> np.ndarray:
        flags = np.zeros(size * _GROUP, bool)
        flags[tokens] = True
        return np.packbits(flags).view(">u4")

    starts, offsets = aligned(segment_edges[:-1]), np.arange(0, size * _GROUP, _GROUP)
    before = offsets_of(np.bincount(starts // _GROUP, minlength=size))[:-1]
    real = np.full(size, _GROUP)
    real[first_groups[1:] - 1] = (lengths - 1) % _GROUP + 1
    words = np.empty((size, _WORDS), np.uint32)
    words[:, 0] = bits(starts)
    words[:, 1] = ~bits(aligned(without_loss))
    words[:, 2] = before - before[first_groups[:-1]].repeat(groups)
    words[:, 3] = (offsets - starts[np.maximum(before - 1, 0)]) << _COUNT_BITS | real
    return Ragged.cut(
        words.view(np.int32).ravel(), first_groups[row_edges.searchsorted(every_edge)] * _WORDS
    )


class CausalRows(RowFormat):
    """Any further fields become columns as they are. `finish` is a task's `columns`."""

    def __init__(
        self, length: int, *fields: Field, packs: bool = True, finish: Finish | None = None
    ) -> None:
        segments = Field(SEGMENTS, (-(-length // _GROUP) * _WORDS,), per="row")
        super().__init__(length, segments, *fields, packs=packs)
        self.finishes = (finish,) if finish else tuple[Finish, ...]()

    def extended(self, other: "CausalRows") -> "CausalRows":
        both = CausalRows(
            self.length, *self.fields[2:], *other.fields[2:], packs=self.packs and other.packs
        )
        both.finishes = self.finishes + other.finishes
        return both

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        batch, rows = self.derived(fields), fields[TOKENS].shape[:1]
        for finish in self.finishes:
            given = finish(batch)
            if not isinstance(given, Mapping) or any(
                np.shape(each)[:1] != rows for each in given.values()
            ):
                raise ConfigError(
                    "A task's `columns` must return a dict of arrays, each with an entry for every row."
                )
            batch = dict(given)
        return batch

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        others = dict(fields)
        tokens, words = others.pop(TOKENS), others.pop(SEGMENTS)
        xp = tokens.__array_namespace__()
        starts, loss, before, counts = (
            words[:, i::_WORDS, None].view(xp.uint32) for i in range(_WORDS)
        )
        place = xp.arange(_GROUP, dtype=xp.uint32)
        real = place < counts % (1 << _COUNT_BITS)

        def column(groups: Array) -> Array:
            return (
                xp.where(real, groups, 0)
                .astype(xp.int32)
                .reshape(len(tokens), -1)[:, : self.length]
            )

        begun = starts >> (_GROUP - 1 - place)  # The token's own bit is now the lowest.
        segments = before + xp.bitwise_count(begun)
        positions = column(
            xp.where(
                begun > 0, xp.bitwise_count(~begun & (begun - 1)), (counts >> _COUNT_BITS) + place
            )
        )
        next_starts = starts << 1 | xp.pad(starts[:, 1:], ((0, 0), (0, 1), (0, 0))) >> (_GROUP - 1)
        starts_next, is_learnt = (bits >> (_GROUP - 1 - place) & 1 for bits in (next_starts, loss))
        return {
            "inputs": tokens,
            "inputs_position": positions,
            "inputs_segmentation": column(segments),
            "targets": xp.pad(tokens[:, 1:], ((0, 0), (0, 1))),
            "targets_position": positions,
            "targets_segmentation": column((segments + starts_next) * is_learnt),
        } | others

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        plain = self.derived({name: row[name] for name in (TOKENS, SEGMENTS)})
        predicts_next = np.array_equal(batch["targets"][:, :-1], plain["targets"][:, :-1])
        loss = (batch if predicts_next else plain)["targets_segmentation"]
        return plain["inputs_segmentation"][0] > 0, np.append(False, loss[0, :-1] > 0)
