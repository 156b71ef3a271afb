"""Decides each step: how many rows each source gives, where they go, and when the data ends."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from input_pipeline import order
from input_pipeline.batch_sizes import Batching
from input_pipeline.errors import ConfigError
from input_pipeline.schedule.mixture import apportion, whole
from input_pipeline.schedule.stream import EPOCH, FOREVER, Draw, Failed, Missing, Place, Stream, is_exhausted
from input_pipeline.summary import Key, Summary

_SAMPLE_RUNS = 8  # open at least, while a fractional repetition depends on an estimate of a source's rows


@dataclass(frozen=True)
class Rules:
    batching: Batching
    seed: int | None = 0  # None: unshuffled
    open_runs: int = 16
    passes: int = 1
    unit: str = "rows"
    criterion: str = "first_dataset_exhausted"
    stop_first: bool = False
    drop_remainder: bool = False
    max_bad_records: int = 0


@dataclass(frozen=True)
class Position:
    """Everything that a step changes."""

    places: tuple[Place, ...]
    step: int = 0  # batches so far, the skipped ones included
    pass_step: int = 0  # the step at which this pass began
    skipped: int = 0  # batches passed over by skip_steps
    padded: int = 0  # empty batches given after the end
    slots: int = 0  # rows in the batches given, the empty ones included
    dropped: int = 0  # rows of dropped last batches


class Step(NamedTuple):
    takes: list[tuple[Key, int, int]]  # empty at the end of the data
    places: np.ndarray  # where in the batch each taken row goes
    finished: list[Key]  # windows that are not needed again


class Schedule:
    def __init__(self, streams: Sequence[Stream], rules: Rules, summaries: Mapping[Key, Summary]) -> None:
        self.streams, self.rules, self.summaries = streams, rules, summaries
        self.by_repetitions = streams[0].repetitions is not None
        self.cycles = rules.criterion.startswith("cycle")
        self.survivors_go_on = self.by_repetitions or rules.criterion == "all_datasets_exhausted"
        self.constant = all(stream.weight is None or stream.weight.constant for stream in streams)
        # Rows for each unit of a source's weight, as last seen. It only guides the look-ahead.
        self.scales = [1.0] * len(streams)
        self._weights: dict[int, list[int]] = {}
        self._lengths = [
            rules.passes * EPOCH if stream.repetitions is None else int(stream.repetitions * EPOCH)
            for stream in streams
        ]

    def end_of(self, index: int, place: Place) -> int:
        return FOREVER if self.rules.criterion == "cycle_forever" else place.start + self._lengths[index]

    def weights(self, batch: int) -> list[int]:
        """The weights as configured, in the mixture's unit. Repetitions count as weights by size."""
        step = 0 if self.constant else batch // self.rules.batching.per_step
        if step not in self._weights:
            if len(self._weights) > 1024:
                del self._weights[next(iter(self._weights))]
            self._weights[step] = [
                whole(stream.weight.at(step)) if stream.weight else length * stream.runs * stream.run_windows
                for stream, length in zip(self.streams, self._lengths, strict=True)
            ]
        return self._weights[step]

    def width(self, index: int, place: Place, weight: float, total: float) -> int:
        """How many runs a source has open, for its share of the rows."""
        if self.rules.seed is None:
            return 1
        runs = max(self.rules.open_runs, self.rules.batching.rows // 4)
        estimating = self._lengths[index] % EPOCH and not place.last_rows and not self.streams[index].exact_rows
        return max(_SAMPLE_RUNS if estimating else 1, int((2 * runs * weight + total) // (2 * total)))

    def next_pass(self, position: Position) -> Position:
        """What a source had left of its epoch leads the new pass."""
        if position.step == position.pass_step:
            return position
        places = tuple(
            dataclasses.replace(
                place, start=place.start + length if self.by_repetitions else (place.epoch + (place.taken > 0)) * EPOCH
            )
            for place, length in zip(position.places, self._lengths, strict=True)
        )
        return dataclasses.replace(position, places=places, pass_step=position.step)

    def advance(self, position: Position) -> tuple[Position, Step]:
        """Raises `Missing` or `Failed`, and then has changed nothing."""
        size = self.rules.batching.rows_at(position.step)
        draws = self._draw(position, size)
        places = tuple(draw.place for draw in draws)
        if sum(place.bad_most for place in places) > self.rules.max_bad_records:
            for draw in draws:
                if draw.last_bad:
                    raise Failed(draw.last_bad)
        rows, finished = sum(draw.rows for draw in draws), [key for draw in draws for key in draw.finished]
        if not rows or (rows < size and self.rules.drop_remainder):
            ended = dataclasses.replace(position, places=places, dropped=position.dropped + rows)
            return ended, Step([], np.empty(0, np.int64), finished)
        # By salt, so that the order of the sources in the config does not matter.
        draws.sort(key=lambda draw: draw.place.salt)
        if self.rules.seed is None:
            moments = np.concatenate([(2 * np.arange(d.rows) + 1) * rows // max(d.rows, 1) for d in draws])
            spread = moments.argsort(kind="stable").argsort()
        else:
            spread = order.permutation_at(position.step, rows, self.rules.seed)
        step = Step([take for draw in draws for take in draw.takes], spread, finished)
        return dataclasses.replace(position, places=places, step=position.step + 1), step

    def _fresh(self, position: Position, index: int) -> Draw:
        place = position.places[index]
        return Draw(index, self.streams[index], place, self.end_of(index, place), self.summaries)

    def _draw(self, position: Position, size: int) -> list[Draw]:
        draws = [self._fresh(position, index) for index in range(len(self.streams))]
        nominal = self.weights(position.step)
        if not any(nominal):
            step = position.step // self.rules.batching.per_step
            raise ConfigError(f"Every weight of the mixture is 0 at step {step}. Make one positive.")
        live = sorted((draw for draw in draws if nominal[draw.index]), key=lambda draw: draw.place.salt)
        if self._has_ended(position, draws, live):
            return draws
        if self.survivors_go_on:
            left = self._fill(live, size, nominal)
            if 0 < left < size and not self.rules.drop_remainder:
                # Only the last batch may be short, so the sources that the next would start with start now.
                coming = self._coming_weights(position)
                self._fill(sorted((d for d in draws if coming[d.index]), key=lambda d: d.place.salt), left, coming)
            return draws

        counts, given, widths = self._deal(live, size, nominal)
        spent = [Fraction(g, c) for draw, g, c in zip(live, given, counts, strict=True) if c and draw.exhausted()]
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
                draws[index].place.credit = live[i].place.credit
            return draws[index].take(target - draws[index].rows, widths[i], self.cycles)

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
            return [0] * len(self.streams)

    def _is_last(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        coming = self._coming_weights(position)
        return self._has_ended(position, draws, [*live, *(draw for draw in draws if coming[draw.index])])

    def _has_ended(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        if self.survivors_go_on:
            return False
        if self.cycles:
            step = position.step // self.rules.batching.per_step
            later = (draw for draw in draws if _is_weighted_after(draw.stream, step))
            return all(draw.exhausted() for draw in live) and all(draw.exhausted() for draw in later)
        if self.rules.stop_first and any(d.place.drained and (d.place.epoch + 1) * EPOCH >= d.end for d in live):
            return True
        # A source may have given its last row just before its weight fell to 0.
        before = self.weights(max(position.step - 1, 0))
        return any(draw.exhausted() for draw in (*live, *(draw for draw in draws if before[draw.index])))

    def _deal(self, live: list[Draw], size: int, nominal: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Each source's share of `size` rows, what it gave of that, and its open runs."""
        weights = [nominal[draw.index] for draw in live]
        if self.by_repetitions or (self.rules.unit == "documents" and len(live) > 1):
            weights = self._in_rows(live, weights)
        total = sum(weights)
        widths = [self.width(draw.index, draw.place, weight, total) for draw, weight in zip(live, weights, strict=True)]
        counts, credits = apportion(size, weights, [draw.place.credit for draw in live])
        for draw, credit in zip(live, credits, strict=True):
            draw.place.credit = credit
        given = _for_each(lambda i: live[i].take(counts[i], widths[i]) if counts[i] else 0, range(len(live)))
        return counts, given, widths

    def _in_rows(self, live: list[Draw], weights: list[int]) -> list[int]:
        """Weights by documents follow the open windows; repetitions follow the rows that are left, to end together."""
        total = sum(weights)

        def convert(i: int) -> int:
            draw = live[i]
            width = self.width(draw.index, draw.place, weights[i], total)
            if self.by_repetitions:
                draw.enter(width)
                return max(draw.rows_left(), 1)
            summaries = draw.enter(width, self.cycles)
            density = sum((max(summary.documents, 1) << 20) // summary.rows for summary in summaries)
            return max(1, (weights[i] * len(summaries) << 20) // max(density, 1))

        converted = _for_each(convert, range(len(live)))
        for draw, rows, weight in zip(live, converted, weights, strict=True):
            self.scales[draw.index] = rows / weight
        return converted

    def leftovers(self, position: Position) -> list[str]:
        """The sources that the data ended without, because their weight was 0."""
        if not self.rules.criterion.endswith("all_datasets_exhausted"):
            return []
        return [
            stream.name
            for index, (stream, place) in enumerate(zip(self.streams, position.places, strict=True))
            if not is_exhausted(stream, place, self.end_of(index, place))
        ]


def _is_weighted_after(stream: Stream, step: int) -> bool:
    weight = stream.weight
    return weight is not None and any(turn > step and weight.at(turn) for turn in weight.turns or ())


def _for_each(function: Callable[[int], int], indices: range) -> list[int]:
    """Collects what all the sources lack, so that one exchange can bring it."""
    results, missing = [], []
    for index in indices:
        try:
            results.append(function(index))
        except Missing as error:
            missing += error.keys
    if missing:
        raise Missing(missing)
    return results
