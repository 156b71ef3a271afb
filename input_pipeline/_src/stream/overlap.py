"""Refuses a run that would train on its evaluation data, or on a part that a source holds out."""

import collections
import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..base import ConfigError, log, redact
from ..config import SourceSpec
from ..formats import FileInfo, Subset, overlaps
from ..sources import Source
from ..storage import is_remote, local_path
from .sources import ListedSources
from .transport import Transport, on_all_hosts

_IF_MEANT = "If that is meant, set allow_eval_overlap=true."
_WORDS_FOR_TRAINING_DATA = frozenset({"train", "training", "seen"})


class _Part(NamedTuple):
    """What one source reads of one file."""

    spec: SourceSpec
    file: FileInfo


class _Extent(NamedTuple):
    """The records of a part, in a form that is equal wherever the same ones are read."""

    place: str
    records: range | None  # with a slice of a TFDS split
    subset: Subset | None


class _TrainedFiles:
    """Finds the parts that training reads of a file, however its path is spelt."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._unresolved: dict[int, list[_Part]] = collections.defaultdict(list)  # by size
        self._by_place: dict[str, list[_Part]] = collections.defaultdict(list)
        for source in sources:
            for part in _parts_of(source):
                self._unresolved[part.file.size].append(part)

    def sharing(self, part: _Part) -> list[_Part]:
        """Returns the parts of training that have records of this one."""
        # Resolving a path asks the disk, so only the files of the same size are resolved.
        for trained in self._unresolved.pop(part.file.size, []):
            self._by_place[_place_of(trained)].append(trained)
        return [each for each in self._by_place[_place_of(part)] if overlaps(part.file, each.file)]


def check_overlap(iterators: Sequence[ListedSources], transport: Transport) -> None:
    """Raises on all hosts if one finds a leak.

    `iterators` has the sources of training, and then those of evaluation if there is any.
    """
    if iterators[0].settings.allows_eval_overlap:
        return
    trained = iterators[0].sources
    evaluated = [source for each in iterators[1:] for source in each.sources]
    if not evaluated and not any(source.spec.holdout for source in trained):
        return
    repeating = on_all_hosts(transport, functools.partial(_check, trained, evaluated))
    if transport.index == 0:
        for key in repeating:
            log.warning(
                "%s gives evaluation the same data as training has. holdout keeps them apart.", key
            )


def _check(trained: Sequence[Source], evaluated: Sequence[Source]) -> list[str]:
    """Refuses a leak, unless evaluation names training's data so plainly that it must be meant.

    It returns the keys of evaluation that do so.
    """
    files = _TrainedFiles(trained)
    if len(trained) > 1:
        for source in trained:
            if source.spec.holdout:
                _refuse_training_on_held_out(source, files)
    repeating = []
    for source in evaluated:
        if source.spec.is_held_out:
            continue
        leaks = [sharing[0] for sharing in map(files.sharing, _parts_of(source)) if sharing]
        if not leaks:
            continue
        if not _repeats_training(source, trained) and not _is_named_for_training_data(source):
            others = f" and {len(leaks) - 1:,} more" if len(leaks) > 1 else ""
            raise ConfigError(
                f"{leaks[0].spec.key} would train on the evaluation data of {source.spec.key}: "
                f"they share records of {redact(leaks[0].file.path)}{others}. "
                f"Name separate files or slices, or use holdout. {_IF_MEANT}"
            )
        repeating.append(source.spec.key)
    return repeating


def _refuse_training_on_held_out(source: Source, files: _TrainedFiles) -> None:
    """Refuses another source of training that reads what this one holds out."""
    spec = source.spec
    for part in _parts_of(source):
        assert part.file.subset
        held_out = part.file._replace(subset=part.file.subset._replace(is_held_out=True))
        others = files.sharing(_Part(spec, held_out))
        if others:
            raise ConfigError(
                f"The source {others[0].spec.name!r} would train on what holdout={spec.holdout:g} "
                f"of {spec.name!r} keeps for evaluation, in {redact(part.file.path)}. "
                "Give both the same holdout and split. If they have those, one is unpacked and "
                f"the other is not: give both data_shuffle=stream. {_IF_MEANT}"
            )


def _repeats_training(source: Source, trained: Sequence[Source]) -> bool:
    """Tells whether a source reads just what one source of training does, or all do together."""
    own = _extents_of(source)
    of_each = [_extents_of(each) for each in trained]
    return own in of_each or own == set().union(*of_each)


def _is_named_for_training_data(source: Source) -> bool:
    """Tells whether an entry of `eval_sets` has a name that ends in a word such as "train".

    People make such a set to see the loss on training data.
    """
    words = re.findall("[a-z]+", source.spec.name.lower())
    if not source.spec.key.startswith("eval_sets.") or not words or "not" in words:
        return False
    return words[-1] in _WORDS_FOR_TRAINING_DATA


def _extents_of(source: Source) -> set[_Extent]:
    extents = set()
    for part in _parts_of(source):
        file = part.file
        records = range(file.first, file.first + file.records) if file.sliced else None
        extents.add(_Extent(place=_place_of(part), records=records, subset=file.subset))
    return extents


def _parts_of(source: Source) -> list[_Part]:
    files = source.spec.preset.files_to_compare(source.listing)
    return [_Part(source.spec, file) for file in files if not file.left_out]


def _place_of(part: _Part) -> str:
    """Returns the same string for every spelling of a file's path."""
    if part.spec.dataset is not None:
        return f"object {id(part.spec.dataset)}"
    if is_remote(part.file.path):
        return part.file.path.replace("gcs://", "gs://", 1)
    return os.path.realpath(local_path(part.file.path))
