"""Decides each step: how many rows each source gives, where they go, and when the data ends.

A step divides the batch among the *live* sources, those whose weight is positive, and draws each
one's share. There are three ways for the data to end:

- It ends with the first source that runs out.
- `survivors_go_on`: the others take over the rows of a source that has run out, until none is left.
- `cycles`: a source that has run out starts again, until all have run out once, or for ever.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np

from ..base import ConfigError, order
from ..config import ScheduleSettings
from ..windows import Summaries
from .cursors import DENSITY_ROWS
from .draw import Draw, FailedWindow, MissingSummaries
from .overrides import NO_OVERRIDES, WeightOverrides
from .plan import StepPlan, Takes
from .position import Position
from .shares import apportion, integer_weight
from .source import EPOCH, FOREVER, ScheduledSource, SourceProgress

_SAMPLE_BUNDLES = 8  # the fewest that are open while a source's end rests on an estimate
_CACHED_BATCHES = 1024  # whose weights are kept

_Item = TypeVar("_Item")


@dataclass(slots=True)
class _Share:
    """One source's part of the rows that are being dealt."""

    draw: Draw
    rows: int  # that it is asked for
    open_bundles: int

    def take(self) -> int:
        return self.draw.take(self.rows, self.open_bundles)


class Schedule:
    """Goes from one position to the next. The same summaries give the same steps on any host."""

    def __init__(
        self,
        sources: Sequence[ScheduledSource],
        settings: ScheduleSettings,
        open_bundles: int,
        overrides: WeightOverrides = NO_OVERRIDES,
    ) -> None:
        self.sources = sources
        self.settings = settings
        self._open_bundles = open_bundles  # of all sources together, at least
        self._overrides = overrides
        self.summaries: Summaries = {}  # Its owner adds those that `advance` says are missing.

        self.by_repetitions = sources[0].repetitions is not None
        self.cycles = settings.criterion.startswith("cycle")
        self.survivors_go_on = self.by_repetitions or settings.criterion == "all_datasets_exhausted"
        self.has_constant_weights = not overrides.calls and all(
            source.weight is None or source.weight.constant for source in sources
        )
        # For each source, as last seen. It only guides the look-ahead.
        self.rows_per_weight = [1.0] * len(sources)

        self._weights: dict[int, list[int]] = {}  # by batch
        self._pass_lengths = [_pass_length(source, settings) for source in sources]

    def end_of(self, index: int, progress: SourceProgress) -> int:
        """Returns where a source ends in this pass, in units of `EPOCH`."""
        if self.settings.criterion == "cycle_forever":
            return FOREVER
        return progress.start + self._pass_lengths[index]

    def weights(self, batch: int) -> list[int]:
        """Returns each source's weight in a batch, in the mixture's unit, as an integer."""
        if self.has_constant_weights:
            batch = 0
        if batch not in self._weights:
            if len(self._weights) > _CACHED_BATCHES:
                oldest = next(iter(self._weights))
                del self._weights[oldest]
            self._weights[batch] = self._compute_weights(batch)
        return self._weights[batch]

    def _compute_weights(self, batch: int) -> list[int]:
        step = self._optimizer_step(batch)
        overrides = self._overrides.at(batch)
        weights = []
        for source, length in zip(self.sources, self._pass_lengths, strict=True):
            if not source.weight:  # Repetitions count as a weight by size.
                weights.append(length * source.bundles * source.bundle_windows)
            elif source.name in overrides:
                weights.append(integer_weight(overrides[source.name]))
            else:
                weights.append(integer_weight(source.weight.at(step)))
        return weights

    def _next_weights(self, position: Position) -> list[int]:
        """Returns the weights of the batch after the one at `position`."""
        try:
            return self.weights(position.step + 1)
        except ConfigError:  # The next step raises it, if there is one.
            return [0] * len(self.sources)

    def _optimizer_step(self, batch: int) -> int:
        return batch // self.settings.batching.per_step

    def bundles_to_open(
        self, index: int, progress: SourceProgress, weight: float, total: float
    ) -> int:
        """Returns how many bundles a source keeps open, if it gives `weight / total` of the rows.

        It has that share of all open bundles, to the nearest: 30% of 16 is 5.
        """
        if self.settings.seed is None:  # Unshuffled data is read in its order.
            return 1
        all_open = max(self._open_bundles, self.settings.batching.rows // 4)
        share = int((2 * all_open * weight + total) // (2 * total))
        ends_within_an_epoch = self._pass_lengths[index] % EPOCH > 0
        if ends_within_an_epoch:
            source = self.sources[index].at(progress.epoch)
            if not progress.last_rows and not source.exact_rows:
                return max(share, _SAMPLE_BUNDLES)
        return max(share, 1)

    def next_pass(self, position: Position) -> Position:
        """Starts another pass over the data. What a source had left of its epoch comes first."""
        if position.step == position.pass_step:
            return position
        sources = []
        for progress, length in zip(position.sources, self._pass_lengths, strict=True):
            if self.by_repetitions:
                start = progress.start + length
            elif progress.taken + progress.done > 0:
                start = (progress.epoch + 1) * EPOCH
            else:
                start = progress.epoch * EPOCH
            sources.append(dataclasses.replace(progress, start=start))
        return dataclasses.replace(position, sources=tuple(sources), pass_step=position.step)

    def advance(self, position: Position) -> tuple[Position, StepPlan]:
        """Plans the batch at `position`, and returns the position after it with the plan.

        If it raises `MissingSummaries` or `FailedWindow`, it has changed nothing.
        """
        size = self.settings.batching.rows_at(position.step)
        draws = self._draw_batch(position, size)
        self._check_bad_records(draws)
        sources = tuple(draw.progress for draw in draws)
        finished = [key for draw in draws for key in draw.finished]
        rows = sum(draw.rows for draw in draws)

        if not rows and not position.step and all(source.may_be_empty for source in self.sources):
            raise ConfigError("The holdout gives no row, so evaluation has no data. Raise holdout.")
        if not rows or (rows < size and self.settings.drop_remainder):
            end = StepPlan(
                takes=Takes.of([]),
                destinations=np.empty(0, np.int64),
                source_rows=[0] * len(draws),
                finished=finished,
            )
            dropped = position.dropped + rows
            return dataclasses.replace(position, sources=sources, dropped=dropped), end

        ordered = _by_seed(draws)
        plan = StepPlan(
            takes=Takes.of([each for draw in ordered for each in draw.rounds]),
            destinations=self._destinations(position.step, [draw.rows for draw in ordered]),
            source_rows=[draw.rows for draw in draws],
            finished=finished,
            repeated=sum(draw.repeated for draw in draws),
        )
        return dataclasses.replace(position, sources=sources, step=position.step + 1), plan

    def _check_bad_records(self, draws: list[Draw]) -> None:
        """Raises if this step has met a bad record, and there are too many now."""
        if sum(draw.progress.bad_most for draw in draws) <= self.settings.max_bad_records:
            return
        windows = [draw.last_bad for draw in draws if draw.last_bad]
        if windows:
            raise FailedWindow(windows[0])

    def _destinations(self, batch: int, source_rows: list[int]) -> np.ndarray:
        """Returns the place in the batch of each row taken.

        Without shuffling, each source's rows keep their order and are spaced evenly: four rows of
        `a` and two of `b` lie as `a b a a b a`.
        """
        rows = sum(source_rows)
        if self.settings.seed is not None:
            return order.permutation_at(batch, rows, self.settings.seed)
        middles = [(2 * np.arange(count) + 1) * rows // max(count, 1) for count in source_rows]
        return np.concatenate(middles).argsort(kind="stable").argsort()

    # Drawing a batch, and the three ways to end.

    def _new_draw(self, position: Position, index: int) -> Draw:
        progress = position.sources[index]
        end = self.end_of(index, progress)
        return Draw(index, self.sources[index], progress, end, self.summaries)

    def _draw_batch(self, position: Position, size: int) -> list[Draw]:
        """Returns a draw for each source. Together they have `size` rows, or fewer at the end."""
        draws = [self._new_draw(position, index) for index in range(len(self.sources))]
        weights = self.weights(position.step)
        if not any(weights):
            raise ConfigError(
                f"Every weight of the mixture is 0 at step {self._optimizer_step(position.step)}. "
                "Make one positive."
            )
        live = _live(draws, weights)

        if self.survivors_go_on:
            lacking = self._deal_to_survivors(live, size, weights)
            if 0 < lacking < size and not self.settings.drop_remainder:
                # Only the last batch may be short, so the next one's sources fill this one up.
                next_weights = self._next_weights(position)
                self._deal_to_survivors(_live(draws, next_weights), lacking, next_weights)
        elif not self._has_ended(position, draws, live):
            shares = self._divide(live, size, weights)
            _for_each(_Share.take, shares)
            part = self._part_before_the_end(position, draws, shares)
            if part is not None:
                _for_each(lambda share: self._draw_part(position, draws, share, part), shares)
        return draws

    def _deal_to_survivors(self, live: list[Draw], rows: int, weights: list[int]) -> int:
        """Deals `rows` among the sources that have some left, and returns how many they lacked."""
        while rows:
            live = [draw for draw in live if not draw.is_exhausted()]
            if not live:
                break
            shares = self._divide(live, rows, weights)
            rows -= sum(_for_each(_Share.take, shares))
        return rows

    def _has_ended(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        """Says whether the data ended before this batch, if the survivors do not go on."""
        if self.cycles:
            return self._are_all_exhausted(position, draws, live)
        if self.settings.stop_first and any(_is_last_epoch_drained(draw) for draw in live):
            return True
        # A source may have given its last row just before its weight fell to 0.
        last_weights = self.weights(max(position.step - 1, 0))
        were_live = [draw for draw in draws if last_weights[draw.index]]
        return any(draw.is_exhausted() for draw in live + were_live)

    def _are_all_exhausted(self, position: Position, draws: list[Draw], live: list[Draw]) -> bool:
        """Says whether the live sources have run out, and all that get a weight later."""
        if not all(draw.is_exhausted() for draw in live):
            return False
        step = self._optimizer_step(position.step)
        overrides = self._overrides.at(position.step)
        return all(
            draw.is_exhausted()
            for draw in draws
            if draw.source.name not in overrides and draw.source.is_weighted_after(step)
        )

    def _part_before_the_end(
        self, position: Position, draws: list[Draw], shares: list[_Share]
    ) -> Fraction | None:
        """Returns how much of the batch comes before the end, or None if no source has run out.

        The batch ends with the row that ends the data. If the source that ends it had 3 of the 4
        rows that it was asked for, every source gives 3/4 of its share.
        """
        parts = [
            Fraction(share.draw.rows, share.rows)
            for share in shares
            if share.rows and share.draw.is_exhausted()
        ]
        if not parts:
            return None
        if not self.cycles:
            return min(parts)
        live = [share.draw for share in shares]
        next_live = _live(draws, self._next_weights(position))
        if self._are_all_exhausted(position, draws, live + next_live):
            return max(parts)
        return Fraction(1)

    def _draw_part(
        self, position: Position, draws: list[Draw], share: _Share, part: Fraction
    ) -> int:
        """Brings a source to `part` of its share. If it has given more, `draws` gets a new draw."""
        rows = int(share.rows * part + Fraction(1, 2))
        draw = share.draw
        if rows < draw.rows:
            draw = self._new_draw(position, draw.index)
            draw.progress.carry = share.draw.progress.carry
            draws[draw.index] = draw
        return draw.take(rows - draw.rows, share.open_bundles, past_end=self.cycles)

    # Dividing rows among sources.

    def _divide(self, live: list[Draw], rows: int, all_weights: list[int]) -> list[_Share]:
        """Divides `rows` among the live sources, and gives each its new carry."""
        weights = [all_weights[draw.index] for draw in live]
        if self.by_repetitions or (self.settings.unit == "documents" and len(live) > 1):
            weights = self._weights_in_rows(live, all_weights)
        total = sum(weights)
        counts, carries = apportion(rows, weights, [draw.progress.carry for draw in live])
        shares = []
        for draw, weight, count, carry in zip(live, weights, counts, carries, strict=True):
            draw.progress.carry = carry
            open_bundles = self.bundles_to_open(draw.index, draw.progress, weight, total)
            shares.append(_Share(draw=draw, rows=count, open_bundles=open_bundles))
        return shares

    def _weights_in_rows(self, live: list[Draw], all_weights: list[int]) -> list[int]:
        """Turns repetitions, or weights that count documents, into weights that count rows.

        Repetitions follow the rows that are left, so that all sources end together. A weight by
        documents is divided by the documents in a row of the source's open windows.
        """
        total = sum(all_weights[draw.index] for draw in live)

        def convert(draw: Draw) -> int:
            weight = all_weights[draw.index]
            open_bundles = self.bundles_to_open(draw.index, draw.progress, weight, total)
            if self.by_repetitions:
                draw.enter(open_bundles)
                return max(draw.rows_left(), 1)
            densities = draw.enter(open_bundles, past_end=self.cycles)
            return max(weight * len(densities) * DENSITY_ROWS // max(sum(densities), 1), 1)

        converted = _for_each(convert, live)
        for draw, rows in zip(live, converted, strict=True):
            self.rows_per_weight[draw.index] = rows / all_weights[draw.index]
        return converted


def _pass_length(source: ScheduledSource, settings: ScheduleSettings) -> int:
    """Returns how much of a source one pass reads, in units of `EPOCH`."""
    if source.repetitions is None:
        return settings.passes * EPOCH
    return int(source.repetitions * EPOCH)


def _by_seed(draws: Iterable[Draw]) -> list[Draw]:
    """Sorts draws by source seed, so that the order of the config's sources does not matter."""
    return sorted(draws, key=lambda draw: draw.progress.source_seed)


def _live(draws: list[Draw], weights: list[int]) -> list[Draw]:
    """Returns the draws of the sources that have a positive weight, by seed."""
    return _by_seed(draw for draw in draws if weights[draw.index])


def _is_last_epoch_drained(draw: Draw) -> bool:
    """Says whether a source is so near its end that fewer bundles are left to mix."""
    is_last_epoch = (draw.progress.epoch + 1) * EPOCH >= draw.end
    return is_last_epoch and draw.progress.drained > 0


def _for_each(function: Callable[[_Item], int], items: Iterable[_Item]) -> list[int]:
    """Calls `function` on every item, and raises one `MissingSummaries` for all that they lack.

    One exchange can then bring the summaries of all sources.
    """
    results = []
    missing = []
    for item in items:
        try:
            results.append(function(item))
        except MissingSummaries as error:
            missing += error.keys
    if missing:
        raise MissingSummaries(missing)
    return results
