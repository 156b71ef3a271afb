"""The order in which Megatron gives the samples of one source, and in which it blends sources. No file is read here."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import offsets_of

_MARGIN = 1.0 + 0.5 / 100.0
_LANES, _LANE_ROWS = 1024, 256


def normalized(weights: Sequence[float]) -> np.ndarray:
    return np.asarray(weights, np.float64) / np.sum(weights, dtype=np.float64)


def part_of(documents: int, ratios: Sequence[float], part: int) -> tuple[int, int]:
    """The first and the end document of a part of `mmap_npy_split`.

    >>> part_of(1000, [99, 1], 1)
    (990, 1000)
    """
    bounds = [0.0]
    for ratio in ratios:
        bounds.append(bounds[-1] + ratio / sum(ratios))
    return (
        (round(bounds[part] * documents), round(bounds[part + 1] * documents))
        if ratios
        else (0, documents)
    )


def rows_of_part(planned: int, weight: float) -> int:
    return math.ceil(math.ceil(planned * weight) * _MARGIN)


class Epochs(NamedTuple):
    """A source's epochs, for a number of planned rows."""

    whole: int  # that are shuffled together
    separate: int  # 1 if the last is shuffled by itself
    whole_samples: int
    samples: int

    @classmethod
    def of(cls, tokens: int, length: int, planned: int) -> "Epochs":
        def samples(epochs: int) -> int:
            return (epochs * tokens - 1) // length

        epochs = max(1, math.ceil((planned * length + 1) / tokens))
        separate = int(epochs > 1 and planned - samples(epochs - 1) < int(0.8 * samples(1)))
        return cls(epochs - separate, separate, samples(epochs - separate), samples(epochs))


class SampleOrder(NamedTuple):
    """The documents are joined in their order. Sample j is the tokens from j times the row length, and one more."""

    documents: np.ndarray
    starts: np.ndarray  # the token at which each place in `documents` starts, and then their end
    samples: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, epochs: Epochs, seed: int) -> "SampleOrder":
        """One generator shuffles the documents and then the samples."""
        rng, count = np.random.RandomState(seed), len(lengths)
        documents, samples = (
            np.tile(np.arange(count), epochs.whole + epochs.separate),
            np.arange(epochs.samples),
        )
        for numbers, border in ((documents, epochs.whole * count), (samples, epochs.whole_samples)):
            rng.shuffle(numbers[:border])
            rng.shuffle(numbers[border:])
        return cls(documents, offsets_of(lengths[documents]), samples)

    def pieces(self, nth: int, length: int) -> list[tuple[int, int, int]]:
        """The documents of the `nth` sample that is given, each with its first and its end token."""
        start = int(self.samples[nth]) * length
        stop = start + length + 1
        first, end = (
            int(self.starts.searchsorted(start, "right")) - 1,
            int(self.starts.searchsorted(stop)),
        )
        places = zip(
            self.documents[first:end].tolist(),
            *(self.starts[first + i : end + i].tolist() for i in (0, 1)),
            strict=True,
        )
        return [
            (document, max(start, low) - low, min(stop, high) - low)
            for document, low, high in places
            if low < high
        ]


class Blend:
    """Each row comes from the source that is furthest behind its weight.

    That rule is serial, but it soon forgets a wrong start. So many stretches run side by side from guessed starts, and
    each runs again until its start is the end of the one before. The result is then that of the serial rule.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._weights, self._lock = weights, threading.Lock()
        self._starts = [np.zeros(len(weights))]  # each source's rows before each group of stretches
        self._group = functools.lru_cache(maxsize=4)(self._work_out)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """For each of these rows its source, and how many that source has given before it."""
        size, found = _LANES * _LANE_ROWS, []
        with self._lock:
            for group in range(start // size, -(-stop // size)):
                for earlier in range(len(self._starts) - 1, group):
                    self._group(earlier)
                found.append(self._group(group)[max(start - group * size, 0) : stop - group * size])
        return np.concatenate(found)

    def _work_out(self, group: int) -> np.ndarray:
        firsts = (group * _LANES + np.arange(_LANES)) * _LANE_ROWS
        due = firsts[:, None] * self._weights
        ranks = (np.floor(due) - due).argsort(axis=1, kind="stable").argsort(axis=1)
        starts = np.floor(due) + (ranks < (firsts - np.floor(due).sum(axis=1))[:, None])
        starts[0] = self._starts[group]
        ends, rows, stale = (
            np.empty_like(starts),
            np.empty((_LANES, _LANE_ROWS, 2), np.int64),
            np.arange(_LANES),
        )
        while len(stale):
            counts, lanes, numbers = starts[stale], np.arange(len(stale)), firsts[stale, None]
            for step in range(_LANE_ROWS):
                chosen = (self._weights * np.maximum(numbers + step, 1) - counts).argmax(axis=1)
                rows[stale, step, 0], rows[stale, step, 1] = chosen, counts[lanes, chosen]
                counts[lanes, chosen] += 1
            ends[stale] = counts
            stale = np.flatnonzero((ends[:-1] != starts[1:]).any(axis=1)) + 1
            starts[stale] = ends[stale - 1]
        self._starts[group + 1 : group + 2] = [ends[-1]]
        return rows.reshape(-1, 2)
