"""The order in which Megatron gives the samples of one data set, and in which it blends several.

No file is read here. The arithmetic, with its rounding, must stay just that of Megatron.
"""

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...base import offsets_of

_MARGIN = 1.0 + 0.5 / 100.0  # Each data set of a blend gets half a percent more rows than its due.
_SEPARATE_BELOW = 0.8  # A last epoch of which less is used is shuffled by itself.
_RUNS = 1024  # A blend is worked out in groups of so many runs of rows.
_RUN_ROWS = 256


def normalized(weights: Sequence[float]) -> np.ndarray:
    """Scales weights so that they add up to 1."""
    return np.asarray(weights, np.float64) / np.sum(weights, dtype=np.float64)


def documents_of_split(documents: int, ratios: Sequence[float], is_training: bool) -> range:
    """Returns the documents that `mmap_npy_split` gives to training or to evaluation.

    >>> documents_of_split(1000, [99, 1], is_training=False)
    range(990, 1000)
    """
    if not ratios:
        return range(documents)
    bounds = [0.0]
    for ratio in ratios:
        bounds.append(bounds[-1] + ratio / sum(ratios))
    part = 0 if is_training else 1
    return range(round(bounds[part] * documents), round(bounds[part + 1] * documents))


def rows_of_part(planned: int, weight: float) -> int:
    """Returns the rows that are planned for one data set of a blend."""
    return math.ceil(math.ceil(planned * weight) * _MARGIN)


class Epochs(NamedTuple):
    """The epochs of a data set that a number of planned rows needs."""

    whole: int  # those that are shuffled together
    separate: int  # 1 if a last one is shuffled by itself, or else 0
    whole_samples: int  # in the `whole` epochs
    samples: int  # in all of them

    @classmethod
    def of(cls, tokens: int, row_length: int, planned: int) -> "Epochs":
        """Counts the epochs for `planned` rows, where one epoch has `tokens`.

        >>> Epochs.of(tokens=101, row_length=10, planned=23)
        Epochs(whole=2, separate=1, whole_samples=20, samples=30)
        """

        def samples_in(epochs: int) -> int:
            return (epochs * tokens - 1) // row_length

        epochs = max(1, math.ceil((planned * row_length + 1) / tokens))
        from_last_epoch = planned - samples_in(epochs - 1)
        whole = epochs
        if epochs > 1 and from_last_epoch < int(_SEPARATE_BELOW * samples_in(1)):
            whole = epochs - 1
        return cls(
            whole=whole,
            separate=epochs - whole,
            whole_samples=samples_in(whole),
            samples=samples_in(epochs),
        )

    @property
    def total(self) -> int:
        return self.whole + self.separate


class DocumentPiece(NamedTuple):
    """The tokens from `start` to `stop` of one document."""

    document: int
    start: int
    stop: int


class SampleOrder(NamedTuple):
    """The order of one data set.

    The documents of all epochs are shuffled and joined. Sample j has the tokens from
    j * row_length to (j + 1) * row_length, both included. The samples are then shuffled too.
    """

    documents: np.ndarray
    starts: np.ndarray  # the token at which each entry of `documents` starts, and then their end
    samples: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, epochs: Epochs, seed: int) -> "SampleOrder":
        """Shuffles the documents, which have these `lengths`, and then the samples."""
        rng = np.random.RandomState(seed)
        documents = np.tile(np.arange(len(lengths)), epochs.total)
        _shuffle_both_parts(documents, epochs.whole * len(lengths), rng)
        samples = np.arange(epochs.samples)
        _shuffle_both_parts(samples, epochs.whole_samples, rng)
        return cls(documents=documents, starts=offsets_of(lengths[documents]), samples=samples)

    def pieces(self, nth: int, row_length: int) -> list[DocumentPiece]:
        """Returns the pieces of documents that make up the `nth` sample that is given."""
        start = int(self.samples[nth]) * row_length
        stop = start + row_length + 1
        first = int(self.starts.searchsorted(start, "right")) - 1
        end = int(self.starts.searchsorted(stop))
        bounds = self.starts[first : end + 1].tolist()
        documents = self.documents[first:end].tolist()
        return [
            DocumentPiece(document, max(start, low) - low, min(stop, high) - low)
            for document, low, high in zip(documents, bounds[:-1], bounds[1:], strict=True)
            if low < high
        ]


def _shuffle_both_parts(numbers: np.ndarray, border: int, rng: np.random.RandomState) -> None:
    """Shuffles what is before `border` and what is after it, each by itself and in place."""
    rng.shuffle(numbers[:border])
    rng.shuffle(numbers[border:])


class Blend:
    """Says which data set gives each row: the one that is furthest behind its weight.

    Row i comes from `argmax(weights * max(i, 1) - counts)`, where `counts` are the rows that each
    data set has given. That rule is serial, but it soon forgets a wrong start. So many runs of rows
    are worked out at once from guessed counts, and a run is worked out again until it starts with
    the counts at which the one before ends. The result is then that of the serial rule.

    >>> Blend(np.array([0.75, 0.25])).rows(0, 4).tolist()
    [[0, 0], [1, 0], [0, 1], [0, 2]]
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._lock = threading.Lock()
        self._counts_before = [np.zeros(len(weights))]  # for each group that has been reached
        self._group = functools.lru_cache(maxsize=4)(self._work_out_group)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Returns for each of these rows its data set, and how many rows that has given before."""
        size = _RUNS * _RUN_ROWS
        found = []
        with self._lock:
            for group in range(start // size, (stop + size - 1) // size):
                for earlier in range(len(self._counts_before) - 1, group):
                    self._group(earlier)  # It leaves the counts at which the next group starts.
                first = group * size
                found.append(self._group(group)[max(start - first, 0) : stop - first])
        return np.concatenate(found)

    def _work_out_group(self, group: int) -> np.ndarray:
        """Returns what `rows` would for one group. The one before must have been worked out."""
        first_rows = (group * _RUNS + np.arange(_RUNS)) * _RUN_ROWS
        starts = self._guess_counts(first_rows)
        starts[0] = self._counts_before[group]
        ends = np.empty_like(starts)
        rows = np.empty((_RUNS, _RUN_ROWS, 2), np.int64)
        stale = np.arange(_RUNS)  # the runs that have yet to be worked out from their `starts`
        while len(stale):
            counts = starts[stale]
            each_run = np.arange(len(stale))
            numbers = first_rows[stale, None]
            for offset in range(_RUN_ROWS):
                chosen = (self._weights * np.maximum(numbers + offset, 1) - counts).argmax(axis=1)
                rows[stale, offset, 0] = chosen
                rows[stale, offset, 1] = counts[each_run, chosen]
                counts[each_run, chosen] += 1
            ends[stale] = counts
            stale = np.flatnonzero((ends[:-1] != starts[1:]).any(axis=1)) + 1
            starts[stale] = ends[stale - 1]
        if len(self._counts_before) == group + 1:
            self._counts_before.append(ends[-1])
        return rows.reshape(-1, 2)

    def _guess_counts(self, rows: np.ndarray) -> np.ndarray:
        """Shares out each number of `rows` by the weights, rounding the largest fractions up."""
        due = rows[:, None] * self._weights
        counts = np.floor(due)
        ranks = (counts - due).argsort(axis=1, kind="stable").argsort(axis=1)
        left_over = rows - counts.sum(axis=1)
        return np.where(ranks < left_over[:, None], counts + 1, counts)
