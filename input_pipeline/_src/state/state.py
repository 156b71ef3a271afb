"""What a state holds. `codec` says how it is saved."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..config import Keys
from ..schedule import NO_OVERRIDES, Position, SourceProgress, WeightOverrides
from ..sources import LayoutSizes, SourceIdentity
from ..windows import Cursor, Place, Recipe

REMOVED = "removed"
"""The weight of a source that the config does not have any more."""


class Delivered(NamedTuple):
    """What a source has given to the trainer so far."""

    rows: int = 0
    tokens: int = 0
    documents: int = 0
    truncated_tokens: int = 0
    excluded_documents: int = 0
    truncated_documents: int = 0


class Change(NamedTuple):
    """Where a source stood when its recipe changed, until the readers find what it had left."""

    recipe: Recipe  # the one before
    join_factor: int
    cursors: Sequence[Cursor]  # A negative bundle is a remainder of the change before this one.
    older_windows: frozenset[Place]  # as in `SourceProgress`
    keeps_joins: bool = False  # whether windows that were packed together stay together


class SavedSource(NamedTuple):
    """One source's part of a state."""

    identity: SourceIdentity
    progress: SourceProgress
    recipe: Recipe
    # The row length that its epoch began with, which has decided the records of each window.
    layout_length: int
    delivered: Delivered = Delivered()
    changes: Sequence[Change] = ()  # the oldest first
    default_long_records: str = ""  # the rule that it keeps for as long as no key names another
    # If it gets a new layout: the first epoch of that, and its identity then. This is not saved.
    successor: tuple[int, SourceIdentity] | None = None

    def advanced(self, progress: SourceProgress, delivered: Delivered) -> "SavedSource":
        """Moves the source on, and forgets the remainders and the layout that it has passed."""
        if progress.remainders and progress.join_factor:
            cursors = progress.cursors.tolist()
            remainders = progress.remainders.still_needed(cursors, progress.join_factor)
            progress = dataclasses.replace(progress, remainders=remainders)
        source = self._replace(progress=progress, delivered=delivered)
        if not self.successor:
            return source
        first_epoch, identity = self.successor
        if progress.epoch < first_epoch:
            return source
        return source._replace(
            identity=identity, layout_length=self.recipe.row_length, successor=None
        )


@dataclass(frozen=True)
class State:
    """All that is needed to go on from a step, and to tell whether the config still fits."""

    position: Position  # One that was just decoded has its sources' progress only in `sources`.
    fixed_keys: Keys  # the config's keys that shape the rows
    layout_sizes: LayoutSizes
    batch_rows: int
    ramp: tuple[tuple[int, int], ...]  # as in `Batching`
    tokenizer_revision: str
    schedule_keys: str  # as `ScheduleSettings.saved_keys`, or "" if they are not known
    # Those of the config in order, then the removed ones, in case they return.
    sources: dict[str, SavedSource]
    overrides: WeightOverrides = NO_OVERRIDES

    @property
    def present_sources(self) -> dict[str, SavedSource]:
        """The sources that the config has."""
        return {
            name: source
            for name, source in self.sources.items()
            if source.identity.weight != REMOVED
        }

    def with_sources(self, changed: dict[str, SavedSource]) -> "State":
        """Replaces some sources, and keeps the position in step with them."""
        state = dataclasses.replace(self, sources=self.sources | changed)
        progress = tuple(source.progress for source in state.present_sources.values())
        position = dataclasses.replace(self.position, sources=progress)
        return dataclasses.replace(state, position=position)

    def advanced(self, position: Position, delivered: np.ndarray) -> "State":
        """Moves the state to `position`. `delivered` is `[sources, fields of Delivered]`."""
        changed = {}
        # The removed sources come last, and have no progress in `position`.
        present = zip(self.sources, position.sources, delivered.tolist(), strict=False)
        for name, progress, counts in present:
            changed[name] = self.sources[name].advanced(progress, Delivered(*counts))
        return dataclasses.replace(self, position=position).with_sources(changed)
