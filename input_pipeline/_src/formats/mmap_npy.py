"""Megatron's samples in Megatron's order, as one file that is read from its start. A record is a row and one token."""

import collections
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..base import ConfigError, DataError, Ragged, log, offsets_of, order
from ..config import BlendPart, MegatronOrder, SourceSpec
from ..storage import find_files, is_remote, join_path
from .data_file import FileInfo, ReadOptions, TokenFile
from .file_sets import checksums_of, fingerprint_of, with_version
from .megatron_cache import cached_order, checksum_of, stored_blend
from .megatron_order import Blend, Epochs, SampleOrder, normalized, part_of, rows_of_part
from .mmap import Megatron, index_path


class _Shard(NamedTuple):
    file: FileInfo
    start: int  # of the documents in the part
    stop: int


class _Piece(NamedTuple):
    shard: Megatron
    start: int  # bytes
    stop: int


class _Part(NamedTuple):
    folder: str
    shards: list[_Shard]
    epochs: Epochs


def describe(spec: SourceSpec, options: ReadOptions, pinned_rows: str) -> tuple[FileInfo, int]:
    """The file, and the rows that its order is made for: those that a state has pinned, or else the config's."""
    plan, length = spec.megatron, options.row_length
    assert plan
    if (planned := int(pinned_rows or plan.rows)) != plan.rows:
        log.warning(
            "Megatron's order stays the one for the %d rows that this run first planned, though it plans %d now. The "
            "data ends when that order does.",
            *(planned, plan.rows),
        )
    weights = normalized([part.weight for part in plan.parts])
    parts, weights = [part for part in plan.parts if part.weight], weights[weights > 0]
    described = []
    for part, weight in zip(parts, weights.tolist(), strict=True):
        shards, tokens = _shards(part, plan, spec.key, options)
        if not tokens or (not planned and tokens <= length):
            raise DataError(
                f"{part.prefixes[0]} has too few tokens for a row of {spec.key}. Check mmap_npy_split."
            )
        rows = rows_of_part(planned, weight) if plan.parts[1:] else planned
        described.append(
            _Part(
                part.folder,
                shards,
                Epochs.of(tokens, length, rows or (tokens - 1) // length * plan.epochs),
            )
        )
    weights, sizes = normalized(weights.tolist()), [part.epochs.samples for part in described]
    rows = (planned or math.floor(min(sizes / weights))) if parts[1:] else sizes[0]
    details = {"parts": described, "weights": weights.tolist(), "seed": plan.seed}
    details |= {
        "blend": (plan.blend_folder, plan.is_training) if plan.blend_folder and parts[1:] else None
    }
    size = sum(shard.file.size for part in described for shard in part.shards)
    name = f"Megatron's order of {spec.key}"
    load = rows * length * MmapNpy.bytes_per_token
    checksums = checksums_of([shard.file for part in described for shard in part.shards])
    return FileInfo(name, size, load, records=rows, details=details, crc32c=checksums), planned


def _shards(
    part: BlendPart, plan: MegatronOrder, key: str, options: ReadOptions
) -> tuple[list[_Shard], int]:
    """Also gives their tokens."""
    storage, files = options.storage, []
    for prefix in part.prefixes:
        found = find_files(storage, f"{prefix}.bin") or find_files(
            storage, join_path(prefix, "*.bin")
        )
        if not found:
            raise ConfigError(
                f"{key}: {prefix} is neither the prefix of a .bin and an .idx file, nor a folder of them."
            )
        for path in find_files(storage, join_path(prefix, "*.idx")).keys() - map(index_path, found):
            raise DataError(
                f"{path[:-4]}.bin is missing, but its .idx file is there. Copy it, or remove both."
            )
        files += [with_version(FileInfo(path, size), storage) for path, size in found.items()]
    opened = [Megatron(file, options) for file in sorted(files, key=lambda file: file.path[:-4])]
    firsts = offsets_of(np.array(storage.pools.requests.map(Megatron.count, opened))).tolist()
    start, stop = part_of(firsts[-1], plan.split, not plan.is_training)
    shards, tokens = [], 0
    for each, first, end in zip(opened, firsts, firsts[1:], strict=False):
        if (
            each.index.sequences != each.index.documents
            and not options.token_files.mmap_split_sentences
        ):
            raise ConfigError(
                f"{index_path(each.file.path)} has several sequences a document. Set mmap_split_sentences=true."
            )
        if (low := max(start, first) - first) < (high := min(stop, end) - first):
            shards.append(_Shard(each.file, low, high))
            tokens += (
                int(each.edges(high - 1, high)[1] - each.edges(low, low + 1)[0])
                // each.index.dtype.itemsize
            )
    return shards, tokens


class _OpenPart:
    def __init__(self, part: _Part, seed: int, options: ReadOptions) -> None:
        self._files = [Megatron(shard.file, options) for shard in part.shards]
        self._edges = [
            file.edges(*shard[1:]) for file, shard in zip(self._files, part.shards, strict=True)
        ]
        self._firsts = offsets_of(np.array([shard.stop - shard.start for shard in part.shards]))
        pairs = zip(self._files, self._edges, strict=True)
        lengths = np.concatenate(
            [np.diff(edges) // file.index.dtype.itemsize for file, edges in pairs]
        )
        key = order.fingerprint(checksum_of(lengths), len(lengths), part.epochs, seed)
        make = functools.partial(SampleOrder.of, lengths, part.epochs, seed)
        self.order = cached_order(
            part.folder, key, len(lengths) * (part.epochs.whole + part.epochs.separate), make
        )

    def locate(self, document: int, start: int, stop: int) -> _Piece:
        shard = int(self._firsts.searchsorted(document, "right")) - 1
        file, at = self._files[shard], int(self._edges[shard][document - self._firsts[shard]])
        size = file.index.dtype.itemsize
        return _Piece(file, at + start * size, at + stop * size)


class MmapNpy(TokenFile):
    is_virtual = True

    @functools.cached_property
    def _parts(self) -> list[_Part]:
        """The listing may have come as JSON."""
        return [
            _Part(
                folder,
                [_Shard(FileInfo(*file), *extent) for file, *extent in shards],
                Epochs(*epochs),
            )
            for folder, shards, epochs in self.file.details["parts"]
        ]

    def _open(self) -> tuple[list[_OpenPart], Callable[[int, int], np.ndarray]]:
        details, storage = self.file.details, self.options.storage
        parts = storage.pools.listers.map(
            lambda part: _OpenPart(part, details["seed"], self.options), self._parts
        )
        if details["blend"]:
            sizes = [part.epochs.samples for part in self._parts]
            stored = stored_blend(
                storage, details["blend"][0], details["blend"][1], self.file.records, sizes
            )
            return parts, lambda start, stop: stored[start:stop]
        if parts[1:]:
            return parts, Blend(np.array(details["weights"])).rows
        return parts, lambda start, stop: np.arange(start, stop)[:, None] * [0, 1]

    def count(self) -> int:
        return self.file.records

    def head(self) -> str:
        files = [[shard.file for shard in part.shards] for part in self._parts]
        return "".join(map(fingerprint_of, files)) + Megatron(files[0][0], self.options).head()

    def records(self, start: int, stop: int) -> Ragged:
        (parts, blend), length = self.index, self.options.row_length
        rows = blend(start, stop).tolist() if start < stop else []
        pieces = [
            parts[part].locate(*piece)
            for part, nth in rows
            for piece in parts[part].order.pieces(nth, length)
        ]
        pairs = zip(pieces, self._read_pieces(pieces), strict=True)
        ids = Ragged.of(
            [np.frombuffer(data, piece.shard.index.dtype) for piece, data in pairs]
        ).values
        return Ragged.cut(ids, np.arange(stop - start + 1) * (length + 1))

    def _read_pieces(self, pieces: list[_Piece]) -> list[bytes]:
        storage, ranges = self.options.storage, collections.defaultdict(list)
        for shard, start, stop in pieces:
            ranges[shard.file.path].append((start, stop))
        if any(map(is_remote, ranges)):
            return storage.pools.requests.map(
                lambda piece: piece.shard._read(piece.start, piece.stop), pieces
            )
        read = {path: iter(storage.read_local(path, each)) for path, each in ranges.items()}
        return [next(read[piece.shard.file.path]) for piece in pieces]

    def where(self, number: int) -> str:
        return f"row {number}"
