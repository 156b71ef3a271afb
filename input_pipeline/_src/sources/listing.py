"""Describes a source's files. One reader does this, and the other hosts get its result."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..base import ConfigError, DataError, Json, PipelineError, log, order, redact
from ..config import FileOptions, SourceSpec
from ..formats import (
    FORMATS,
    STORED,
    Block,
    FileInfo,
    IndexedFile,
    KnownFiles,
    ReadOptions,
    RecordBatch,
    Subset,
    checksums_of,
    files_known,
    fingerprint_of,
    infer_format,
    mmap_npy,
    olmo,
    with_subsets,
    with_version,
)
from ..storage import Storage, is_remote, refuse_lfs_pointer
from . import hub, matching, tfds
from .prepared import Manifest, manifest_of

_FEW_FILES = 256
_MOST_CALLS = 512
_SAMPLED_FILES = 2
_SAMPLE_BYTES = 256 << 10
_PROBED_FILES, _PROBE_BYTES = 32, 32 << 10
_LFS_POINTER_BYTES = range(120, 150)
_MAY_HOLD_NOTHING = {
    "arrayrecord": 128 << 10
}  # the largest file with no records, where it is over 4 KiB


class Listing(NamedTuple):
    format: str
    files: list[FileInfo]
    revision: str = ""  # of a Hub data set; or the rows that Megatron's order is made for
    manifest: Manifest | None = None  # of prepared data
    sample: str = ""  # a fingerprint of how a few files begin, since names and sizes may be alike; "" if not taken
    with_left_out: "Sequence[Listing]" = ()  # the same with files that are not data, which a state may have
    earlier: "Listing | None" = None  # the files that a state knows, if more have appeared since

    @classmethod
    def from_json(cls, value: Json) -> "Listing":
        format, files, revision, manifest, sample, with_left_out, earlier = value
        files = [FileInfo(*file) for file in files]
        files = [
            file._replace(subset=Subset(*file.subset)) if file.subset else file for file in files
        ]
        files = [
            _with_options(file, FileOptions(*file.file_options)) if file.file_options else file
            for file in files
        ]
        with_left_out = [cls.from_json(each) for each in with_left_out]
        return cls(
            format,
            files,
            revision,
            manifest,
            sample,
            with_left_out,
            earlier and cls.from_json(earlier),
        )

    def record_counts(self, row_length: int) -> list[int]:
        """How many the source reads in each file, or -1 if they are not counted."""
        if self.format == "npy":
            return [-(-file.kept // row_length) if file.records >= 0 else -1 for file in self.files]
        return [file.kept if file.subset else file.records for file in self.files]

    @property
    def is_token_file(self) -> bool:
        """Whether the files hold one long stretch of ids. Prepared data holds documents, as its text did."""
        return FORMATS[self.format].ids_only and self.manifest is None

    def fingerprint(self) -> str:
        return fingerprint_of(self.files)

    def checksums(self) -> str:
        """A fingerprint of the checksums that the store gives, or "" if any file has none."""
        return checksums_of(self.files)

    def probe(self, storage: Storage) -> str:
        """A fingerprint of the starts, middles and ends of some local files, by which readers compare their copies."""
        files = (
            []
            if FORMATS[self.format].is_virtual
            else self.files[:: -(-len(self.files) // _PROBED_FILES)]
        )
        if any(is_remote(file.path) for file in files):
            return ""
        ranges = [
            (file.path, start, min(file.size, start + _PROBE_BYTES))
            for file in files
            for start in (max(file.size - _PROBE_BYTES, 0) * i // 2 for i in range(3))
        ]
        return order.fingerprint(
            storage.pools.requests.map(lambda each: storage.read(*each).hex(), ranges)
        )


def list_source(
    spec: SourceSpec,
    options: ReadOptions,
    count: bool,
    revision: str,
    known: Sequence[KnownFiles] = (),
) -> Listing:
    """Finds and describes the files of a source.

    With `count`, it opens every file of a format that knows how many records it has.
    `known` are sets of files that a state has. One that is among these files becomes `earlier`.
    """
    if spec.megatron:
        file, planned = mmap_npy.describe(spec, options, revision)
        return Listing(
            "mmap_npy",
            [file],
            str(planned),
            sample=order.fingerprint(mmap_npy.MmapNpy(file, options).head())[:8],
        )
    found = _find(spec, options, revision)
    listing = _with_variants(found, spec, options, count)
    for known_files in known:
        earlier = files_known(listing.files, known_files)
        if earlier:
            # How a file is described may depend on how many there are.
            added = {file.path for file in listing.files} - {file.path for file in earlier}
            rest = found._replace(files=[file for file in found.files if file.path not in added])
            return listing._replace(earlier=_described(rest, spec, options, count))
    return listing


def _with_variants(found: Listing, spec: SourceSpec, options: ReadOptions, count: bool) -> Listing:
    """Describes the files that are data, and fills in `with_left_out`."""
    listing = _described(found, spec, options, count)
    variants = []
    for reasons in _sets_of_reasons(found.files):
        # A run could not have begun with files that cannot even be described.
        with contextlib.suppress(PipelineError):
            variants.append(_described(found, spec, options, count, reasons))
    return listing._replace(with_left_out=variants)


def _sets_of_reasons(files: list[FileInfo]) -> Iterator[tuple[str, ...]]:
    reasons = sorted({file.left_out for file in files if file.left_out})
    for size in range(1, len(reasons) + 1):
        yield from itertools.combinations(reasons, size)


def _described(
    listing: Listing,
    spec: SourceSpec,
    options: ReadOptions,
    count: bool,
    reasons: Sequence[str] = (),
) -> Listing:
    """Fills in what is known of each file. Those that are left out for one of `reasons` stay."""
    count |= spec.slice is not None and len(listing.files) <= _FEW_FILES
    format, requests = FORMATS[listing.format], options.storage.pools.requests
    for file in listing.files:
        if not file.size and spec.dataset is None and not file.left_out:
            if (
                not format.may_be_empty or file.compression
            ):  # Even nothing takes some bytes to compress.
                raise DataError(
                    f"{file.path} is empty: it has 0 bytes. Copy it again, or leave it out of {spec.key}."
                )
            log.warning("%s is empty.", redact(file.path))

    def describe(file: FileInfo) -> FileInfo:
        file = with_version(file, options.storage)
        if file.size in _LFS_POINTER_BYTES:
            refuse_lfs_pointer(file.path, options.storage.read(file.path, 0, file.size))
        described = format.describe(file, options, len(listing.files) <= _FEW_FILES)
        if file.sliced:
            return described._replace(
                data_bytes=max(1, described.data_bytes * file.data_bytes // file.size),
                records=file.records,
            )
        if (
            count
            and described.records < 0
            and (records := format(described, options).count()) is not None
        ):
            return described._replace(records=records)
        return described

    def count_kept(file: FileInfo) -> FileInfo:
        return file._replace(kept=format(file, options).count_kept()) if file.records >= 0 else file

    def sampled(files: list[FileInfo]) -> Listing:
        if not (spec.weight.at(0) if spec.weight else spec.repetitions):
            return listing._replace(files=files)  # A source that is not needed yet is not read.
        heads = requests.map(
            lambda file: format(file, options).head(), files[:: -(-len(files) // _SAMPLED_FILES)]
        )
        return listing._replace(files=files, sample=order.fingerprint(heads)[:8])

    files = [file for file in listing.files if file.size or spec.dataset is not None]
    files = [file for file in files if not file.left_out or file.left_out in reasons]
    files = _for_each(describe, files, options.storage)
    kept = [file for file in files if not file.left_out]
    if not any(_has_records(file, listing.format, options) for file in kept):
        raise DataError(
            f"The source {spec.name!r} has no records. Remove it, or point {spec.key} at other files."
        )
    if spec.slice or spec.holdout:
        return sampled(
            _for_each(
                count_kept, with_subsets(files, spec, listing.format == "npy"), options.storage
            )
        )
    if listing.format == "npy":
        files = _for_each(count_kept, files, options.storage)
    return sampled(files)


def _for_each(
    function: Callable[[FileInfo], FileInfo], files: list[FileInfo], storage: Storage
) -> list[FileInfo]:
    each = (
        len(files) // _MOST_CALLS + 1
    )  # Most files need no request, and a call of the pool costs more than they do.
    parts = storage.pools.requests.map(
        lambda at: list(map(function, files[at : at + each])), range(0, len(files), each)
    )
    return [file for part in parts for file in part]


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


def first_records(listing: Listing, options: ReadOptions) -> RecordBatch:
    """The first block of the first file, unfiltered and with every column."""
    file = listing.files[0]._replace(subset=None)
    opened = FORMATS[listing.format](
        file, options._replace(filters=(), columns=options.columns._replace(names=None))
    )
    if file.sequential_parts:
        block = next(opened.scan(0, 1, _SAMPLE_BYTES, None, 0), Block((), {STORED: []}))
    else:
        block = opened.block(0, max(1, file.data_bytes // _SAMPLE_BYTES))
    return RecordBatch.of_file(0, block.numbers, block.columns)


def _find(spec: SourceSpec, options: ReadOptions, revision: str) -> Listing:
    """The source's format and files, which are not described yet."""
    storage = options.storage
    card_options = FileOptions()
    if spec.olmo:
        found = Listing("olmo", olmo.find(spec, options))
    elif spec.dataset is not None:
        found = Listing("dataset", [FileInfo(f"the grain.MapDataset of {spec.name}", 0)])
    elif spec.dataset_type == "tfds":
        found = Listing(*tfds.find(spec, storage))
    elif spec.dataset_type == "hf":
        sizes, revision, card_options = hub.find(spec, storage, revision)
        found = _of_files(sizes, spec, storage, revision)
    else:
        found = _of_files(matching.match(spec, storage), spec, storage, revision)

    file_options = card_options.with_first(_checked(options.file_options, spec.name, found.format))
    if not file_options.given():
        return found
    return found._replace(files=[_with_options(file, file_options) for file in found.files])


def _of_files(sizes: dict[str, int], spec: SourceSpec, storage: Storage, revision: str) -> Listing:
    paths = list(sizes)
    format = spec.format or infer_format(paths, spec.key)
    manifest = manifest_of(paths, storage) if format == "mmap" else None
    reasons = matching.to_leave_out(paths, format, spec)
    files = [FileInfo(path, size, left_out=reasons.get(path, "")) for path, size in sizes.items()]
    return Listing(format, files, revision, manifest)


def _checked(file_options: FileOptions, source: str, format: str) -> FileOptions:
    """A source's own file options, in their one spelling. Refuses one that its format does not read."""
    owner = f"The source {source!r}"
    for name in file_options.given():
        if name not in FORMATS[format].option_names:
            readers = ", ".join(each for each in FORMATS if name in FORMATS[each].option_names)
            raise ConfigError(
                f"{owner} sets {name}, but its format is {format}. Only {readers} read that. Remove it."
            )
    return file_options.checked(owner)


def _with_options(file: FileInfo, file_options: FileOptions) -> FileInfo:
    return file._replace(file_options=file_options)
