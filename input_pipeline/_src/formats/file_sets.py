"""Tells lists of files apart, cuts them, and finds an earlier one within a later one."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, offsets_of, order
from ..config import SourceSpec
from ..storage import Storage, file_name, is_remote, without_query
from .data_file import FileInfo
from .subsets import WHOLE, Subset

_MOST_HASHED_FILES = 2_000_000  # over all guesses


class KnownFiles(NamedTuple):
    """All that a state holds of a source's files."""

    fingerprint: str
    files: int
    bytes: int
    is_own: bool = (
        True  # If they may be another source's, only new files that are neighbours are looked for.
    )


def fingerprint_of(files: Sequence[FileInfo]) -> str:
    """Stays the same when the files move to another folder or bucket."""
    paths = [without_query(file.path) for file in files]
    folder = len(os.path.commonprefix(paths).rpartition("/")[0])
    return order.fingerprint(
        [
            (p[folder:], f.size, f.sliced and [f.first, f.records])
            for p, f in zip(paths, files, strict=True)
        ]
    )


def with_version(file: FileInfo, storage: Storage) -> FileInfo:
    """Adds the generation and the checksum that the listing of an object on GCS gave."""
    generation = storage.generations.get(file.path, "")
    return file._replace(generation=generation, crc32c=storage.checksums.get(file.path, ""))


def checksums_of(files: Sequence[FileInfo]) -> str:
    """A short fingerprint of the files' checksums, or "" if any file has none."""
    checksums = [file.crc32c for file in files]
    return order.fingerprint(checksums)[:12] if all(checksums) else ""


def files_known(files: list[FileInfo], known: KnownFiles) -> list[FileInfo] | None:
    """A state has no names, so this guesses which files are new, and the fingerprint says if the guess is right."""
    if (new := len(files) - known.files) <= 0:
        return None
    sizes = np.array([file.size for file in files])
    surplus, sums = int(sizes.sum()) - known.bytes, offsets_of(sizes)

    def guesses() -> Iterator[Sequence[int]]:
        """The last by name, the youngest, any that follow one another, and at last any at all."""
        yield range(known.files, len(files))
        if known.is_own:
            yield np.argsort([_written_at(file) for file in files], kind="stable")[
                known.files :
            ].tolist()
        yield from (
            range(at, at + new)
            for at in np.flatnonzero(sums[new:] - sums[:-new] == surplus).tolist()
        )
        if known.is_own:
            yield from itertools.combinations(range(len(files)), new)

    for guess in itertools.islice(guesses(), 3 + _MOST_HASHED_FILES // max(len(files), 40)):
        if sizes[list(guess)].sum() == surplus:
            added = set(guess)
            if (
                fingerprint_of(rest := [file for i, file in enumerate(files) if i not in added])
                == known.fingerprint
            ):
                return rest
    return None


def _written_at(file: FileInfo) -> int:
    """On GCS, a generation is a time. Other remote storage tells none in its listings."""
    return int(file.generation or 0) if is_remote(file.path) else os.stat(file.path).st_mtime_ns


def with_subsets(files: list[FileInfo], spec: SourceSpec, by_bytes: bool) -> list[FileInfo]:
    """The files in the source's slice, each with its portion. A slice goes by records where all are counted."""
    by_bytes |= any(file.records < 0 for file in files)
    weights = [file.data_bytes if by_bytes else file.records for file in files]
    total, before, chosen = sum(weights), 0, []
    for file, weight in zip(files, weights, strict=True):
        start, stop = (
            min(max(-((before - share * total) * WHOLE // max(weight, 1)), 0), WHOLE)
            for share in spec.slice or (0, 1)
        )
        before += weight
        rounding_offset = (
            order.seed_of("" if spec.dataset is not None else file_name(file.path), file.size)
            % WHOLE
        )
        subset = Subset(start, stop, round(spec.holdout * WHOLE), spec.is_held_out, rounding_offset)
        if start < stop:
            is_whole = stop - start == WHOLE and not spec.holdout
            load = max(1, file.data_bytes * subset.size(WHOLE) // WHOLE)
            chosen.append(file if is_whole else file._replace(data_bytes=load, subset=subset))
    if not chosen:
        raise ConfigError(f"The slice of {spec.key} holds no record. Widen it.")
    return chosen


def overlaps(one: FileInfo, other: FileInfo) -> bool:
    """Whether two sources share records of one file."""
    if (
        one.sliced
        and other.sliced
        and max(one.first, other.first) >= min(f.first + f.records for f in (one, other))
    ):
        return False
    a, b = (file.subset or Subset(0, WHOLE, 0, False, 0) for file in (one, other))
    are_complements = a._replace(is_held_out=not a.is_held_out) == b
    return max(a.start, b.start) < min(a.stop, b.stop) and not are_complements
