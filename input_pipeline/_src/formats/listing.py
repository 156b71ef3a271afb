"""Describes a source's files. One reader does this, and the other hosts get its result."""

import os
from typing import NamedTuple

from ..base import DataError, Json, log, order, redact
from ..config import SourceSpec
from ..storage import Storage, is_remote, refuse_lfs_pointer, without_query
from . import hub, matching, tfds
from .data_file import FileInfo, IndexedFile, ReadOptions
from .prepared import Manifest, manifest_of
from .records import STORED
from .registry import FORMATS, infer_format

_FEW_FILES = 256
_MOST_CALLS = 512
_SAMPLED_FILES = 2
_PROBED_FILES, _PROBE_BYTES = 32, 32 << 10
_LFS_POINTER_BYTES = range(120, 150)
_MAY_HOLD_NOTHING = {"arrayrecord": 128 << 10}  # the largest file with no records, where it is over 4 KiB


class Listing(NamedTuple):
    format: str
    files: list[FileInfo]
    revision: str = ""  # of a Hub data set
    manifest: Manifest | None = None  # of prepared data
    sample: str = ""  # a fingerprint of how a few files begin, since names and sizes may be alike; "" if not taken
    with_excluded: "Listing | None" = None  # the same with the files that were left out, if the first release read any

    @classmethod
    def from_json(cls, value: Json) -> "Listing":
        format, files, revision, manifest, sample, with_excluded = value
        files = [FileInfo(*file) for file in files]
        return cls(format, files, revision, manifest, sample, with_excluded and cls.from_json(with_excluded))

    @property
    def is_token_file(self) -> bool:
        """Whether the files hold one long stretch of ids. Prepared data holds documents, as its text did."""
        return FORMATS[self.format].ids_only and self.manifest is None

    def fingerprint(self) -> str:
        """Stays the same when the files move to another folder or bucket."""
        paths = [without_query(file.path) for file in self.files]
        folder = len(os.path.commonprefix(paths).rpartition("/")[0])
        return order.fingerprint(
            [(p[folder:], f.size, f.sliced and [f.first, f.records]) for p, f in zip(paths, self.files, strict=True)]
        )

    def probe(self, storage: Storage) -> str:
        """A fingerprint of the starts, middles and ends of some local files, by which readers compare their copies."""
        files = [] if self.format == "dataset" else self.files[:: -(-len(self.files) // _PROBED_FILES)]
        if any(is_remote(file.path) for file in files):
            return ""
        ranges = [
            (file.path, start, min(file.size, start + _PROBE_BYTES))
            for file in files
            for start in (max(file.size - _PROBE_BYTES, 0) * i // 2 for i in range(3))
        ]
        return order.fingerprint(storage.pools.requests.map(lambda each: storage.read(*each).hex(), ranges))


def list_source(spec: SourceSpec, options: ReadOptions, count: bool, revision: str) -> Listing:
    """With `count`, opens every file of a format that knows how many records it has."""
    listing = _find(spec, options.storage, revision)
    format, requests = FORMATS[listing.format], options.storage.pools.requests
    for file in listing.files:
        if not file.size and spec.dataset is None and not file.excluded:
            if not format.may_be_empty:
                raise DataError(f"{file.path} is empty: it has 0 bytes. Copy it again, or leave it out of {spec.key}.")
            log.warning("%s is empty.", redact(file.path))

    def describe(file: FileInfo) -> FileInfo:
        file = file._replace(generation=options.storage.generations.get(file.path, ""))
        if file.size in _LFS_POINTER_BYTES:
            refuse_lfs_pointer(file.path, options.storage.read(file.path, 0, file.size))
        described = format.describe(file, options, len(listing.files) <= _FEW_FILES)
        if file.sliced:
            return described._replace(load=max(1, described.load * file.load // file.size), records=file.records)
        if count and described.records < 0 and (records := format(described, options).count()) is not None:
            return described._replace(records=records)
        return described

    def sampled(files: list[FileInfo]) -> Listing:
        if not (spec.weight.at(0) if spec.weight else spec.repetitions):
            return listing._replace(files=files)  # A source that is not needed yet is not read.
        heads = requests.map(lambda file: format(file, options).head(), files[:: -(-len(files) // _SAMPLED_FILES)])
        return listing._replace(files=files, sample=order.fingerprint(heads)[:8])

    files = [file for file in listing.files if file.size or spec.dataset is not None]
    each = len(files) // _MOST_CALLS + 1  # Most files need no request, and a call of the pool costs more than they do.
    parts = requests.map(lambda at: list(map(describe, files[at : at + each])), range(0, len(files), each))
    files = [file for part in parts for file in part]
    kept = [file for file in files if not file.excluded]
    if not any(_has_records(file, listing.format, options) for file in kept):
        raise DataError(f"The source {spec.name!r} has no records. Remove it, or point {spec.key} at other files.")
    return sampled(kept)._replace(with_excluded=sampled(files) if len(kept) < len(files) else None)


def _has_records(file: FileInfo, name: str, options: ReadOptions) -> bool:
    if file.records >= 0:
        return file.records > 0
    if file.size > _MAY_HOLD_NOTHING.get(name, 4096):
        return True
    opened = FORMATS[name](file, options)
    if isinstance(opened, IndexedFile):
        return opened.count() > 0
    blocks = opened.scan(0, 1, 1 << 16, None, 0) if file.sequential_parts else [opened.block(0, 1)]
    return any(
        not isinstance(item, bytes) or item.strip()
        for block in blocks
        if (blanks := opened.blanks(block)) is None or not blanks.all()
        for item in block.columns.get(STORED, block.numbers)
    )


def _find(spec: SourceSpec, storage: Storage, revision: str) -> Listing:
    if spec.dataset is not None:
        return Listing("dataset", [FileInfo(f"the grain.MapDataset of {spec.name}", 0)])
    if spec.dataset_type == "tfds":
        return Listing(*tfds.find(spec, storage))
    if spec.dataset_type == "hf":
        sizes, revision = hub.find(spec, storage, revision)
    else:
        sizes = matching.match(spec, storage)
    name = spec.format or infer_format(list(sizes), spec.key)
    manifest = manifest_of(list(sizes), storage) if name == "mmap" else None
    # In the Hub's cache, files that are equal by chance are links to one.
    excluded = matching.to_leave_out(list(sizes), name, spec) if spec.dataset_type != "hf" else set()
    return Listing(
        name, [FileInfo(path, size, excluded=path in excluded) for path, size in sizes.items()], revision, manifest
    )
