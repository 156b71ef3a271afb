"""What a state holds, and how it is laid over a config that may have changed."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import StateError, log
from ..config import Keys
from ..windows import Change, Cursor, Geometry, Recipe
from .cursors import Cursors
from .schedule import Position
from .source import ScheduledSource, SourceProgress
from .steering import UNSTEERED, Steering

_REMOVED = "removed"
_IN_RECIPES = ("max_target_length", "dpo.max_prompt_length")


class SourceIdentity(NamedTuple):
    """What tells one source from another, and must be the same at a resume. Only `weight` may change."""

    files: str  # a fingerprint of their relative names and sizes
    sample: str  # and of how some begin, or ""
    file_count: int
    bytes: int
    reading: str  # format, columns and the keys that only this format reads
    tokenizer: str
    revision: str
    weight: str


class Delivered(NamedTuple):
    rows: int = 0
    tokens: int = 0
    documents: int = 0
    truncated: int = 0  # tokens
    excluded: int = 0  # documents


class SavedSource(NamedTuple):
    identity: SourceIdentity
    progress: SourceProgress
    recipe: Recipe
    layout_length: int  # the row length that its epoch began with, which has decided the records of each window
    delivered: Delivered = Delivered()
    carried: Sequence[Cursor] = ()  # where a format 1 state stood in the windows that are still open

    changes: Sequence[Change] = ()  # whose cursors have something left; the oldest first
    successor: tuple[int, SourceIdentity] | None = None  # Its layout changes with this epoch. It is not saved.

    def advanced(self, progress: SourceProgress, delivered: Delivered) -> "SavedSource":
        opened = {cursor[:2] for cursor in progress.cursors.tolist()} if self.carried else set()
        carried = [cursor for cursor in self.carried if cursor[:2] in opened and progress.epoch == self.progress.epoch]
        changes = self.changes if self.changes and progress.has_remainders else ()
        after = self._replace(progress=progress, delivered=delivered, carried=carried, changes=changes)
        if self.successor and progress.epoch >= self.successor[0]:
            return after._replace(identity=self.successor[1], layout_length=self.recipe.row_length, successor=None)
        return after

    def under(self, recipe: Recipe, source: ScheduledSource) -> "SavedSource":
        """With another recipe for all that it has not delivered."""
        progress, changes = self.progress, self.changes
        if recipe == self.recipe:
            return self
        if progress.cursors:
            changes = (*changes, Change(self.recipe, progress.scale, progress.cursors.tolist(), self.carried))
        progress = dataclasses.replace(
            progress,
            cursors=Cursors.of(),
            left_over=len(progress.cursors) or progress.left_over,
            done=source.epoch_share(progress),
            **dict.fromkeys(("scale", "taken", "seen_rows", "seen_span", "last_rows"), 0),
        )
        return self._replace(progress=progress, recipe=recipe, carried=(), changes=changes)


@dataclass(frozen=True)
class State:
    position: Position  # A saved one has its sources' progress only in `sources`.
    fixed_keys: Keys
    geometry: Geometry
    batch_rows: int
    ramp: tuple[tuple[int, int], ...]
    tokenizer_revision: str
    sources: dict[str, SavedSource]  # those of the config in order, then the removed ones, in case they return
    steering: Steering = UNSTEERED
    from_format_1: bool = False

    def advanced(self, position: Position, delivered: np.ndarray) -> "State":
        """`delivered` has the fields of `Delivered` for each source."""
        sources = dict(self.sources)
        for name, progress, counts in zip(self.sources, position.sources, delivered.tolist(), strict=False):
            sources[name] = sources[name].advanced(progress, Delivered(*counts))
        return dataclasses.replace(self, position=position, sources=sources)

    def check_keys(self, keys: Keys) -> None:
        idle = () if self.fixed_keys.get("use_sft") else ("sft_train_on_completion_only",)
        for key, saved in self.fixed_keys.items():
            if keys.get(key, saved) != saved and key not in (*_IN_RECIPES, *idle):
                raise StateError(
                    f"This state was saved with {key}={saved!r}, but it is {keys[key]!r} now, which gives "
                    f"other rows. Set {key}={saved!r}, or start the data anew."
                )


def resume(fresh: State, saved: State) -> State:
    """Lays a saved state over the one that the present config would start from."""
    retired, sources, changes = dict(saved.sources), dict(fresh.sources), []
    matches = _match(fresh.sources, saved)
    if not matches:
        raise StateError(
            f"This state is of the sources {list(retired)}, and the config has none of them: it has {list(sources)}. "
            "To go on with other data only, keep one of them in the mixture with weight 0."
        )
    for name, (identity, *_) in fresh.sources.items():
        if name not in matches:
            changes.append(f"{name!r} is new and starts from its beginning")
            continue
        source = retired.pop(matches[name])
        retired.pop(name, None)
        _check_same(name, identity, source.identity)
        if matches[name] != name:
            changes.append(f"{matches[name]!r} is now called {name!r}")
        if source.identity.weight != identity.weight:
            changes.append(f"{name!r} goes from {source.identity.weight} to {identity.weight}")
        sources[name] = source._replace(identity=identity._replace(sample=identity.sample or source.identity.sample))
    for name, source in retired.items():
        if source.identity.weight != _REMOVED:
            changes.append(f"{name!r} is removed and keeps its place")
        sources[name] = source._replace(identity=source.identity._replace(weight=_REMOVED))
    step, steering = saved.position.step, saved.steering.renamed({old: name for name, old in matches.items()})
    weights = [{name: each.identity.weight for name, each in state.items()} for state in (saved.sources, sources)]
    reweighted = {matches.get(name, name): each for name, each in weights[1].items()} != weights[0]
    recut = any(sources[name].recipe != source.recipe for name, source in fresh.sources.items())
    if reweighted or recut or saved.batch_rows != fresh.batch_rows:
        steering = steering._replace(known_from=step)
    if steering.at(step) and reweighted:
        steering = steering.with_call(step, {})
        changes.append("the config's weights take the place of those from set_weights")
    if changes:
        log.warning("The mixture has changed at step %d: %s.", step, "; ".join(changes))
    progress = tuple(sources[name].progress for name in fresh.sources)
    position = dataclasses.replace(saved.position, sources=progress)
    return dataclasses.replace(fresh, position=position, geometry=saved.geometry, sources=sources, steering=steering)


def _match(present: Mapping[str, SavedSource], saved: State) -> dict[str, str]:
    """Each source's saved entry: that with its name, or else an unclaimed one with its data."""
    matches: dict[str, str] = {}
    for name, (identity, *_) in present.items():
        renamed = [
            other
            for other, (old, *_) in saved.sources.items()
            if other not in present and other not in matches.values()
            if (old.files, old.reading) == (identity.files, identity.reading) and _may_begin_alike(old, identity)
        ]
        if own := saved.sources.get(name):
            # The first release took a source that was renamed at weight 0 for a new one, beside a removed one.
            unused = saved.from_format_1 and not own.identity.sample and not own.delivered.rows
            renamed = [other for other in renamed if unused and saved.sources[other].identity.weight == _REMOVED]
        if renamed or own:
            matches[name] = renamed[0] if renamed else name
    return matches


def _may_begin_alike(one: SourceIdentity, other: SourceIdentity) -> bool:
    return len({one.sample, other.sample} - {""}) < 2


def _check_same(name: str, now: SourceIdentity, saved: SourceIdentity) -> None:
    advice = "or start the data anew."
    if saved.reading != now.reading:
        raise StateError(
            f"The source {name!r} was read as {saved.reading}, but is now read as {now.reading}. "
            f"Restore those keys, {advice}"
        )
    # The elements of a grain.MapDataset are the user's code, which may change between epochs.
    if saved.files != now.files or not (_may_begin_alike(saved, now) or now.reading.startswith("dataset")):
        more = now.file_count - saved.file_count
        what = "added" if more > 0 else "removed" if more < 0 else "rewritten or renamed"
        ways_on = "Set new_files=ignore or new_files=next_epoch. Or restore" if more > 0 else "Restore"
        raise StateError(
            f"A file of the source {name!r} was {what} since this state was saved: it had {saved.file_count} "
            f"files of {saved.bytes:,} bytes, and has {now.file_count} of {now.bytes:,}. {ways_on} the files, {advice}"
        )
    if saved.tokenizer != now.tokenizer:
        raise StateError(
            f"The source {name!r} was saved with another tokenizer or chat template. Restore tokenizer_path, {advice}"
        )
