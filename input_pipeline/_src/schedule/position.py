"""Where the whole stream stands between two steps."""

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from ..windows import Place, WindowKey
from .source import SourceProgress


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

    def without_cached_summaries(self, keys: Iterable[WindowKey] | None = None) -> "Position":
        """Makes the schedule ask again for the summaries of these windows, or else of all."""
        if keys is None:
            sources = [_without_cached_summaries(progress) for progress in self.sources]
            return dataclasses.replace(self, sources=tuple(sources))

        places = collections.defaultdict(set)
        for key in keys:
            places[key.source].add((key.bundle, key.window))
        sources = list(self.sources)
        for index, own_places in places.items():
            sources[index] = _without_cached_summaries(sources[index], own_places)
        return dataclasses.replace(self, sources=tuple(sources))


def _without_cached_summaries(
    progress: SourceProgress, places: set[Place] | None = None
) -> SourceProgress:
    return dataclasses.replace(progress, cursors=progress.cursors.without_cached_summaries(places))
