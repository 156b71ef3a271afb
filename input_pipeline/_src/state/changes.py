"""Gives a source another recipe at a resume: its row length, filters or rule for long records.

`under_recipe` notes the cursors that were open. The readers then make each of those windows once
more under the old recipe, and `settle_first_change` writes what they have left into the state.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from ..schedule import Cursors, ScheduledSource
from ..windows import (
    Place,
    Reading,
    Recipe,
    Remainders,
    Undelivered,
    changed_rows,
    not_passed,
    reading_of,
)
from .state import Change, SavedSource


def under_recipe(source: SavedSource, recipe: Recipe, scheduled: ScheduledSource) -> SavedSource:
    """Gives the source another recipe for all that it has not delivered."""
    if _gives_same_rows(source.recipe, recipe):
        return source._replace(recipe=recipe)
    progress = source.progress
    changes = list(source.changes)
    if progress.cursors:
        change = Change(
            recipe=source.recipe,
            join_factor=progress.join_factor,
            cursors=progress.cursors.tolist(),
            older_windows=progress.older_windows,
        )
        changes.append(change)
    # Counts of rows mean nothing under the new recipe, so only the share of the epoch is kept.
    progress = dataclasses.replace(
        progress,
        done=scheduled.epoch_share(progress),
        cursors=Cursors.of(),
        older_windows=frozenset(),
        join_factor=0,
        taken=0,
        seen_rows=0,
        seen_span=0,
        seen_extra_rows=0,
        last_rows=0,
    )
    return source._replace(progress=progress, recipe=recipe, changes=changes)


def _gives_same_rows(old: Recipe, new: Recipe) -> bool:
    """Compares two recipes. Where `error` gives rows at all, it gives those of `split`."""
    if {old.long_records, new.long_records} == {"split", "error"}:
        return old._replace(long_records=new.long_records) == new
    return old == new


def settle_first_change(
    name: str,
    source: SavedSource,
    scheduled: ScheduledSource,
    found: Sequence[Mapping[Place, Undelivered] | None],
) -> SavedSource:
    """Replaces the source's oldest change by the remainders that it left.

    `found` has an entry for each of the change's cursors: what its window has left, which is
    empty if it had not been entered, and None if its rows differ now.
    """
    change = source.changes[0]
    before = source.progress.remainders
    undelivered: dict[Place, Undelivered] = {}
    if before:
        undelivered.update(before.undelivered)
    readings = []
    repeated = source.progress.repeated
    for cursor, left in zip(change.cursors, found, strict=True):
        bundle, window, row, _ = cursor
        reading = reading_of(
            bundle, change.join_factor, scheduled.bundles, scheduled.bundle_windows, before
        )
        readings.append(reading.from_window(window))
        if left is not None:
            undelivered.update(left)
        elif (bundle, window) in change.older_windows:
            repeated += row  # A correction has changed its rows, so all of it is read again.
        else:
            raise changed_rows(name)

    remainders = _remainders(change, readings, undelivered, scheduled.bundle_windows)
    progress = dataclasses.replace(source.progress, remainders=remainders, repeated=repeated)
    return source._replace(progress=progress, changes=source.changes[1:])


def _remainders(
    change: Change,
    readings: list[Reading],
    undelivered: dict[Place, Undelivered],
    bundle_windows: int,
) -> Remainders:
    """Makes the remainders of a change from what each of its cursors had yet to read."""
    starts: dict[int, int] = {}
    for reading in readings:
        starts.update(reading.starts(0))
    join_factor = change.join_factor
    # Joining what is joined already would make larger windows at every change.
    if not change.keeps_joins:
        join_factor = 1
        readings = [
            Reading.of_bundles([bundle], join_factor=1, start=start)
            for bundle, start in starts.items()
        ]
    return Remainders(
        readings=readings,
        join_factor=join_factor,
        bundle_windows=bundle_windows,
        undelivered=not_passed(undelivered, starts),
    )
