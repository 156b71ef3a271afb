"""Rows for learning the next token, which become the six columns of MaxText's batches.

Only the tokens travel in full. The field `SEGMENTS` has four words for each group of 32 tokens.
That is an eighth of the tokens' size, and from it a device derives every other column with no
scan along the row.

For example, a row of the documents `a b c` and `d e` has one group:

    tokens           a b c d e
    start bits       1 0 0 1 0
    loss bits        1 1 0 1 0
    segments before  0
    position, count  0 and 5

and gives these columns, each followed by zeros:

    inputs_segmentation   1 1 1 2 2
    inputs_position       0 1 2 0 1
    targets               b c d e 0
    targets_segmentation  1 1 0 2 0
"""

from collections.abc import Mapping

import numpy as np

from ..base import ConfigError, Ragged, offsets_of
from .fields import SEGMENTS, TOKENS, Array, Field, Finish, RowFormat

_GROUP = 32  # tokens

# The words of a group. In the first two, the highest bit is that of the group's first token.
_START_BITS = 0  # set for each token that starts a segment
_LOSS_BITS = 1  # set for each token whose successor is learnt
_SEGMENTS_BEFORE = 2  # how many segments the row has begun before the group
_POSITION_AND_COUNT = 3  # `position << _COUNT_BITS | the number of the group's real tokens`
_WORDS = 4
_COUNT_BITS = 6  # `position` is how many tokens the last of those segments has before the group.


def encode_segments(
    row_edges: np.ndarray, segment_edges: np.ndarray, without_loss: np.ndarray
) -> Ragged:
    """Makes the field `SEGMENTS` for rows whose tokens lie end to end.

    Args:
        row_edges: the offset at which each row starts, and then the number of tokens.
        segment_edges: the same for the segments.
        without_loss: the offsets of the tokens whose successor is not learnt.
    """
    filled_edges = np.unique(row_edges)  # A row is empty if its documents are all excluded.
    lengths = np.diff(filled_edges)
    groups_in_row = _groups_for(lengths)
    group_edges = offsets_of(groups_in_row)
    first_groups = group_edges[:-1]
    last_groups = group_edges[1:] - 1
    group_count = int(group_edges[-1])
    padding_before_row = first_groups * _GROUP - filled_edges[:-1]

    def padded(offsets: np.ndarray) -> np.ndarray:
        """Moves offsets to where they would be if each row were padded to whole groups."""
        rows = filled_edges.searchsorted(offsets, "right") - 1
        return offsets + padding_before_row[rows]

    starts = padded(segment_edges[:-1])
    starts_in_group = np.bincount(starts // _GROUP, minlength=group_count)
    starts_before = offsets_of(starts_in_group)[:-1]
    latest_start = starts[np.maximum(starts_before - 1, 0)]
    positions = np.arange(group_count) * _GROUP - latest_start
    real_tokens = np.full(group_count, _GROUP)
    real_tokens[last_groups] = (lengths - 1) % _GROUP + 1

    words = np.empty((group_count, _WORDS), np.uint32)
    words[:, _START_BITS] = _bits_at(starts, group_count)
    words[:, _LOSS_BITS] = ~_bits_at(padded(without_loss), group_count)
    words[:, _SEGMENTS_BEFORE] = starts_before - starts_before[first_groups].repeat(groups_in_row)
    words[:, _POSITION_AND_COUNT] = positions << _COUNT_BITS | real_tokens
    word_edges = group_edges[filled_edges.searchsorted(row_edges)] * _WORDS
    return Ragged.cut(words.view(np.int32).ravel(), word_edges)


def _groups_for(tokens: Array) -> Array:
    return (tokens + _GROUP - 1) // _GROUP


def _bits_at(offsets: np.ndarray, group_count: int) -> np.ndarray:
    """Makes a word for each group, with the bits of the tokens at these offsets set."""
    is_set = np.zeros(group_count * _GROUP, bool)
    is_set[offsets] = True
    return np.packbits(is_set).view(">u4")


def _decode_segments(tokens: Array, words: Array, length: int) -> dict[str, Array]:
    """Derives the six columns from a batch of `TOKENS` and `SEGMENTS`, with NumPy or JAX."""
    xp = tokens.__array_namespace__()

    def word(index: int) -> Array:
        """One word of every group, as `[rows, groups, 1]`."""
        return words[:, index::_WORDS, None].view(xp.uint32)

    # With `place`, arrays broadcast to `[rows, groups, 32]`, which has an entry for each token.
    place = xp.arange(_GROUP, dtype=xp.uint32)
    later_tokens = _GROUP - 1 - place  # A shift by this makes a token's own bit the lowest.
    is_real = place < word(_POSITION_AND_COUNT) % (1 << _COUNT_BITS)

    def column(values: Array) -> Array:
        """From `[rows, groups, 32]` to `[rows, length]`, with 0 for padding."""
        masked = xp.where(is_real, values, 0).astype(xp.int32)
        return masked.reshape(len(tokens), -1)[:, :length]

    start_bits = word(_START_BITS)
    starts_so_far = start_bits >> later_tokens
    segments = word(_SEGMENTS_BEFORE) + xp.bitwise_count(starts_so_far)

    # If a token's segment starts in its group, its position is the number of trailing zeros.
    trailing_zeros = xp.bitwise_count(~starts_so_far & (starts_so_far - 1))
    continued_position = (word(_POSITION_AND_COUNT) >> _COUNT_BITS) + place
    positions = column(xp.where(starts_so_far > 0, trailing_zeros, continued_position))

    # A target has the segment of the next token, which may lie in the next group.
    next_groups_bits = xp.pad(start_bits[:, 1:], ((0, 0), (0, 1), (0, 0)))
    next_start_bits = (start_bits << 1) | (next_groups_bits >> (_GROUP - 1))
    target_segments = segments + ((next_start_bits >> later_tokens) & 1)
    is_learnt = ((word(_LOSS_BITS) >> later_tokens) & 1) > 0
    return {
        "inputs": tokens,
        "inputs_position": positions,
        "inputs_segmentation": column(segments),
        "targets": xp.pad(tokens[:, 1:], ((0, 0), (0, 1))),
        "targets_position": positions,
        "targets_segmentation": column(xp.where(is_learnt, target_segments, 0)),
    }


class CausalRows(RowFormat):
    """The format of rows for learning the next token.

    Any further fields become columns as they are. `finish` may then change the batch.
    """

    def __init__(
        self, length: int, *fields: Field, packs: bool = True, finish: Finish | None = None
    ) -> None:
        segments = Field(SEGMENTS, shape=(_groups_for(length) * _WORDS,), per="row")
        super().__init__(length, segments, *fields, packs=packs)
        if finish:
            self.finishes = (finish,)

    def extended(self, other: "CausalRows") -> "CausalRows":
        """Makes a format with the fields of both, which finishes a batch as each does in turn."""
        further = [field for field in other.all_fields if field.name not in (TOKENS, SEGMENTS)]
        both = self.with_fields(further)
        both.packs = both.packs and other.packs
        both.finishes = self.finishes + other.finishes
        return both

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        further = dict(fields)
        tokens = further.pop(TOKENS)
        words = further.pop(SEGMENTS)
        return _decode_segments(tokens, words, self.length) | further

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        batch = self.derived(fields)
        for finish in self.finishes:
            batch = _checked_batch(finish(batch), rows=len(fields[TOKENS]))
        return batch

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        plain = self.derived({name: row[name] for name in (TOKENS, SEGMENTS)})
        # A task's own mask of the targets counts only if they are still the next tokens.
        target_segments = plain["targets_segmentation"]
        if np.array_equal(batch["targets"][:, :-1], plain["targets"][:, :-1]):
            target_segments = batch["targets_segmentation"]
        is_real = plain["inputs_segmentation"][0] > 0
        is_learnt = np.append(False, target_segments[0, :-1] > 0)
        return is_real, is_learnt


def _checked_batch(batch: object, rows: int) -> dict[str, Array]:
    """Checks what a task's `columns` has returned."""
    if isinstance(batch, Mapping) and all(np.shape(each)[:1] == (rows,) for each in batch.values()):
        return dict(batch)
    raise ConfigError(
        "A task's `columns` must return a dict of arrays, each with an entry for every row."
    )
