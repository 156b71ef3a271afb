"""Tells lists of files apart, cuts them, and finds an earlier one within a later one."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, offsets_of, order
from ..config import SourceSpec
from ..storage import Storage, file_name, is_remote, without_query
from .data_file import FileInfo
from .subsets import WHOLE, Subset

_MOST_HASHED_FILES = 2_000_000  # over all guesses
_WHOLE_FILE = Subset(start=0, stop=WHOLE, holdout=0, is_held_out=False, rounding_offset=0)


class KnownFiles(NamedTuple):
    """All that a state holds of a source's files."""

    fingerprint: str
    files: int
    bytes: int
    # If they may be another source's, only new files that are neighbours are looked for.
    is_own: bool = True


def fingerprint_of(files: Sequence[FileInfo]) -> str:
    """Hashes the files' names, sizes and slices. A move to another folder does not change it."""
    paths = [without_query(file.path) for file in files]
    common_folder = os.path.commonprefix(paths).rpartition("/")[0]
    entries = []
    for path, file in zip(paths, files, strict=True):
        records = file.sliced and [file.first, file.records]
        entries.append((path.removeprefix(common_folder), file.size, records))
    return order.fingerprint(entries)


def with_version(file: FileInfo, storage: Storage) -> FileInfo:
    """Adds the generation and the checksum that the listing of an object on GCS gave."""
    generation = storage.generations.get(file.path, "")
    return file._replace(generation=generation, crc32c=storage.checksums.get(file.path, ""))


def checksums_of(files: Sequence[FileInfo]) -> str:
    """Returns a short fingerprint of the files' checksums, or "" if any file has none."""
    checksums = [file.crc32c for file in files]
    if not all(checksums):
        return ""
    return order.fingerprint(checksums)[:12]


def files_known(files: list[FileInfo], known: KnownFiles) -> list[FileInfo] | None:
    """Finds the files that a state knows, among those of a source that has grown.

    A state has no names. So this guesses which files are new, and the fingerprint says if a guess
    is right. It returns None if none is.
    """
    if len(files) <= known.files:
        return None
    sizes = np.array([file.size for file in files])
    new_bytes = int(sizes.sum()) - known.bytes
    most_guesses = 3 + _MOST_HASHED_FILES // max(len(files), 40)
    for guess in itertools.islice(_guesses(files, known, new_bytes), most_guesses):
        if sizes[list(guess)].sum() != new_bytes:
            continue
        new = set(guess)
        rest = [file for index, file in enumerate(files) if index not in new]
        if fingerprint_of(rest) == known.fingerprint:
            return rest
    return None


def _guesses(files: list[FileInfo], known: KnownFiles, new_bytes: int) -> Iterator[Sequence[int]]:
    """Yields the indices of files that may be the new ones, with the likeliest first.

    Those are the last by name, the youngest, any that follow one another, and then any at all.
    """
    count = len(files) - known.files
    yield range(known.files, len(files))
    if known.is_own:
        by_age = np.argsort([_written_at(file) for file in files], kind="stable")
        yield by_age[known.files :].tolist()
    offsets = offsets_of(np.array([file.size for file in files]))
    run_bytes = offsets[count:] - offsets[:-count]
    for first in np.flatnonzero(run_bytes == new_bytes).tolist():
        yield range(first, first + count)
    if known.is_own:
        yield from itertools.combinations(range(len(files)), count)


def _written_at(file: FileInfo) -> int:
    """Returns a time that sorts files by age. Of remote storage, only GCS lists one."""
    if is_remote(file.path):
        return int(file.generation or 0)
    return os.stat(file.path).st_mtime_ns


def with_subsets(files: list[FileInfo], spec: SourceSpec, by_bytes: bool) -> list[FileInfo]:
    """Returns the files in the source's slice, each with its subset.

    A slice goes by records where all are counted, unless `by_bytes`.
    """
    if by_bytes or any(file.records < 0 for file in files):
        sizes = [file.data_bytes for file in files]
    else:
        sizes = [file.records for file in files]
    total = sum(sizes)
    slice_start, slice_stop = spec.slice or (0, 1)
    chosen = []
    before = 0
    for file, size in zip(files, sizes, strict=True):
        subset = Subset(
            start=_share_of_file(slice_start * total - before, size),
            stop=_share_of_file(slice_stop * total - before, size),
            holdout=round(spec.holdout * WHOLE),
            is_held_out=spec.is_held_out,
            rounding_offset=_rounding_offset(file, spec),
        )
        before += size
        if subset.stop - subset.start == WHOLE and not spec.holdout:
            chosen.append(file)
        elif subset.start < subset.stop:
            data_bytes = max(1, file.data_bytes * subset.size(WHOLE) // WHOLE)
            chosen.append(file._replace(data_bytes=data_bytes, subset=subset))
    if not chosen:
        raise ConfigError(f"The slice of {spec.key} holds no record. Widen it.")
    return chosen


def _share_of_file(position: Any, size: int) -> int:
    """Converts a position, which may be a fraction or lie outside the file, to a share of it.

    >>> [_share_of_file(position, 3) for position in (-1, 1, 4)]
    [0, 333333334, 1000000000]
    """
    share, rest = divmod(position * WHOLE, max(size, 1))
    if rest:
        share += 1
    return min(max(share, 0), WHOLE)


def _rounding_offset(file: FileInfo, spec: SourceSpec) -> int:
    """Derives an offset from the file alone. A `MapDataset` has no name of its own."""
    name = file_name(file.path) if spec.dataset is None else ""
    return order.seed_of(name, file.size) % WHOLE


def overlaps(one: FileInfo, other: FileInfo) -> bool:
    """Tells whether two sources share records of one file."""
    if one.sliced and other.sliced:
        shared_stop = min(one.first + one.records, other.first + other.records)
        if max(one.first, other.first) >= shared_stop:
            return False
    first = one.subset or _WHOLE_FILE
    second = other.subset or _WHOLE_FILE
    # Which records a file holds out depends on where it can be entered.
    are_cut_alike = _entries_of(one) == _entries_of(other)
    are_complements = are_cut_alike and first._replace(is_held_out=not first.is_held_out) == second
    return max(first.start, second.start) < min(first.stop, second.stop) and not are_complements


def _entries_of(file: FileInfo) -> tuple[bool, int]:
    return bool(file.packed), file.sequential_parts
