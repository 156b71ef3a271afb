"""Finds the steps and rows in which a run trained on some records.

It replays only the intervals between checkpoints in which a record may have been read. A state
says only whether the record's window is open, which it may be for many intervals. But once a replay
has made that window, the record's rows are known, and the other intervals are left out.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..schedule import EPOCH
from ..state import State
from ..stream import ListedSources
from ..windows import PlainKey, Window, WindowKey
from .checkpoints import Checkpoint
from .history import History, Interval, ReplayedBatch
from .places import Locator, OpenWindow, Stage, Standing, WindowId, may_be_read_between
from .search import Match

_LOOK_EVERY = 16  # batches, to see whether a replay may stop
_MOST_WATCHED = 64  # With more matches, looking would cost more than it saves.


class Delivery(NamedTuple):
    """A piece of a record in a batch. A record that is not split is one piece."""

    step: int
    row: int
    first_token: int  # in the record's document
    tokens: int


class _Piece(NamedTuple):
    match: int
    first_token: int
    tokens: int


_PiecesByRow = dict[int, list[_Piece]]


class Trace(NamedTuple):
    """Each list has an entry for each match."""

    deliveries: list[list[Delivery]]
    is_to_come: list[bool]  # whether the run had not yet passed it in its first epoch
    replayed_batches: int


def trace(
    history: History, matches: Sequence[Match], batches: int, on_batch: Callable[[], None]
) -> Trace:
    """Follows the run's first so many `batches`, and calls `on_batch` for each that it replays."""
    return _Tracer(history, matches, batches, on_batch).run()


class _Tracer:
    """It refers to a match by its index."""

    def __init__(
        self, history: History, matches: Sequence[Match], batches: int, on_batch: Callable[[], None]
    ) -> None:
        self._history = history
        self._matches = matches
        self._batches = batches
        self._on_batch = on_batch
        self._locator = Locator(matches)
        self._traced = [i for i, match in enumerate(matches) if match.left_out != "held_out"]
        self._deliveries: list[list[Delivery]] = [[] for _ in matches]
        self._replayed = 0
        # For each window that a replay has made, the rows of the matches in it.
        self._rows: dict[WindowId, dict[int, list[int]]] = {}
        # The matches by their source and file, and then by their numbers.
        self._in_file = collections.defaultdict[tuple[str, str], dict[int, int]](dict)
        for index in self._traced:
            match = matches[index]
            self._in_file[match.source, match.file.path][match.number] = index

    def run(self) -> Trace:
        earlier: dict[int, Standing] = {}
        for interval in self._history.intervals:
            if interval.first_batch >= self._batches or not self._traced:
                break
            later = self._standings_at(interval.later)
            wanted = [
                index
                for index in self._traced
                if (index in later or interval.later is None)
                and self._may_be_read(index, earlier.get(index), later.get(index))
            ]
            reached = {}
            if wanted:
                reached = self._replay(interval, wanted, later)
            if interval.later and interval.later.batches <= self._batches:
                reached = later
            earlier |= reached
        last = [self._narrowed(index, earlier.get(index)) for index in range(len(self._matches))]
        is_to_come = [_is_to_come(standing) for standing in last]
        return Trace(self._deliveries, is_to_come, self._replayed)

    def _may_be_read(self, index: int, earlier: Standing | None, later: Standing | None) -> bool:
        return may_be_read_between(self._narrowed(index, earlier), self._narrowed(index, later))

    def _narrowed(self, index: int, standing: Standing | None) -> Standing | None:
        """Makes a standing more exact, if its window is one that a replay has made."""
        if standing is None or not isinstance(standing.mark, OpenWindow):
            return standing
        rows = self._rows.get(standing.mark.window)
        if rows is None:
            return standing
        return standing.narrowed(rows.get(index, []))

    def _standings_at(self, checkpoint: Checkpoint | None) -> dict[int, Standing]:
        if checkpoint is None:
            return {}
        return self._standings(*self._history.layout_at(checkpoint), self._traced)

    def _standings(
        self, data: ListedSources, state: State, indices: Sequence[int]
    ) -> dict[int, Standing]:
        """Leaves out the matches whose source the run did not have at that time."""
        source_indices = {source.spec.name: index for index, source in enumerate(data.sources)}
        standings = {}
        for index in indices:
            match = self._matches[index]
            if match.source in source_indices:
                saved = state.sources[match.source]
                source = source_indices[match.source]
                standings[index] = self._locator.standing(match, data, source, saved)
        return standings

    def _replay(
        self, interval: Interval, wanted: list[int], later: dict[int, Standing]
    ) -> dict[int, Standing]:
        """Notes the deliveries in an interval, and returns the standings where it stopped."""
        last: ReplayedBatch | None = None

        def is_done(batch: ReplayedBatch) -> bool:
            if batch.number + 1 >= self._batches:
                return True
            if batch.number % _LOOK_EVERY or len(wanted) > _MOST_WATCHED:
                return False
            now = self._standings(batch.data, batch.state_after(), wanted)
            return not any(self._is_awaited(batch, i, now.get(i), later.get(i)) for i in wanted)

        rows_of: dict[PlainKey, _PiecesByRow] = {}  # of the windows in use
        for batch in self._history.replay(interval, is_done):
            if last and batch.loop is not last.loop:  # Other keys give the same windows other rows.
                rows_of.clear()
            for piece, row in self._delivered_in(batch, rows_of):
                step, micro_batch = divmod(batch.number, self._history.per_step)
                rows = batch.data.settings.schedule.batching.rows_at(batch.number)
                delivery = Delivery(step, micro_batch * rows + row, piece.first_token, piece.tokens)
                self._deliveries[piece.match].append(delivery)
            self._replayed += 1
            self._on_batch()
            last = batch
        for deliveries in self._deliveries:
            deliveries.sort()
        if last is None:
            return {}
        return self._standings(last.data, last.state_after(), self._traced)

    def _is_awaited(
        self, batch: ReplayedBatch, index: int, now: Standing | None, later: Standing | None
    ) -> bool:
        """Whether a match may yet be read in this interval."""
        if later is not None:
            return self._may_be_read(index, now, later)
        now = self._narrowed(index, now)
        if now is None:
            return True
        schedule = batch.loop.schedule
        source = [each.name for each in schedule.sources].index(self._matches[index].source)
        end = schedule.end_of(source, batch.loop.totals.position.sources[source])
        has_another_epoch = schedule.cycles or (now.epoch + 1) * EPOCH < end
        return has_another_epoch or now.stage in (Stage.AHEAD, Stage.NEAR)

    def _delivered_in(
        self, batch: ReplayedBatch, rows_of: dict[PlainKey, _PiecesByRow]
    ) -> Iterator[tuple[_Piece, int]]:
        """Yields each piece of a match in a batch, with its row. `rows_of` is a cache."""
        destinations = iter(batch.plan.destinations.tolist())
        for key, first, stop in batch.plan.taken():
            if key not in rows_of:
                rows_of[key] = self._matches_by_row(batch, WindowKey(*key))
                self._rows[_window_id(batch, WindowKey(*key))] = _rows_by_match(rows_of[key])
            for row in range(first, stop):
                destination = next(destinations)
                for piece in rows_of[key].get(row, ()):
                    yield piece, destination
        for key in batch.plan.finished:
            rows_of.pop(key, None)

    def _matches_by_row(self, batch: ReplayedBatch, key: WindowKey) -> _PiecesByRow:
        window: Window = batch.loop.reader.window(key)
        maker = batch.data.maker_at(key.source, key.epoch)
        rows = window.rows
        piece_origins = window.origins[rows.pieces[:, 0]]
        by_row = collections.defaultdict[int, list[_Piece]](list)
        for file in np.unique(piece_origins[:, 0]).tolist():
            numbers = self._in_file.get((maker.spec.name, maker.layout.listing.files[file].path))
            if not numbers:
                continue
            is_match = (piece_origins[:, 0] == file) & np.isin(piece_origins[:, 1], list(numbers))
            for piece in np.flatnonzero(is_match).tolist():
                row = int(rows.first_pieces.searchsorted(piece, "right")) - 1
                index = numbers[int(piece_origins[piece, 1])]
                _, start, stop = rows.pieces[piece].tolist()
                by_row[row].append(_Piece(match=index, first_token=start, tokens=stop - start))
        return by_row


def _window_id(batch: ReplayedBatch, key: WindowKey) -> WindowId:
    name = batch.data.sources[key.source].spec.name
    saved = batch.start.sources[name]
    return WindowId(
        source=name,
        epoch=key.epoch,
        join_factor=key.join_factor,
        bundle=key.bundle,
        window=key.window,
        checksum=batch.loop.reader.window(key).summary.checksum,
        recipe=saved.recipe,
        excluded=saved.identity.excluded,
    )


def _rows_by_match(pieces_by_row: _PiecesByRow) -> dict[int, list[int]]:
    rows = collections.defaultdict[int, list[int]](list)
    for row, pieces in pieces_by_row.items():
        for piece in pieces:
            rows[piece.match].append(row)
    return rows


def _is_to_come(standing: Standing | None) -> bool:
    if standing is None or standing.stage is Stage.ABSENT:
        return True
    return standing.epoch == 0 and standing.stage is not Stage.PASSED
