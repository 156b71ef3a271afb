"""What a state holds."""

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
    rows: int = 0
    tokens: int = 0
    documents: int = 0
    truncated_tokens: int = 0
    excluded_documents: int = 0
    truncated_documents: int = 0


class Change(NamedTuple):
    """Where a source stood when its recipe changed, until the readers have found what it had left."""

    recipe: Recipe  # the one before
    join_factor: int
    cursors: Sequence[Cursor]  # A negative bundle among them belongs to the change before this one.
    older_windows: frozenset[Place]  # as in `SourceProgress`
    keeps_joins: bool = False  # whether windows that were packed together stay together


class SavedSource(NamedTuple):
    identity: SourceIdentity
    progress: SourceProgress
    recipe: Recipe
    layout_length: int  # the row length that its epoch began with, which has decided the records of each window
    delivered: Delivered = Delivered()
    changes: Sequence[Change] = ()  # the oldest first
    default_long_records: str = ""  # the rule that it keeps for as long as no key names another
    successor: tuple[int, SourceIdentity] | None = (
        None  # Its layout changes with this epoch. It is not saved.
    )

    def advanced(self, progress: SourceProgress, delivered: Delivered) -> "SavedSource":
        if progress.remainders and progress.join_factor:
            remainders = progress.remainders.still_needed(
                progress.cursors.tolist(), progress.join_factor
            )
            progress = dataclasses.replace(progress, remainders=remainders)
        after = self._replace(progress=progress, delivered=delivered)
        if self.successor and progress.epoch >= self.successor[0]:
            return after._replace(
                identity=self.successor[1], layout_length=self.recipe.row_length, successor=None
            )
        return after


@dataclass(frozen=True)
class State:
    position: Position  # A saved one has its sources' progress only in `sources`.
    fixed_keys: Keys
    layout_sizes: LayoutSizes
    batch_rows: int
    ramp: tuple[tuple[int, int], ...]
    tokenizer_revision: str
    sources: dict[
        str, SavedSource
    ]  # those of the config in order, then the removed ones, in case they return
    overrides: WeightOverrides = NO_OVERRIDES

    @property
    def present_sources(self) -> dict[str, SavedSource]:
        """Those of the config."""
        return {
            name: source
            for name, source in self.sources.items()
            if source.identity.weight != REMOVED
        }

    def with_sources(self, changed: dict[str, SavedSource]) -> "State":
        """Replaces some sources, and keeps the position in step with them."""
        state = dataclasses.replace(self, sources=self.sources | changed)
        progress = tuple(source.progress for source in state.present_sources.values())
        return dataclasses.replace(
            state, position=dataclasses.replace(self.position, sources=progress)
        )

    def advanced(self, position: Position, delivered: np.ndarray) -> "State":
        """`delivered` has the fields of `Delivered` for each source."""
        changed = {}
        for name, progress, counts in zip(
            self.sources, position.sources, delivered.tolist(), strict=False
        ):
            changed[name] = self.sources[name].advanced(progress, Delivered(*counts))
        return dataclasses.replace(self, position=position).with_sources(changed)
