"""Shows all of Megatron's samples, in their order, as the records of one file.

The file exists only in the listing, whose `details` name the real .bin files behind it. A record
has the ids of a row, and one more.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...base import ConfigError, DataError, Json, Ragged, log, offsets_of
from ...base.order import fingerprint
from ...formats import (
    FileInfo,
    ReadOptions,
    checksums_of,
    fingerprint_of,
    index_path,
    register_format,
    with_version,
)
from ...formats.data_file import TokenFile
from ...formats.mmap import Megatron
from ...sources import Listing
from ...storage import Storage, find_files, join_path
from .cache import cached_order, checksum_of, stored_blend
from .keys import BlendPart, OrderPlan
from .order import (
    Blend,
    DocumentPiece,
    Epochs,
    SampleOrder,
    documents_of_split,
    normalized,
    rows_of_part,
)

_FORMAT = "mmap_npy"


class _Shard(NamedTuple):
    """The documents from `start` to `stop` of one .bin file."""

    file: FileInfo
    start: int
    stop: int
    tokens: int


class _DataSet(NamedTuple):
    """One part of the blend, with its files."""

    folder: str
    shards: list[_Shard]
    epochs: Epochs

    @classmethod
    def from_json(cls, value: Json) -> "_DataSet":
        """Restores the types that a listing loses on its way to another host."""
        plain = cls(*value)
        shards = [_Shard(*shard) for shard in plain.shards]
        shards = [shard._replace(file=FileInfo(*shard.file)) for shard in shards]
        return cls(folder=plain.folder, shards=shards, epochs=Epochs(*plain.epochs))


def list_samples(plan: OrderPlan, key: str, options: ReadOptions, revision: str) -> Listing:
    """Returns the listing of the one file. Its revision is the rows that the order is made for.

    The order depends on that number, so a state's `revision` overrules the plan's.
    """
    planned = int(revision or plan.rows)
    if planned != plan.rows:
        log.warning(
            "Megatron's order stays the one for the %d rows that this run first planned, though it "
            "plans %d now. The data ends when that order does.",
            planned,
            plan.rows,
        )
    data_sets = []
    weights = []
    all_weights = normalized([part.weight for part in plan.parts]).tolist()
    for part, weight in zip(plan.parts, all_weights, strict=True):
        if not part.weight:
            continue
        rows = rows_of_part(planned, weight) if len(plan.parts) > 1 else planned
        data_sets.append(_describe_data_set(part, rows, plan, key, options))
        weights.append(weight)

    file = _joined_file(data_sets, normalized(weights), planned, plan, key, options.row_length)
    sample = fingerprint(SampleFile(file, options).head())[:8]
    return Listing(_FORMAT, [file], revision=str(planned), sample=sample)


def _joined_file(
    data_sets: list[_DataSet],
    weights: np.ndarray,
    planned: int,
    plan: OrderPlan,
    key: str,
    row_length: int,
) -> FileInfo:
    """Describes the one file, with all that `SampleFile` needs in its `details`."""
    sizes = [data_set.epochs.samples for data_set in data_sets]
    is_blend = len(data_sets) > 1
    rows = sizes[0]
    if is_blend:  # With no planned rows, it ends with the first data set that runs out.
        rows = planned or math.floor(min(sizes / weights))
    files = [shard.file for data_set in data_sets for shard in data_set.shards]
    return FileInfo(
        path=f"Megatron's order of {key}",
        size=sum(file.size for file in files),
        data_bytes=rows * row_length * SampleFile.bytes_per_token,
        records=rows,
        crc32c=checksums_of(files),
        details={
            "data_sets": data_sets,
            "weights": weights.tolist(),
            "seed": plan.seed,
            "blend_folder": plan.blend_folder if is_blend else "",
            "is_training": plan.is_training,
        },
    )


def _describe_data_set(
    part: BlendPart, rows: int, plan: OrderPlan, key: str, options: ReadOptions
) -> _DataSet:
    """Finds a part's files, and counts its epochs: those for `rows`, or with 0 the plan's."""
    row_length = options.row_length
    shards = _shards_of(part, plan, key, options)
    tokens = sum(shard.tokens for shard in shards)
    rows = rows or (tokens - 1) // row_length * plan.epochs
    if not tokens or not rows:
        raise DataError(
            f"{part.prefixes[0]} has too few tokens for a row of {key}. Check mmap_npy_split."
        )
    return _DataSet(folder=part.folder, shards=shards, epochs=Epochs.of(tokens, row_length, rows))


def _shards_of(part: BlendPart, plan: OrderPlan, key: str, options: ReadOptions) -> list[_Shard]:
    """Returns the documents of each file that `mmap_npy_split` gives to this iterator."""
    storage = options.storage
    files = [file for prefix in part.prefixes for file in _files_at(prefix, key, storage)]
    files.sort(key=lambda file: file.path.removesuffix(".bin"))
    opened = [Megatron(file, options) for file in files]
    counts = storage.pools.requests.map(Megatron.count, opened)
    wanted = documents_of_split(sum(counts), plan.split, plan.is_training)
    shards = []
    documents_before = 0
    for file, count in zip(opened, counts, strict=True):
        has_sentences = file.index.sequences != file.index.documents
        if has_sentences and not options.token_files.mmap_split_sentences:
            raise ConfigError(
                f"{index_path(file.file.path)} has several sequences a document. "
                "Set mmap_split_sentences=true."
            )
        start = max(wanted.start - documents_before, 0)
        stop = min(wanted.stop - documents_before, count)
        if start < stop:
            size = int(file.edges(stop - 1, stop)[1] - file.edges(start, start + 1)[0])
            shards.append(_Shard(file.file, start, stop, tokens=size // file.index.dtype.itemsize))
        documents_before += count
    return shards


def _files_at(prefix: str, key: str, storage: Storage) -> list[FileInfo]:
    """Finds `prefix.bin`, or else the .bin files in the folder `prefix`."""
    sizes = find_files(storage, f"{prefix}.bin") or find_files(storage, join_path(prefix, "*.bin"))
    if not sizes:
        raise ConfigError(
            f"{key}: {prefix} is neither the prefix of a .bin and an .idx file, "
            "nor a folder of them."
        )
    lone_indexes = find_files(storage, join_path(prefix, "*.idx")).keys() - map(index_path, sizes)
    if lone_indexes:
        stem = min(lone_indexes).removesuffix(".idx")
        raise DataError(
            f"{stem}.bin is missing, but its .idx file is there. Copy it, or remove both."
        )
    return [with_version(FileInfo(path, size), storage) for path, size in sizes.items()]


class _ByteRange(NamedTuple):
    shard: Megatron
    start: int
    stop: int


class _OpenDataSet:
    """A data set with its order, which knows where the bytes of each sample are."""

    def __init__(self, data_set: _DataSet, seed: int, options: ReadOptions) -> None:
        self._row_length = options.row_length
        self._files: list[Megatron] = []
        self._edges: list[np.ndarray] = []  # for each shard, the bytes at which its documents start
        shard_lengths = []
        for shard in data_set.shards:
            file = Megatron(shard.file, options)
            edges = file.edges(shard.start, shard.stop)
            self._files.append(file)
            self._edges.append(edges)
            shard_lengths.append(np.diff(edges) // file.index.dtype.itemsize)
        self._first_documents = offsets_of(np.array([len(each) for each in shard_lengths]))

        lengths = np.concatenate(shard_lengths)
        epochs = data_set.epochs
        self._order = cached_order(
            data_set.folder,
            key=fingerprint(checksum_of(lengths), len(lengths), epochs, seed),
            documents=len(lengths) * epochs.total,
            make=functools.partial(SampleOrder.of, lengths, epochs, seed),
        )

    def ranges_of(self, nth: int) -> list[_ByteRange]:
        """Returns the bytes that make up the `nth` sample that this data set gives."""
        return [self._locate(piece) for piece in self._order.pieces(nth, self._row_length)]

    def _locate(self, piece: DocumentPiece) -> _ByteRange:
        """Turns tokens of a document into bytes of its shard."""
        shard = int(self._first_documents.searchsorted(piece.document, "right")) - 1
        file = self._files[shard]
        first_byte = int(self._edges[shard][piece.document - self._first_documents[shard]])
        width = file.index.dtype.itemsize
        return _ByteRange(file, first_byte + piece.start * width, first_byte + piece.stop * width)


class _Order(NamedTuple):
    data_sets: list[_OpenDataSet]
    rows: Callable[[int, int], np.ndarray]  # as `Blend.rows`


class SampleFile(TokenFile):
    """The file that `list_samples` describes. Opening it works out the order."""

    is_virtual = True

    @functools.cached_property
    def _data_sets(self) -> list[_DataSet]:
        return [_DataSet.from_json(each) for each in self.file.details["data_sets"]]

    def _open(self) -> _Order:
        seed = self.file.details["seed"]
        data_sets = self.options.storage.pools.listers.map(
            lambda data_set: _OpenDataSet(data_set, seed, self.options), self._data_sets
        )
        return _Order(data_sets=data_sets, rows=self._blend())

    def _blend(self) -> Callable[[int, int], np.ndarray]:
        """Returns the function that says which data set and sample each row has."""
        details = self.file.details
        if details["blend_folder"]:
            stored = stored_blend(
                self.options.storage,
                folder=details["blend_folder"],
                is_training=details["is_training"],
                rows=self.file.records,
                sizes=[data_set.epochs.samples for data_set in self._data_sets],
            )
            return lambda start, stop: stored[start:stop]
        if len(self._data_sets) > 1:
            return Blend(np.array(details["weights"])).rows
        return _rows_of_one_data_set

    def count(self) -> int:
        return self.file.records

    def head(self) -> str:
        """Returns the names and sizes of all the real files, and how the first begins."""
        files = [[shard.file for shard in data_set.shards] for data_set in self._data_sets]
        return "".join(map(fingerprint_of, files)) + Megatron(files[0][0], self.options).head()

    def records(self, start: int, stop: int) -> Ragged:
        """Reads the samples from `start` to `stop`, each from the pieces of its documents."""
        order: _Order = self.index
        ranges = []
        if start < stop:
            for data_set, nth in order.rows(start, stop).tolist():
                ranges += order.data_sets[data_set].ranges_of(nth)
        pieces = [
            np.frombuffer(data, each.shard.index.dtype)
            for each, data in zip(ranges, self._read_ranges(ranges), strict=True)
        ]
        sample_length = self.options.row_length + 1
        return Ragged.cut(Ragged.of(pieces).values, np.arange(stop - start + 1) * sample_length)

    def _read_ranges(self, ranges: Sequence[_ByteRange]) -> list[bytes]:
        """Reads the ranges all at once from slow storage, and else file by file."""
        storage = self.options.storage
        by_path = collections.defaultdict(list)
        for each in ranges:
            by_path[each.shard.file.path].append((each.start, each.stop))
        if any(map(storage.is_slow, by_path)):
            return storage.pools.requests.map(
                lambda each: each.shard._read(each.start, each.stop), ranges
            )
        read = {path: iter(storage.read_local(path, own)) for path, own in by_path.items()}
        return [next(read[each.shard.file.path]) for each in ranges]

    def where(self, number: int) -> str:
        return f"row {number}"


def _rows_of_one_data_set(start: int, stop: int) -> np.ndarray:
    """Stands for `Blend.rows` where there is nothing to blend."""
    samples = np.arange(start, stop)
    return np.stack([np.zeros_like(samples), samples], axis=1)


register_format(_FORMAT, SampleFile)
