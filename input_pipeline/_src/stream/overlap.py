"""Refuses a run that would train on its evaluation data, or on a part that a source holds out."""

import collections
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from ..base import ConfigError, log, redact
from ..config import SourceSpec
from ..formats import FileInfo, overlaps
from ..storage import file_name, is_remote, local_path
from .sources import ListedSource, ListedSources
from .transport import Transport, on_all_hosts

_IF_MEANT = "If that is meant, set allow_eval_overlap=true."


class _Part(NamedTuple):
    """What one source reads of one file."""

    spec: SourceSpec
    file: FileInfo


class _TrainedFiles:
    """Finds the parts that training reads of a file, however its path is spelt."""

    def __init__(self, sources: Sequence[ListedSource]) -> None:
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


def check_overlap(sides: Sequence[ListedSources], transport: Transport) -> None:
    """Raises on all hosts if one finds a leak. `sides` are training, then evaluation if there is any."""
    if sides[0].settings.allows_eval_overlap:
        return
    trained = sides[0].sources
    evaluated = [source for side in sides[1:] for source in side.sources]
    if not evaluated and not any(source.spec.holdout for source in trained):
        return
    repeating = on_all_hosts(transport, functools.partial(_check, trained, evaluated))
    if transport.index == 0:
        for key in repeating:
            log.warning(
                "%s gives evaluation the same data as training has. holdout keeps them apart.", key
            )


def _check(trained: Sequence[ListedSource], evaluated: Sequence[ListedSource]) -> list[str]:
    """Returns the keys of evaluation that name the data of training outright, which says that it is meant."""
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
        if not _repeats_training(source, trained) and not _is_a_set_of_training_files(source):
            raise ConfigError(
                f"{leaks[0].spec.key} would train on the evaluation data of {source.spec.key}: they share "
                f"records of {len(leaks)} files, such as {redact(leaks[0].file.path)}. Name separate files or "
                f"slices, or use holdout. {_IF_MEANT}"
            )
        repeating.append(source.spec.key)
    return repeating


def _refuse_training_on_held_out(source: ListedSource, files: _TrainedFiles) -> None:
    for spec, file in _parts_of(source):
        assert file.subset
        held_out = file._replace(subset=file.subset._replace(is_held_out=True))
        for other in files.sharing(_Part(spec, held_out)):
            raise ConfigError(
                f"The source {other.spec.name!r} would train on what holdout={spec.holdout:g} of {spec.name!r} "
                f"keeps for evaluation, in {redact(file.path)}. Give both the same holdout and split. {_IF_MEANT}"
            )


def _repeats_training(source: ListedSource, trained: Sequence[ListedSource]) -> bool:
    """Whether a source reads just what one source of training does, or what all do together."""
    extents = [_extent_of(each) for each in trained]
    return _extent_of(source) in (*extents, set().union(*extents))


def _is_a_set_of_training_files(source: ListedSource) -> bool:
    """Whether an entry of `eval_sets` picks files that are called training data, to see the loss on them."""
    is_entry = source.spec.key.startswith("eval_sets.")
    return is_entry and all("train" in file_name(file.path) for file in source.listing.files)


def _extent_of(source: ListedSource) -> set[tuple[object, ...]]:
    extent: set[tuple[object, ...]] = set()
    for part in _parts_of(source):
        records = (part.file.first, part.file.records) if part.file.sliced else None
        extent.add((_place_of(part), records, part.file.subset))
    return extent


def _parts_of(source: ListedSource) -> list[_Part]:
    spec = source.spec
    if not spec.megatron:
        return [_Part(spec, file) for file in source.listing.files if not file.left_out]
    if spec.megatron.split:  # It gives training and evaluation different documents.
        return []
    prefixes = [prefix for part in spec.megatron.parts if part.weight for prefix in part.prefixes]
    return [_Part(spec, FileInfo(prefix, size=0)) for prefix in prefixes]


def _place_of(part: _Part) -> str:
    """Returns the same string for every spelling of a file's path."""
    if part.spec.dataset is not None:
        return f"object {id(part.spec.dataset)}"
    if is_remote(part.file.path):
        return part.file.path.replace("gcs://", "gs://", 1)
    return os.path.realpath(local_path(part.file.path))
