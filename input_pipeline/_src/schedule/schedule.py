"""Decides each step: how many rows each source gives, where they go, and when the data ends."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, order
from ..config import ScheduleSettings
from ..windows import PlainKey, Summaries, WindowKey
from .cursors import HOST, ROW, Cursors
from .overrides import NO_OVERRIDES, WeightOverrides
from .shares import apportion, whole
from .source import (
    EPOCH,
    FOREVER,
    Draw,
    FailedWindow,
    MissingSummaries,
    Round,
    ScheduledSource,
    SourceProgress,
)

_SAMPLE_BUNDLES = (
    8  # the fewest that are open while a fraction of an epoch depends on an estimate of its rows
)


@dataclass(frozen=True)
class Position:
    """Everything that a step changes."""

    sources: tuple[SourceProgress, ...]
    step: int = 0  # batches so far, the skipped ones included
    pass_step: int = 0  # the step at which this pass began
    skipped: int = 0  # batches passed over by skip_steps
    padded: int = 0  # empty batches given after the end
    capacity: int = 0  # tokens that the batches given had room for, the empty ones included
    dropped: int = 0  # rows of dropped last batches

    def without_notes(self, keys: Iterable[WindowKey] | None = None) -> "Position":
        """The same position, from which the schedule asks again for these summaries, or else for all."""
        windows = collections.defaultdict(set)
        for key in keys or ():
            windows[key.source].add((key.bundle, key.window))
        sources = list(self.sources)
        for i in range(len(sources)) if keys is None else windows:
            sources[i] = dataclasses.replace(
                sources[i], cursors=sources[i].cursors.without_notes(windows.get(i))
            )
        return dataclasses.replace(self, sources=tuple(sources))


class Takes(NamedTuple):
    """Stretches of consecutive rows, each of one window. Every array has an entry for each."""

    keys: np.ndarray  # the fields of a `WindowKey`
    firsts: np.ndarray
    sizes: np.ndarray
    hosts: np.ndarray  # that hold the windows

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Takes":
        table = np.concatenate([each.cursors for each in rounds] or [Cursors.of().table])
        sizes = np.concatenate([each.sizes for each in rounds] or [table[:, ROW]])
        heads = np.array([each[:3] for each in rounds], np.int64).reshape(-1, 3)
        keys = np.hstack(
            [heads.repeat([len(each.sizes) for each in rounds], axis=0), table[:, :ROW]]
        )
        return cls(keys, table[:, ROW], sizes, table[:, HOST])


class StepPlan(NamedTuple):
    """Which row of which window goes where, for one batch."""

    takes: Takes
    destinations: np.ndarray  # where in the batch each taken row goes; empty at the end of the data
    source_rows: list[int]
    finished: list[WindowKey]  # windows that are not needed again
    repeated: int = (
        0  # rows that an older revision delivered, of windows that start again with this step
    )

    @property
    def is_end(self) -> bool:
        return not len(self.destinations)

    def taken(
        self, chosen: np.ndarray | slice = slice(None)
    ) -> Iterator[tuple[PlainKey, int, int]]:
        """For some takes, the window with its first and its end row."""
        keys, firsts, sizes, _ = (column[chosen].tolist() for column in self.takes)
        return (
            (tuple(key), first, first + size)
            for key, first, size in zip(keys, firsts, sizes, strict=True)
            if size
        )


class Schedule:
    def __init__(
        self,
        sources: Sequence[ScheduledSource],
        settings: ScheduleSettings,
        open_bundles: int,
        overrides: WeightOverrides = NO_OVERRIDES,
    ) -> None:
        self._overrides = overrides
        self.sources, self.settings, self._open_bundles = sources, settings, open_bundles
        self.summaries: Summaries = {}  # Its owner adds those that `advance` says are missing.
        self.by_repetitions = sources[0].repetitions is not None
        self.cycles = settings.criterion.startswith("cycle")
        self.survivors_go_on = self.by_repetitions or settings.criterion == "all_datasets_exhausted"
        self.constant = not overrides.calls and all(
            source.weight is None or source.weight.constant for source in sources
        )
        # Rows for each unit of a source's weight, as last seen. It only guides the look-ahead.
        self.scales = [1.0] * len(sources)
        self._weights: dict[int, list[int]] = {}
        self._lengths = [
            settings.passes * EPOCH
            if source.repetitions is None
            else int(source.repetitions * EPOCH)
            for source in sources
        ]

    def end_of(self, index: int, progress: SourceProgress) -> int:
        return (
            FOREVER
            if self.settings.criterion == "cycle_forever"
            else progress.start + self._lengths[index]
        )

    def weights(self, batch: int) -> list[int]:
        """The weights as they were given, in the mixture's unit. Repetitions count as weights by size."""
        batch = 0 if self.constant else batch
        if batch not in self._weights:
            if len(self._weights) > 1024:
                del self._weights[next(iter(self._weights))]
            step, steered = batch // self.settings.batching.per_step, self._overrides.at(batch)
            self._weights[batch] = [
                whole(steered[source.name] if source.name in steered else source.weight.at(step))
                if source.weight
                else length * source.bundles * source.bundle_windows
                for source, length in zip(self.sources, self._lengths, strict=True)
            ]
        return self._weights[batch]

    def fan_in(self, index: int, progress: SourceProgress, weight: float, total: float) -> int:
        """How many bundles a source has open, for its share of the rows."""
        if self.settings.seed is None:
            return 1
        bundles = max(self._open_bundles, self.settings.batching.rows // 4)
        estimating = (
            self._lengths[index] % EPOCH
            and not progress.last_rows
            and not self.sources[index].at(progress.epoch).exact_rows
        )
        return max(
            _SAMPLE_BUNDLES if estimating else 1, int((2 * bundles * weight + total) // (2 * total))
        )

    def next_pass(self, position: Position) -> Position:
        """What a source had left of its epoch leads the new pass."""
        if position.step == position.pass_step:
            return position
        after = []
        for progress, length in zip(position.sources, self._lengths, strict=True):
            next_epoch = (progress.epoch + (progress.taken + progress.done > 0)) * EPOCH
            after.append(
                dataclasses.replace(
                    progress, start=progress.start + length if self.by_repetitions else next_epoch
                )
            )
        return dataclasses.replace(position, sources=tuple(after), pass_step=position.step)

    def advance(self, position: Position) -> tuple[Position, StepPlan]:
        """Raises `MissingSummaries` or `FailedWindow`, and then has changed nothing."""
        size = self.settings.batching.rows_at(position.step)
        draws = self._draw(position, size)
        after = tuple(draw.progress for draw in draws)
        if sum(progress.bad_most for progress in after) > self.settings.max_bad_records:
            for draw in draws:
                if draw.last_bad:
                    raise FailedWindow(draw.last_bad)
        rows, finished = (
            sum(draw.rows for draw in draws),
            [key for draw in draws for key in draw.finished],
        )
        if not rows and not position.step and all(source.may_be_empty for source in self.sources):
            raise ConfigError("The holdout gives no row, so evaluation has no data. Raise holdout.")
        if not rows or (rows < size and self.settings.drop_remainder):
            ended = dataclasses.replace(position, sources=after, dropped=position.dropped + rows)
            return ended, StepPlan(Takes.of([]), np.empty(0, np.int64), [0] * len(draws), finished)
        # They go by salt, so that the order of the sources in the config does not matter.
        source_rows = [draw.rows for draw in draws]
        draws.sort(key=lambda draw: draw.progress.source_seed)
        if self.settings.seed is None:
            moments = np.concatenate(
                [(2 * np.arange(d.rows) + 1) * rows // max(d.rows, 1) for d in draws]
            )
            spread = moments.argsort(kind="stable").argsort()
        else:
            spread = order.permutation_at(position.step, rows, self.settings.seed)
        takes = Takes.of([each for draw in draws for each in draw.rounds])
        step = StepPlan(takes, spread, source_rows, finished, sum(draw.repeated for draw in draws))
        return dataclasses.replace(position, sources=after, step=position.step + 1), step

    def _fresh(self, position: Position, index: int) -> Draw:
        progress = position.sources[index]
        return Draw(
            index, self.sources[index], progress, self.end_of(index, progress), self.summaries
        )

    def _draw(self, position: Position, size: int) -> list[Draw]:
        draws = [self._fresh(position, index) for index in range(len(self.sources))]
        nominal = self.weights(position.step)
        if not any(nominal):
            step = position.step // self.settings.batching.per_step
            raise ConfigError(
                f"Every weight of the mixture is 0 at step {step}. Make one positive."
            )
        live = sorted(
            (draw for draw in draws if nominal[draw.index]),
            key=lambda draw: draw.progress.source_seed,
        )
        if self._has_ended(position, draws, live):
            return draws
        if self.survivors_go_on:
            left = self._fill(live, size, nominal)
            if 0 < left < size and not self.settings.drop_remainder:
                # Only the last batch may be short, so the sources that the next would start with start now.
                coming = self._coming_weights(position)
                self._fill(
                    sorted(
                        (d for d in draws if coming[d.index]), key=lambda d: d.progress.source_seed
                    ),
                    left,
                    coming,
                )
            return draws

        counts, given, fan_ins = self._deal(live, size, nominal)
        spent = [
            Fraction(g, c)
            for draw, g, c in zip(live, given, counts, strict=True)
            if c and draw.exhausted()
        ]
        if not spent:
            return draws
        # The batch ends with the row that ends the data; each source gives its share of that part of it.
        if self.cycles and not self._is_last(position, draws, live):
            spent = [Fraction(1)]
        part = max(spent) if self.cycles else min(spent)

        def settle(i: int) -> int:
            index, target = live[i].index, int(counts[i] * part + Fraction(1, 2))
            if target < given[i]:
                draws[index] = self._fresh(position, index)
                draws[index].progress.carry = live[i].progress.carry
            return draws[index].take(target - draws[index].rows, fan_ins[i], self.cycles)

        _for_each(settle, range(len(live)))
        return draws

    def _fill(self, live: list[Draw], size: int, weights: list[int]) -> int:
        """Deals `size` rows among the sources that have some, and returns how many they lacked."""
        while size and (live := [draw for draw in live if not draw.exhausted()]):
            size -= sum(self._deal(live, size, weights)[1])
        return size

    def _coming_weights(self, position: Position) -> list[int]:
        try:
            return self.weights(position.step + 1)
        except ConfigError:  # The next step raises it, if there is one.
            return [0] * len(self.sources)

    def _is_last(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        coming = self._coming_weights(position)
        return self._has_ended(
            position, draws, [*live, *(draw for draw in draws if coming[draw.index])]
        )

    def _has_ended(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        if self.survivors_go_on:
            return False
        if self.cycles:
            step = position.step // self.settings.batching.per_step
            steered = self._overrides.at(position.step)
            later = (
                d
                for d in draws
                if d.source.name not in steered and d.source.is_weighted_after(step)
            )
            return all(draw.exhausted() for draw in live) and all(
                draw.exhausted() for draw in later
            )
        if self.settings.stop_first and any(
            d.progress.drained and (d.progress.epoch + 1) * EPOCH >= d.end for d in live
        ):
            return True
        # A source may have given its last row just before its weight fell to 0.
        before = self.weights(max(position.step - 1, 0))
        return any(
            draw.exhausted() for draw in (*live, *(draw for draw in draws if before[draw.index]))
        )

    def _deal(
        self, live: list[Draw], size: int, nominal: list[int]
    ) -> tuple[list[int], list[int], list[int]]:
        """Each source's share of `size` rows, what it gave of that, and its open bundles."""
        weights = [nominal[draw.index] for draw in live]
        if self.by_repetitions or (self.settings.unit == "documents" and len(live) > 1):
            weights = self._in_rows(live, weights)
        total = sum(weights)
        fan_ins = [
            self.fan_in(draw.index, draw.progress, weight, total)
            for draw, weight in zip(live, weights, strict=True)
        ]
        counts, carries = apportion(size, weights, [draw.progress.carry for draw in live])
        for draw, carry in zip(live, carries, strict=True):
            draw.progress.carry = carry
        given = _for_each(
            lambda i: live[i].take(counts[i], fan_ins[i]) if counts[i] else 0, range(len(live))
        )
        return counts, given, fan_ins

    def _in_rows(self, live: list[Draw], weights: list[int]) -> list[int]:
        """Weights by documents follow the open windows; repetitions follow the rows that are left, to end together."""
        total = sum(weights)

        def convert(i: int) -> int:
            draw = live[i]
            fan_in = self.fan_in(draw.index, draw.progress, weights[i], total)
            if self.by_repetitions:
                draw.enter(fan_in)
                return max(draw.rows_left(), 1)
            densities = draw.enter(fan_in, self.cycles)
            return max(1, (weights[i] * len(densities) << 20) // max(sum(densities), 1))

        converted = _for_each(convert, range(len(live)))
        for draw, rows, weight in zip(live, converted, weights, strict=True):
            self.scales[draw.index] = rows / weight
        return converted


def _for_each(function: Callable[[int], int], indices: range) -> list[int]:
    """Collects what all the sources lack, so that one exchange can bring it."""
    results, missing = [], []
    for index in indices:
        try:
            results.append(function(index))
        except MissingSummaries as error:
            missing += error.keys
    if missing:
        raise MissingSummaries(missing)
    return results
