"""Gives a source another recipe at a resume: its row length, its filters or its rule for long records.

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
    """The source with another recipe for all that it has not delivered."""
    if _gives_same_rows(source.recipe, recipe):
        return source._replace(recipe=recipe)
    progress = source.progress
    changes = list(source.changes)
    if progress.cursors:
        changes.append(
            Change(
                source.recipe,
                progress.join_factor,
                progress.cursors.tolist(),
                progress.older_windows,
            )
        )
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
    """Where `error` gives rows at all, it gives those of `split`."""
    if {old.long_records, new.long_records} == {"split", "error"}:
        return old._replace(long_records=new.long_records) == new
    return old == new


def settle_first_change(
    name: str,
    source: SavedSource,
    scheduled: ScheduledSource,
    found: Sequence[Mapping[Place, Undelivered] | None],
) -> SavedSource:
    """Replaces the source's oldest change by what that left.

    `found` has an entry for each of the change's cursors: what its window has left, which is
    empty if it had not been entered, and None if its rows differ now.
    """
    change = source.changes[0]
    before = source.progress.remainders
    undelivered = dict(before.undelivered) if before else {}
    readings = []
    repeated = source.progress.repeated
    for (bundle, window, row, _), left in zip(change.cursors, found, strict=True):
        reading = reading_of(
            bundle, change.join_factor, scheduled.bundles, scheduled.bundle_windows, before
        )
        readings.append(reading.from_window(window))
        if left is not None:
            undelivered.update(left)
        elif (bundle, window) in change.older_windows:
            repeated += row
        else:
            raise changed_rows(name)

    starts = {bundle: start for reading in readings for bundle, start in reading.starts(0).items()}
    join_factor = change.join_factor
    if (
        not change.keeps_joins
    ):  # Joining what is joined already would make larger windows at every change.
        readings = [
            Reading.of_bundles([bundle], join_factor=1, start=start)
            for bundle, start in starts.items()
        ]
        join_factor = 1
    remainders = Remainders(
        readings, join_factor, scheduled.bundle_windows, not_passed(undelivered, starts)
    )
    progress = dataclasses.replace(source.progress, remainders=remainders, repeated=repeated)
    return source._replace(progress=progress, changes=source.changes[1:])
