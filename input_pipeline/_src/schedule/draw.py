"""Takes one source's rows for one step: it opens bundles, enters windows and starts epochs.

The first of a source's cursors are *active*, and any others wait. Rows are taken in *rounds*, each
of which deals what is still wanted evenly to the active cursors. For 8 rows from three:

    cursor   left in its window   dealt   gives
    a        50                   3       3
    b        1                    3       1       and goes on to its next window
    c        50                   2       2

`a` and `b` were dealt the spare rows, so `c` comes first in the next round, which takes the last 2.
"""

from typing import NamedTuple

import numpy as np

from ..base import DataError, offsets_of
from ..windows import Place, Summaries, WindowKey, WindowSummary, changed_rows, joined_bundles
from .cursors import CHECKSUM, DENSITY, HAS_SUMMARY, IS_LAST, NEXT_ROW, PLACE, ROWS
from .joining import open_after_joining
from .source import EPOCH, ScheduledSource, SourceProgress


class MissingSummaries(Exception):
    """The schedule needs these summaries to go on."""

    def __init__(self, keys: list[WindowKey]) -> None:
        self.keys = keys


class FailedWindow(Exception):
    """The schedule has reached a window that failed, or that has one bad record too many."""

    def __init__(self, key: WindowKey) -> None:
        self.key = key


class Round(NamedTuple):
    """The rows that one round takes from each of a source's first cursors."""

    source: int
    epoch: int
    join_factor: int
    cursors: np.ndarray  # their table before the round
    sizes: np.ndarray


class Draw:
    """The rows that one source gives in one step.

    It works on its own copy of the source's progress, so a step that raises has changed nothing.
    """

    def __init__(
        self,
        index: int,
        source: ScheduledSource,
        progress: SourceProgress,
        end: int,
        summaries: Summaries,
    ) -> None:
        self.index = index  # of the source
        self.source = source.at(progress.epoch)
        self.progress = SourceProgress(**vars(progress))
        self.end = end
        self._summaries = summaries

        self.rows = 0
        self.repeated = 0  # rows that it has gone back by
        self.rounds: list[Round] = []
        self.finished: list[WindowKey] = []
        self.last_bad: WindowKey | None = None  # the latest window entered that has a bad record

    def is_exhausted(self) -> bool:
        """Says whether the source has reached its end."""
        return self.source.is_exhausted(self.progress, self.end)

    def rows_left(self) -> int:
        """Returns the rows before the source's end, as well as they are known."""
        return self.source.rows_left(self.progress, self.end)

    def take(self, count: int, open_bundles: int, past_end: bool = False) -> int:
        """Takes `count` rows, or those before the source's end, and returns how many it took."""
        wanted = count
        while wanted and (past_end or not self.is_exhausted()):
            active = self._open(open_bundles)
            size = wanted
            ends_in_this_epoch = self.progress.epoch == self.end // EPOCH
            if ends_in_this_epoch and not past_end:
                self.enter(open_bundles)  # The end is estimated from the windows entered.
                active = min(active, len(self.progress.cursors))
                size = min(wanted, self.rows_left())
            if size > 0 and active:
                wanted -= self._take_round(size, active)
        taken = count - wanted
        self.rows += taken
        return taken

    def enter(self, open_bundles: int, past_end: bool = False) -> list[int]:
        """Brings every active cursor into a window that has rows, and returns their densities."""
        while past_end or not self.is_exhausted():
            active = self._open(open_bundles)
            were_entered = self.progress.cursors.table[:active, CHECKSUM].all()
            table = self._noted_cursors(active)
            if were_entered and table[:, ROWS].all():
                return table[:, DENSITY].tolist()
            self._take_round(0, active)  # It passes over the empty windows.
        return []

    # Opening bundles.

    def _open(self, open_bundles: int) -> int:
        """Opens bundles until the source has its share, and returns how many cursors are active."""
        progress = self.progress
        if not progress.join_factor:
            self._choose_join_factor()
        wanted = open_after_joining(open_bundles, progress.join_factor)
        lacking = wanted - len(progress.cursors)
        if lacking > 0 and progress.next_bundle < self.source.bundles:
            bundles = self._unopened_bundles()[:lacking]
            progress.cursors = progress.cursors.opened(bundles)
            progress.next_bundle = min(bundles.stop, self.source.bundles)
        return min(wanted, len(progress.cursors))

    def _unopened_bundles(self) -> range:
        """Returns the rest of this epoch's bundles. Joined ones go by the number of their first."""
        stride = joined_bundles(self.progress.join_factor, self.source.bundle_windows)
        return range(self.progress.next_bundle, self.source.bundles, stride)

    def _choose_join_factor(self) -> None:
        """Sets the join factor, and opens the remainders, whose bundles depend on it."""
        progress = self.progress
        progress.join_factor = self.source.choose_join_factor(self._unjoined_summaries)
        if progress.remainders:
            bundles = progress.remainders.bundles(progress.join_factor)
            progress.cursors = progress.cursors.opened(bundles)

    def _unjoined_summaries(self, places: list[Place]) -> list[WindowSummary]:
        keys = []
        for bundle, window in places:
            key = WindowKey(
                source=self.index,
                epoch=self.progress.epoch,
                join_factor=1,
                bundle=bundle,
                window=window,
            )
            keys.append(key)
        return self._look_up(keys)

    # Taking rows.

    def _take_round(self, count: int, active: int) -> int:
        """Deals `count` rows to the active cursors, and returns how many their windows had."""
        progress = self.progress
        each, spare = divmod(count, active)
        is_all_opened = progress.next_bundle == self.source.bundles
        is_epoch_ending = is_all_opened and active == len(progress.cursors)
        if 0 < count < active and not is_epoch_ending:
            table = self._noted_cursors(count)  # The others' windows are not needed yet.
        else:
            table = self._noted_cursors(active)

        left = table[:, ROWS] - table[:, NEXT_ROW]
        if is_epoch_ending and table[:, IS_LAST].all() and table[:, ROWS].all():
            sizes = np.minimum(left, self._sizes_to_end_together(count, left))
        else:
            sizes = np.minimum(left, each)
            sizes[:spare] = np.minimum(left[:spare], each + 1)
        self.rounds.append(
            Round(
                source=self.index,
                epoch=progress.epoch,
                join_factor=progress.join_factor,
                cursors=table,
                sizes=sizes,
            )
        )

        ended = (sizes == left).nonzero()[0]
        self._move_cursors(sizes, ended, active, spare)
        taken = int(sizes.sum())
        progress.taken += taken
        if is_all_opened and not progress.cursors:
            self._start_next_epoch()
        return taken

    def _sizes_to_end_together(self, count: int, left: np.ndarray) -> np.ndarray:
        """Deals by the rows that each window has left, so that an epoch's last batches mix well.

        With 30, 20 and 10 left, 6 rows are dealt as 3, 2 and 1.
        """
        edges = offsets_of(left)
        total = max(int(edges[-1]), 1)
        # An offset between 0 and `total` varies which windows are rounded up from step to step.
        hashed = self.progress.taken * 2654435761 % 2**32
        rounding_offset = hashed * total // 2**32
        return np.diff((count * edges + rounding_offset) // total)

    def _move_cursors(self, sizes: np.ndarray, ended: np.ndarray, active: int, spare: int) -> None:
        """Moves the cursors as `Cursors.moved` does, and notes what has run out."""
        progress = self.progress
        if len(ended):
            self.finished += self._keys(ended)
        before = len(progress.cursors)
        progress.cursors = progress.cursors.moved(sizes, ended, active, spare)
        closed = before - len(progress.cursors)
        waiting = before - active
        if closed and closed > waiting + len(self._unopened_bundles()):
            progress.drained = 1

    def _start_next_epoch(self) -> None:
        """Goes on to the next epoch, and to the source's new layout if that begins with it."""
        progress = self.progress
        if not progress.taken and not progress.done and not self.source.may_be_empty:
            raise self._no_rows_error()
        progress.epoch += 1
        progress.last_rows = progress.taken
        if progress.done:  # Only a part of the epoch was taken under this recipe.
            progress.last_rows = 0
        successor = self.source.at(progress.epoch)
        if successor is not self.source:
            self.source = successor
            progress.join_factor = 0
            progress.last_rows = 0

        progress.remainders = None
        progress.next_bundle = 0
        progress.drained = 0
        progress.taken = 0
        progress.done = 0
        progress.seen_rows = 0
        progress.seen_span = 0
        progress.seen_extra_rows = 0
        progress.bad_now = 0

    def _no_rows_error(self) -> Exception:
        """Blames an empty epoch on a bad record if there was one, since that says more."""
        if self.last_bad:
            return FailedWindow(self.last_bad)
        return DataError(
            f"The source {self.source.name!r} gave no rows in a whole epoch: its records are all "
            "empty, bad, filtered out, or dropped by long_records, min_tokens or max_tokens. "
            "Remove the source, mend its data or those keys, or widen its holdout or slice."
        )

    # Entering windows.

    def _noted_cursors(self, count: int) -> np.ndarray:
        """Returns the table of the first cursors, after entering the windows that have no notes."""
        progress = self.progress
        table = progress.cursors.table[:count]
        indices = (table[:, HAS_SUMMARY] == 0).nonzero()[0]
        if not len(indices):
            return table
        keys = self._keys(indices)
        summaries = self._look_up(keys)
        for index, key, summary in zip(indices.tolist(), keys, summaries, strict=True):
            if summary.failed:
                raise FailedWindow(key)
            checksum = table.item(index, CHECKSUM)
            if not checksum:  # It is entered for the first time, and not again after a resume.
                self._count_window(key, summary)
            elif checksum != summary.checksum:
                self._start_window_again(index, key, summary)
        if progress.older_windows:
            progress.older_windows -= {(key.bundle, key.window) for key in keys}
        progress.cursors = progress.cursors.with_summaries(indices, summaries)
        return progress.cursors.table[:count]

    def _keys(self, indices: np.ndarray) -> list[WindowKey]:
        """Returns the keys of the windows that these cursors are in."""
        progress = self.progress
        places = progress.cursors.table[indices, PLACE].tolist()
        return [
            WindowKey(self.index, progress.epoch, progress.join_factor, bundle, window)
            for bundle, window in places
        ]

    def _look_up(self, keys: list[WindowKey]) -> list[WindowSummary]:
        """Returns the windows' summaries, or raises with the keys of all that are missing."""
        try:
            return [self._summaries[key] for key in keys]
        except KeyError:
            raise MissingSummaries([key for key in keys if key not in self._summaries]) from None

    def _start_window_again(self, index: int, key: WindowKey, summary: WindowSummary) -> None:
        """Rewinds a window whose rows a correction has changed, so that none is skipped.

        If this revision of the stream had entered the window, the data has changed, and it raises.
        """
        progress = self.progress
        if (key.bundle, key.window) not in progress.older_windows:
            raise changed_rows(self.source.name)
        delivered = int(progress.cursors.table[index, NEXT_ROW])
        progress.cursors = progress.cursors.rewound(index)
        progress.taken -= delivered
        progress.repeated += delivered
        self.repeated += delivered
        self._count_bad_records(key, summary)

    def _count_window(self, key: WindowKey, summary: WindowSummary) -> None:
        """Adds a window to the source's totals."""
        progress = self.progress
        progress.seen_rows += summary.rows
        progress.seen_span += summary.span
        progress.seen_extra_rows += summary.extra_rows
        progress.empty += summary.empty
        progress.filtered += summary.filtered
        progress.without_loss += summary.without_loss
        progress.dropped += summary.dropped
        progress.dropped_tokens += summary.dropped_tokens
        self._count_bad_records(key, summary)

    def _count_bad_records(self, key: WindowKey, summary: WindowSummary) -> None:
        """Adds a window's bad records to the source's, and remembers where they were."""
        if not summary.bad:
            return
        progress = self.progress
        progress.bad += summary.bad
        progress.bad_now += summary.bad
        progress.bad_most = max(progress.bad_most, progress.bad_now)
        self.last_bad = key
