"""Finds and describes a source's files. One reader does this, and tells the other hosts."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..base import ConfigError, DataError, Json, PipelineError, log, order, redact
from ..config import FileOptions, SourceSpec
from ..formats import (
    FORMATS,
    STORED,
    Block,
    DataFile,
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
    with_subsets,
    with_version,
)
from ..storage import Storage, is_remote, refuse_lfs_pointer
from . import hub, matching, tfds
from .prepared import Manifest, as_prepared, manifest_of

DIRECT = "direct"  # access.py has the other values of `Listing.access`.
FEW_FILES = 256  # Up to so many, each may cost a request.
_MOST_CALLS = 512  # of the pool of requests, for one pass over the files
_FEW_CALLS = 2
_SAMPLED_FILES = 2  # for `Listing.sample`
_FEW_OPENED_FILES = 16
_FIRST_BLOCK_BYTES = 256 << 10
_PROBED_FILES = 32
_PROBE_BYTES = 32 << 10
_LFS_POINTER_BYTES = range(120, 150)
_LARGEST_EMPTY_FILE = 4096  # A larger file is taken to have records, without a look.
_LARGEST_EMPTY_ARRAYRECORD = 128 << 10
_UNCOUNTED = -1


class Listing(NamedTuple):
    """The files of one source."""

    format: str
    files: list[FileInfo]
    revision: str = ""  # what a state pins, such as the commit of a data set on the Hub
    manifest: Manifest | None = None  # of prepared data
    sample: str = ""  # a fingerprint of how a few files begin, or "" if none was taken
    with_left_out: "Sequence[Listing]" = ()  # with files that are not data, as a state may have it
    earlier: "Listing | None" = None  # the files that a state knows, if more have appeared since
    access: str = DIRECT

    @classmethod
    def from_json(cls, value: Json) -> "Listing":
        """Restores a listing that came from another host, with lists in the place of its tuples."""
        plain = cls(*value)
        return plain._replace(
            files=[_file_from_json(file) for file in plain.files],
            with_left_out=[cls.from_json(each) for each in plain.with_left_out],
            earlier=cls.from_json(plain.earlier) if plain.earlier else None,
        )

    @property
    def is_token_file(self) -> bool:
        """Whether the files hold one long run of ids. Prepared data holds documents instead."""
        return FORMATS[self.format].ids_only and self.manifest is None

    @property
    def is_flat(self) -> bool:
        """Whether the files are arrays of ids with no index of documents, so a record is a row."""
        return self.format == "npy"

    def record_counts(self, row_length: int) -> list[int]:
        """Returns how many records the source reads in each file, or -1 if they are not counted."""
        if self.is_flat:
            return [_rows_of_flat_file(file, row_length) for file in self.files]
        return [file.kept if file.subset else file.records for file in self.files]

    def fingerprint(self) -> str:
        """Returns a fingerprint of the files' relative names and sizes."""
        return fingerprint_of(self.files)

    def checksums(self) -> str:
        """Returns a fingerprint of the checksums that the store gives, or "" if a file has none."""
        return checksums_of(self.files)

    def probe(self, storage: Storage) -> str:
        """Returns a fingerprint of the starts, middles and ends of some files, or "" if remote.

        Readers compare their local copies by it.
        """
        files = []
        if not FORMATS[self.format].is_virtual:
            files = _spread_over(self.files, _PROBED_FILES)
        if any(is_remote(file.path) for file in files):
            return ""
        ranges = []
        for file in files:
            last_start = max(file.size - _PROBE_BYTES, 0)
            for start in (0, last_start // 2, last_start):
                ranges.append((file.path, start, min(file.size, start + _PROBE_BYTES)))
        contents = storage.pools.requests.map(lambda each: storage.read(*each).hex(), ranges)
        return order.fingerprint(contents)


def _file_from_json(value: Json) -> FileInfo:
    file = FileInfo(*value)
    if file.subset:
        file = file._replace(subset=Subset(*file.subset))
    if file.file_options:
        file = file._replace(file_options=FileOptions(*file.file_options))
    if file.packed:
        file = file._replace(packed=_file_from_json(file.packed))
    return file


def _rows_of_flat_file(file: FileInfo, row_length: int) -> int:
    if file.records < 0:
        return _UNCOUNTED
    return (file.kept + row_length - 1) // row_length


def _spread_over(files: list[FileInfo], most: int) -> list[FileInfo]:
    """Picks at most so many files, evenly spaced."""
    return files[:: math.ceil(len(files) / most)]


def list_source(
    spec: SourceSpec,
    options: ReadOptions,
    count: bool,
    revision: str,
    known: Sequence[KnownFiles] = (),
    most_files_to_open: int = FEW_FILES,
) -> Listing:
    """Finds and describes the files of a source.

    With `count`, it opens every file of a format that knows how many records it has.
    `known` are sets of files that a state has. One that is among these files becomes `earlier`.
    """
    found = _find(spec, options, revision)
    if spec.preset.describes_own_files:
        return found
    describer = _Describer(spec, options, count, most_files_to_open)
    listing = describer.describe(found)
    listing = listing._replace(with_left_out=list(_with_left_out_files(found, describer)))
    for known_files in known:
        earlier = files_known(listing.files, known_files)
        if earlier:
            # They are described anew, since a description may depend on how many files there are.
            added = {file.path for file in listing.files} - {file.path for file in earlier}
            rest = found._replace(files=[file for file in found.files if file.path not in added])
            return listing._replace(earlier=describer.describe(rest))
    return listing


def first_records(listing: Listing, options: ReadOptions) -> RecordBatch:
    """Reads the first block of the first file, unfiltered and with every column."""
    first = listing.files[0]
    file = (first.packed or first)._replace(subset=None)
    options = options._replace(filters=(), columns=options.columns._replace(names=None))
    opened = FORMATS[listing.format](file, options)
    if file.sequential_parts:
        block = next(opened.scan(0, 1, _FIRST_BLOCK_BYTES, None, 0), Block((), {STORED: []}))
    else:
        block = opened.block(0, max(1, file.data_bytes // _FIRST_BLOCK_BYTES))
    return RecordBatch.of_file(0, block.numbers, block.columns)


def _find(spec: SourceSpec, options: ReadOptions, revision: str) -> Listing:
    """Returns the source's format, and its files with their names, sizes and file options."""
    storage = options.storage
    own = spec.preset.list_files(spec, options, revision)
    card_options = FileOptions()
    if own:
        found = own
    elif spec.dataset is not None:
        found = Listing("dataset", [FileInfo(f"the grain.MapDataset of {spec.name}", 0)])
    elif spec.dataset_type == "tfds":
        found = Listing(*tfds.find(spec, storage))
    elif spec.dataset_type == "hf":
        sizes, revision, card_options = hub.find(spec, storage, revision)
        found = _listing_of(sizes, spec, storage, revision)
    else:
        found = _listing_of(matching.match(spec, storage), spec, storage, revision)

    own_options = _checked_options(options.file_options, spec.name, found.format)
    file_options = card_options.with_first(own_options)
    if not file_options.given():
        return found
    return found._replace(files=[file._replace(file_options=file_options) for file in found.files])


def _listing_of(
    sizes: dict[str, int], spec: SourceSpec, storage: Storage, revision: str
) -> Listing:
    """Makes a listing of matched paths, in which the files that are not data are marked."""
    paths = list(sizes)
    format = spec.format or infer_format(paths, spec.key)
    manifest = manifest_of(paths, storage) if format == "mmap" else None
    reasons = matching.to_leave_out(paths, format, spec)
    files = [FileInfo(path, size, left_out=reasons.get(path, "")) for path, size in sizes.items()]
    if manifest:
        format, files = as_prepared(manifest, files)
    return Listing(format, files, revision=revision, manifest=manifest)


def _checked_options(file_options: FileOptions, source: str, format: str) -> FileOptions:
    """Returns a source's file options in their one spelling. Its format must read them all."""
    owner = f"The source {source!r}"
    for name in file_options.given():
        if name not in FORMATS[format].option_names:
            readers = ", ".join(each for each in FORMATS if name in FORMATS[each].option_names)
            raise ConfigError(
                f"{owner} sets {name}, but its format is {format}. Only {readers} read that. "
                "Remove it."
            )
    return file_options.checked(owner)


def _with_left_out_files(found: Listing, describer: "_Describer") -> Iterator[Listing]:
    """Gives a listing for each set of the reasons for which files are left out, with those files.

    An older run may have taken such files for data, and its state needs them in its layout.
    """
    reasons = sorted({file.left_out for file in found.files if file.left_out})
    for size in range(1, len(reasons) + 1):
        for kept_reasons in itertools.combinations(reasons, size):
            # A run could not have begun with files that cannot even be described.
            with contextlib.suppress(PipelineError):
                yield describer.describe(found, kept_reasons)


class _Describer(NamedTuple):
    """Fills in what the layout needs to know of the files of one source."""

    spec: SourceSpec
    options: ReadOptions
    counts_records: bool
    most_files_to_open: int

    def describe(self, found: Listing, kept_reasons: Sequence[str] = ()) -> Listing:
        """Describes the files that are data, and those left out for one of `kept_reasons`."""
        spec = self.spec
        file_class = FORMATS[found.format]
        files = [file for file in found.files if not file.left_out or file.left_out in kept_reasons]
        if spec.dataset is None:
            files = self._without_empty_files(files, file_class)
        are_few = len(found.files) <= self.most_files_to_open
        opens_each = are_few or self.counts_records or len(files) > FEW_FILES
        files = self._for_each(
            lambda file: self._describe_file(file, file_class, are_few),
            files,
            calls=_MOST_CALLS if opens_each else _FEW_CALLS,
        )

        data_files = [file for file in files if not file.left_out]
        if not any(self._has_records(file, found.format) for file in data_files):
            raise DataError(
                f"The source {spec.name!r} has no records. Remove it, or point {spec.key} at "
                "other files."
            )
        has_subsets = bool(spec.slice or spec.holdout)
        if has_subsets:
            files = with_subsets(files, spec, found.is_flat)
        if has_subsets or found.is_flat:
            files = self._for_each(lambda file: self._count_kept(file, file_class), files)
        return found._replace(files=files, sample=self._sample(files, file_class))

    def _without_empty_files(
        self, files: list[FileInfo], file_class: type[DataFile]
    ) -> list[FileInfo]:
        """Leaves out the files of 0 bytes, or refuses one that its format cannot have written."""
        for file in files:
            if file.size or file.left_out:
                continue
            # Even nothing takes some bytes to compress.
            if file.compression or not file_class.may_be_empty:
                raise DataError(
                    f"{file.path} is empty: it has 0 bytes. Copy it again, or leave it out of "
                    f"{self.spec.key}."
                )
            log.warning("%s is empty.", redact(file.path))
        return [file for file in files if file.size]

    def _describe_file(self, file: FileInfo, file_class: type[DataFile], are_few: bool) -> FileInfo:
        """Fills in a file's version and data bytes, and its records if they are wanted."""
        storage = self.options.storage
        file = with_version(file, storage)
        if file.size in _LFS_POINTER_BYTES:
            refuse_lfs_pointer(file.path, storage.read(file.path, 0, file.size))
        described = file_class.describe(file, self.options, are_few)
        if file.sliced:  # The source reads the share `file.data_bytes / file.size` of it.
            data_bytes = max(1, described.data_bytes * file.data_bytes // file.size)
            return described._replace(data_bytes=data_bytes, records=file.records)
        wants_count = self.counts_records or (self.spec.slice is not None and are_few)
        if wants_count and described.records < 0:
            records = file_class(described, self.options).count()
            if records is not None:
                return described._replace(records=records)
        return described

    def _count_kept(self, file: FileInfo, file_class: type[DataFile]) -> FileInfo:
        """Fills in how much of a counted file the source reads."""
        if file.records < 0:
            return file
        return file._replace(kept=file_class(file, self.options).count_kept())

    def _has_records(self, file: FileInfo, format: str) -> bool:
        """Tells whether a file has any record that is not blank. Only a small file is read."""
        if file.records >= 0:
            return file.records > 0
        largest_empty = _LARGEST_EMPTY_FILE
        if format == "arrayrecord":
            largest_empty = _LARGEST_EMPTY_ARRAYRECORD
        if file.size > largest_empty:
            return True
        opened = FORMATS[format](file, self.options)
        if isinstance(opened, IndexedFile):
            return opened.count() > 0
        if not file.sequential_parts:
            return _has_content(opened, opened.block(0, 1))
        return any(_has_content(opened, block) for block in opened.scan(0, 1, 1 << 16, None, 0))

    def _sample(self, files: list[FileInfo], file_class: type[DataFile]) -> str:
        """Returns a fingerprint of how a few files begin, since names and sizes may be alike."""
        spec = self.spec
        share_at_start = spec.weight.at(0) if spec.weight else spec.repetitions
        if not share_at_start:  # A source that is not needed yet is not read.
            return ""
        is_in_large_mixture = self.most_files_to_open <= _FEW_OPENED_FILES
        if is_in_large_mixture and checksums_of(files):  # Those say more, and cost no request.
            return ""
        heads = self.options.storage.pools.requests.map(
            lambda file: file_class(file, self.options).head(), _spread_over(files, _SAMPLED_FILES)
        )
        return order.fingerprint(heads)[:8]

    def _for_each(
        self,
        function: Callable[[FileInfo], FileInfo],
        files: list[FileInfo],
        calls: int = _MOST_CALLS,
    ) -> list[FileInfo]:
        """Maps `function` over the files on the pool of requests, several files to a call.

        Most files need no request, and a call of the pool would cost more than they do.
        """
        size = len(files) // calls + 1
        groups = [files[start : start + size] for start in range(0, len(files), size)]
        pool = self.options.storage.pools.requests
        results = pool.map(lambda group: [function(file) for file in group], groups)
        return list(itertools.chain.from_iterable(results))


def _has_content(opened: DataFile, block: Block) -> bool:
    """Tells whether a block has a record that is not blank."""
    blanks = opened.blanks(block)
    if blanks is not None and blanks.all():
        return False
    items = block.columns.get(STORED, block.numbers)
    return any(not isinstance(item, bytes) or item.strip() for item in items)
