"""Chooses how a source's files are entered. That shapes its order, so a state keeps the choice.

- `DIRECT`: wherever its format allows.
- `UNPACKED`: through indexed copies on the scratch disk. It is for a few files that can be read
  only from their starts, which would not mix, and whose hold-out would be their first records.
- `WHOLE_FILES`: only at the starts of its Parquet files. It is for a mixture of so many files that
  it would take long to read every footer before the first batch.
"""

import os
import re
import time
from collections.abc import Sequence

from ..base import ConfigError
from ..config import DataSettings, SourceSpec
from ..formats import FORMATS, WAYS_AROUND, WHOLE, FileInfo, KnownFiles, ReadOptions, UnpackedFile
from ..storage import is_remote
from .layout import INFLATED_BYTES_PER_TOKEN
from .listing import DIRECT, FEW_FILES, Listing, list_source

UNPACKED = "unpacked"
WHOLE_FILES = "whole_files"

_ENOUGH_ENTRIES = 8  # A source with so many files or row groups mixes as it is.
_MOST_SHARE_OF_AN_ENTRY = 0.25  # of the source's bytes, in any one file or row group
_BUFFERED_BYTES = 256 << 10  # However well so few are compressed, one shuffle buffer has them all.
MOST_UNPACKED_BYTES = 4 * 10**9  # of one source, as stored
_MOST_FOOTERS = 1024  # of all sources together
_LEAST_WHOLE_FILES = 16  # With fewer, a source needs its row groups in order to mix.


def list_with_access(
    spec: SourceSpec,
    settings: DataSettings,
    options: ReadOptions,
    access: str | None,
    count: bool,
    revision: str,
    known: Sequence[KnownFiles],
) -> Listing:
    """Lists a source, and unpacks it if need be. The last arguments go to `list_source`.

    `access` is that of a saved state, or None for a source that starts anew.
    """
    most_files = _most_files_to_open(spec, settings, access)
    listing = list_source(spec, options, count, revision, known, most_files)
    if spec.preset.describes_own_files:
        return listing
    access = access or _access_for(spec, settings, listing, most_files)
    earlier = listing.earlier and _with_access(listing.earlier, access, options)
    return _with_access(listing, access, options)._replace(earlier=earlier)


def _most_files_to_open(spec: SourceSpec, settings: DataSettings, access: str | None) -> int:
    """Returns up to how many files the listing of this source may make a request for each."""
    if access == WHOLE_FILES:
        return 0
    if access or spec.slice:  # A slice goes by records where they are counted.
        return FEW_FILES
    fair_share = _MOST_FOOTERS // len(settings.sources)
    return min(FEW_FILES, max(_LEAST_WHOLE_FILES - 1, fair_share))


def _access_for(spec: SourceSpec, settings: DataSettings, listing: Listing, most_files: int) -> str:
    files = listing.files
    if listing.format == "parquet" and most_files < len(files) <= FEW_FILES:
        return WHOLE_FILES
    sequential_bytes = sum(file.size for file in files if file.sequential_parts)
    if spec.data_shuffle == "stream" or not sequential_bytes or _has_enough_entries(files):
        return DIRECT
    needs_mixing = bool(settings.shuffle) or spec.has_fraction
    if not spec.holdout and not (needs_mixing and sequential_bytes > _BUFFERED_BYTES):
        return DIRECT
    if sequential_bytes > MOST_UNPACKED_BYTES and settings.storage.limits_unpacking:
        raise ConfigError(
            f"The source {spec.name!r} has {sequential_bytes / 1e9:.1f} GB that can be entered in "
            "too few places, so its batches and its hold-out would not be fair samples. "
            f"That is over the {MOST_UNPACKED_BYTES / 1e9:g} GB that a reader unpacks by itself. "
            f"{WAYS_AROUND}"
        )
    return UNPACKED


def _has_enough_entries(files: Sequence[FileInfo]) -> bool:
    """Whether there are many places at which to start reading, spread over all the data."""
    entries = sum(max(file.sequential_parts, 1) for file in files)
    largest = max(file.size / file.sequential_parts for file in files if file.sequential_parts)
    total_bytes = sum(file.size for file in files)
    return entries >= _ENOUGH_ENTRIES and largest <= _MOST_SHARE_OF_AN_ENTRY * total_bytes


def _with_access(listing: Listing, access: str, options: ReadOptions) -> Listing:
    files = listing.files
    if access == UNPACKED:
        pool = options.storage.pools.requests
        files = pool.map(lambda file: _unpacked(file, listing.format, options), files)
    return listing._replace(files=files, access=access)


def _unpacked(file: FileInfo, format: str, options: ReadOptions) -> FileInfo:
    """Unpacks a file that is sequential, and describes its copy."""
    if not file.sequential_parts:
        return file
    file = file._replace(packed=file, sequential_parts=0, version=_version_of(file))
    if not file.version:  # Any earlier copy may be stale.
        file = file._replace(copied_since=time.time())
    copy = UnpackedFile(file, options, FORMATS[format])
    # A block should have as many inflated bytes as one of the file itself.
    data_bytes = copy.inflated_bytes * FORMATS[format].bytes_per_token // INFLATED_BYTES_PER_TOKEN
    if file.subset:
        data_bytes = data_bytes * file.subset._replace(start=0, stop=WHOLE).size(WHOLE) // WHOLE
    file = file._replace(data_bytes=max(data_bytes, 1))
    if file.sliced:  # TFDS has counted its records.
        return file
    if copy.has_blanks:  # Its count would promise too many rows.
        return file._replace(records=-1, kept=-1)
    return file._replace(records=copy.count(), kept=copy.count_kept())


def _version_of(file: FileInfo) -> str:
    """Returns what changes when a file is written again, or "" if its storage does not tell."""
    if not is_remote(file.path):
        status = os.stat(file.path)
        return f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    if file.generation:
        return file.generation
    if re.match(r"hf://.*@[0-9a-f]{40}/", file.path):
        return "the commit in its path"
    return ""


def unpack_here(listing: Listing, options: ReadOptions) -> None:
    """Makes this host's copies of the files that another has listed and unpacked."""
    copies = [
        UnpackedFile(file, options, FORMATS[listing.format])
        for file in listing.files
        if file.packed
    ]
    options.storage.pools.requests.map(UnpackedFile.count, copies)
