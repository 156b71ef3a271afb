"""Estimates how far a run gets through each source, and when the data ends.

It treats rows as a fluid: over a stride of steps, each source gives rows at a steady rate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config import ScheduleSettings
from ..schedule import ScheduledSource
from ..workers import Resources
from .sampling import Sample, Size, estimate_size
from .sources import ListedSources

_STRIDES = 2000  # at least, so that a weight function is followed closely
_FIRST_HORIZON = 1000  # steps
_LONGEST_RUN = 10**12
_ROUNDING = 1e-6  # of a step


class Outlook(NamedTuple):
    rows: list[float]  # that each source gives
    runs_out: list[int | None]  # the steps after which each source has given all its passes
    end: float | None  # the steps after which the data has ended


def steps_until_the_end(data: ListedSources) -> int | None:
    """Returns the optimizer steps that the data lasts, or None if it never ends."""
    settings = data.settings.schedule
    with Resources(data.settings) as resources:
        sizes = [estimate_size(data, index, resources) for index in range(len(data.sources))]
    horizon = _FIRST_HORIZON  # The strides are in proportion to it, so it must not be too long.
    while True:
        end = forecast(data.scheduled, settings, sizes, horizon).end
        if end is not None:
            break
        horizon *= 4
        if horizon > _LONGEST_RUN:
            return None
    steps = math.ceil(end - _ROUNDING)
    if settings.drop_remainder:
        steps = math.floor(end + _ROUNDING)
    skipped: set[int] = set()
    for first, last in settings.skip_steps:
        skipped.update(range(first, min(last + 1, steps)))
    return steps - len(skipped)


def forecast(
    sources: Sequence[ScheduledSource],
    settings: ScheduleSettings,
    sizes: Sequence[Sample | Size],
    steps: int,
) -> Outlook:
    """Plays a run of so many optimizer steps."""
    run = _Run(sources, settings, sizes)
    for turn in _turns(sources, settings, steps):
        while run.step < turn:
            if not run.stride_towards(turn):
                return Outlook(run.rows.tolist(), run.runs_out, end=run.step)
    return Outlook(run.rows.tolist(), run.runs_out, end=None)


def _turns(sources: Sequence[ScheduledSource], settings: ScheduleSettings, steps: int) -> list[int]:
    """Returns the steps at which a stride must end, since a weight or the batch may change."""
    turns = {steps * i // _STRIDES for i in range(_STRIDES + 1)}
    turns.update(end // settings.batching.per_step for end, _ in settings.batching.ramp)
    for source in sources:
        if source.weight:
            turns.update(source.weight.turns or ())
    return sorted(turn for turn in turns if turn <= steps)


class _Run:
    """Each array has an entry for each source."""

    def __init__(
        self,
        sources: Sequence[ScheduledSource],
        settings: ScheduleSettings,
        sizes: Sequence[Sample | Size],
    ) -> None:
        self.step = 0.0
        self.rows = np.zeros(len(sources))
        self.runs_out: list[int | None] = [None] * len(sources)
        self._sources = sources
        self._settings = settings
        self._by_repetitions = sources[0].repetitions is not None
        self._others_go_on = self._by_repetitions or settings.criterion == "all_datasets_exhausted"
        passes = [float(settings.passes)] * len(sources)
        if self._by_repetitions:
            passes = [float(source.repetitions or 0) for source in sources]
        self._all_rows = np.array([size.epoch_rows for size in sizes]) * passes
        self._units_per_row = np.ones(len(sources))
        if settings.unit == "documents":
            self._units_per_row = np.array([size.documents for size in sizes])

    def stride_towards(self, turn: int) -> bool:
        """Goes on until `turn`, or until a source runs out. Returns False if the data has ended."""
        is_spent = np.array([step is not None for step in self.runs_out])
        middle = int(self.step + turn) // 2
        weights = self._weights_at(middle)
        is_weighted = weights > 0
        if self._has_ended(is_spent, is_weighted, middle):
            return False
        if self._others_go_on:
            weights = np.where(is_spent, 0, weights)

        batching = self._settings.batching
        step_rows = batching.rows_at(int(self.step) * batching.per_step) * batching.per_step
        rates = weights / (weights.sum() or 1) * step_rows
        steps_left = (self._all_rows - self.rows) / np.maximum(rates, 1e-300)
        steps_left = np.where(is_weighted & ~is_spent, steps_left, np.inf)
        stride = min(turn - self.step, steps_left.min())
        self.rows = self.rows + rates * stride
        self.step = min(turn, self.step + stride)
        for index in np.flatnonzero(steps_left <= stride * (1 + 1e-9)).tolist():
            self.runs_out[index] = math.ceil(self.step - _ROUNDING)
        return True

    def _weights_at(self, step: int) -> np.ndarray:
        """In rows."""
        if self._by_repetitions:
            return self._all_rows
        weights = [source.weight.at(step) for source in self._sources if source.weight]
        return np.array(weights) / self._units_per_row

    def _has_ended(self, is_spent: np.ndarray, is_weighted: np.ndarray, step: int) -> bool:
        criterion = self._settings.criterion
        if criterion == "cycle_forever":
            return False
        if self._others_go_on:
            return bool(is_spent[is_weighted].all())
        if criterion == "first_dataset_exhausted":
            return bool(is_spent[is_weighted].any())
        # The spent sources cycle until all are spent, also those that join later.
        joins_later = [source.is_weighted_after(step) for source in self._sources]
        return bool(is_spent[is_weighted | joins_later].all())
