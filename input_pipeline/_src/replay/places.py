"""Tells from a state alone whether a run had yet come to a record in that epoch.

The layout says which bundle has the record, and which window of it. The state's cursors say how
far each open bundle has been read. So the cost does not depend on the step.
"""

import collections
import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import order
from ..sources import FileSlice, Layout
from ..state import SavedSource
from ..stream import ListedSources
from ..windows import BufferBudget, IndexedBundle, Recipe, WindowMaker, open_bundle, reading_of
from .search import Match

_BUFFER_BYTES = 500 * 10**6


class Stage(enum.Enum):
    """How a record stands to a source's place in one epoch."""

    AHEAD = enum.auto()
    NEAR = enum.auto()  # Its window is open, or the state does not say.
    PASSED = enum.auto()
    ABSENT = enum.auto()  # The epoch does not have its file.


class WindowId(NamedTuple):
    """Names a window with all that decides which records are in which of its rows."""

    source: str
    epoch: int
    join_factor: int
    bundle: int
    window: int
    checksum: int
    recipe: Recipe
    excluded: str  # as in `SourceIdentity`


class OpenWindow(NamedTuple):
    """The window that has a record, and how far a run has come in it."""

    window: WindowId
    next_row: int


class Standing(NamedTuple):
    """A record's stage at one point of a run."""

    epoch: int
    stage: Stage
    mark: object  # It stays the same for as long as no row is taken that may hold the record.

    def narrowed(self, rows: Sequence[int]) -> "Standing":
        """Takes into account which `rows` of the record's open window hold it."""
        assert isinstance(self.mark, OpenWindow)
        rows_to_come = [row for row in rows if row >= self.mark.next_row]
        if rows and not rows_to_come:
            return self._replace(stage=Stage.PASSED)
        return self._replace(mark=(self.mark.window, rows_to_come))


class _BundleKey(NamedTuple):
    layout: Layout
    epoch_seed: int
    bundle: int


class Locator:
    """Finds where some matches lie in each epoch, and remembers what it had to read for that."""

    def __init__(self, matches: Sequence[Match]) -> None:
        self._numbers = collections.defaultdict[str, list[int]](list)  # by path
        for match in matches:
            self._numbers[match.file.path].append(match.number)
        self._file_indices: dict[Layout, dict[str, int]] = {}
        self._windows: dict[_BundleKey, dict[tuple[int, int], int]] = {}

    def standing(
        self, match: Match, data: ListedSources, index: int, saved: SavedSource
    ) -> Standing:
        """`saved` is the state of the match's source, which has this index in `data`."""
        progress = saved.progress
        maker = data.maker_at(index, progress.epoch)
        layout = maker.layout
        rows = saved.delivered.rows
        file = self.file_index(layout, match)
        if file is None:
            return Standing(progress.epoch, Stage.ABSENT, rows)
        listed = layout.listing.files[file]
        is_cut_alike = (listed.data_bytes, listed.sequential_parts) == (
            match.file.data_bytes,
            match.file.sequential_parts,
        )
        is_unsettled = saved.changes or (progress.remainders and not progress.join_factor)
        if not is_cut_alike or is_unsettled:
            return Standing(progress.epoch, Stage.NEAR, rows)

        seed = data.epoch_seed(progress.source_seed, progress.epoch)
        key = _BundleKey(layout, seed, _bundle_of(match, file, layout, seed))
        if key.bundle >= progress.next_bundle:
            return Standing(progress.epoch, Stage.AHEAD, rows)
        for bundle, window, next_row, checksum in progress.cursors.tolist():
            reading = reading_of(
                bundle,
                progress.join_factor,
                layout.bundles,
                layout.bundle_windows,
                progress.remainders,
            )
            ranges = [each for each in reading.ranges(window) if each.bundle == key.bundle]
            if not ranges:
                continue
            own_window = self._window_of(match, file, maker, key)
            is_untouched = bundle >= 0 and not next_row and not checksum
            first_window = min(each.start for each in ranges)
            next_window = first_window if is_untouched else max(each.stop for each in ranges)
            if own_window >= next_window:
                return Standing(progress.epoch, Stage.AHEAD, rows)
            if own_window >= first_window:
                window_id = WindowId(
                    source=match.source,
                    epoch=progress.epoch,
                    join_factor=progress.join_factor,
                    bundle=bundle,
                    window=window,
                    checksum=checksum,
                    recipe=saved.recipe,
                    excluded=saved.identity.excluded,
                )
                return Standing(progress.epoch, Stage.NEAR, OpenWindow(window_id, next_row))
        return Standing(progress.epoch, Stage.PASSED, rows)

    def file_index(self, layout: Layout, match: Match) -> int | None:
        if layout not in self._file_indices:
            files = layout.listing.files
            self._file_indices[layout] = {file.path: index for index, file in enumerate(files)}
        return self._file_indices[layout].get(match.file.path)

    def _window_of(self, match: Match, file: int, maker: WindowMaker, key: _BundleKey) -> int:
        if key.layout.shuffle == "global":
            return 0
        if not key.layout.sequential:
            bundle = IndexedBundle(maker.files, key.bundle, key.epoch_seed)
            return bundle.window_of(file, match.entry.number)
        if key not in self._windows:
            self._windows[key] = self._read_through(maker, key)
        return self._windows[key][file, match.number]

    def _read_through(self, maker: WindowMaker, key: _BundleKey) -> dict[tuple[int, int], int]:
        """Fetches a sequential bundle's windows, and notes those of the matches by origin."""
        budget = BufferBudget(_BUFFER_BYTES, is_strict=False)
        bundle = open_bundle(maker.files.unfiltered, key.bundle, key.epoch_seed, budget)
        files = key.layout.listing.files
        windows = {}
        for window in itertools.count():
            fetched = bundle.fetch(window)
            origins = fetched.records.origins
            for file in np.unique(origins[:, 0]).tolist():
                own = origins[origins[:, 0] == file, 1]
                for number in np.intersect1d(own, self._numbers.get(files[file].path, [])).tolist():
                    windows[file, number] = window
            if fetched.last:
                break
        return windows


def _bundle_of(match: Match, file: int, layout: Layout, epoch_seed: int) -> int:
    entries = match.file.sequential_parts or int(layout.blocks[file])
    if layout.shuffle == "global":
        records = int(layout.first_records[file + 1] - layout.first_records[file])
        nth = records * match.entry.number // entries + match.entry.offset
        index = np.array([layout.first_records[file] + nth])
        place = order.unpermute(index, layout.records, epoch_seed).item()
        return order.part_of(place, layout.records, layout.bundles)
    parts = layout.slices_in(file)
    part = order.part_of(match.entry.number, entries, parts)
    return layout.bundle_of(FileSlice(file, part, parts), epoch_seed)


def may_be_read_between(earlier: Standing | None, later: Standing | None) -> bool:
    """None is the run's beginning for `earlier`, and the open future for `later`."""
    if later is None:
        return True
    if earlier is None:
        earlier = Standing(epoch=0, stage=Stage.AHEAD, mark=0)
    is_left_behind = earlier.stage in (Stage.PASSED, Stage.ABSENT)
    is_not_reached = later.stage in (Stage.AHEAD, Stage.ABSENT)
    if earlier.epoch == later.epoch:
        return not (is_left_behind or is_not_reached or earlier.mark == later.mark)
    return not (is_left_behind and is_not_reached and later.epoch == earlier.epoch + 1)
