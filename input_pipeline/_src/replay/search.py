"""Finds the records that have given values or phrases. It tokenizes nothing.

Each file is cut into pieces, which the workers search. Only the needed columns of a table are read.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Json, Texts, usable_cores
from ..config import ReaderSettings
from ..formats import (
    PREPARED,
    WHOLE,
    BadRecord,
    Block,
    ColumnMismatch,
    DataFile,
    FileInfo,
    RecordBatch,
    RecordPlace,
    TableFile,
    WantedColumns,
    as_list,
    open_file,
    stored_names,
)
from ..sources import ExcludedValues, SelectionMismatch, hashes_of, select
from ..stream import ListedSources
from ..windows import WindowMaker
from ..workers import CallFunction, Resources

_LEAST_PIECE_BYTES = 4 << 20
_PIECES_PER_CORE = 16
_LEAST_BYTES_FOR_WORKERS = 64 << 20  # With less, threads finish before a worker has started.
_BLOCK_BYTES = 1 << 20
_BLOCKS_AT_ONCE = 8
_PHRASES_AT_ONCE = 500  # in one regular expression


class Query(NamedTuple):
    """A record matches if it has any of these values or phrases."""

    values: Mapping[str, ExcludedValues]  # by column. They match as those of `train_exclude` do.
    phrases: Sequence[str]
    shown_columns: Sequence[str]  # whose values each match is to have


class Entry(NamedTuple):
    """Where a file can be entered to reach a record: a block, or a part of a sequential file."""

    number: int
    offset: int  # of the record in a block


class Match(NamedTuple):
    source: str
    file: FileInfo  # as today's listing has it
    number: int  # of the record in the file
    entry: Entry
    origin: RecordPlace
    columns: dict[str, Json]
    phrases: list[str]  # that it holds
    # "held_out", or "filtered" or "excluded" under today's config. Otherwise it is "".
    left_out: str


class Findings(NamedTuple):
    matches: list[Match]
    unsearched: list[str]  # the sources that lack text for the phrases, or all of the columns
    seen_columns: set[str]  # of those that the query names


class _Piece(NamedTuple):
    """Some entries of a file, or of its held-out part."""

    file: int
    is_held_out: bool
    entries: range
    entry_count: int


class _PieceFindings(NamedTuple):
    matches: list[Match]
    seen_columns: set[str]


def search(data: ListedSources, query: Query, track: Callable[[list], Any] = iter) -> Findings:
    """Returns the matches in the order of the sources and their files. `track` shows progress."""
    makers = [maker for maker in data.makers if _may_have(maker, query)]
    total_bytes = sum(maker.layout.data_bytes for maker in makers)
    piece_bytes = max(_LEAST_PIECE_BYTES, total_bytes // (_PIECES_PER_CORE * usable_cores()))
    processes = data.settings.reader.processes
    if processes is None:
        processes = usable_cores() if total_bytes > _LEAST_BYTES_FOR_WORKERS else 0
    settings = data.settings._replace(reader=ReaderSettings(processes, memory_bytes=None))

    matches = []
    with_columns = set()  # the names of sources
    seen_columns: set[str] = set()
    with Resources(settings) as resources:
        jobs = [
            (maker, resources.workers.submit(maker, CallFunction(_search_pieces, (query, pieces))))
            for maker in makers
            for pieces in _groups_of_pieces(maker, piece_bytes)
        ]
        for maker, job in track(jobs):
            found: _PieceFindings = job.result()
            matches += found.matches
            seen_columns |= found.seen_columns
            if found.seen_columns & query.values.keys():
                with_columns.add(maker.spec.name)
    unsearched = []
    for maker in data.makers:
        lacks_text = query.phrases and not _has_text(maker)
        lacks_columns = query.values and maker.spec.name not in with_columns
        if lacks_text or lacks_columns:
            unsearched.append(maker.spec.name)
    return Findings(matches, unsearched, seen_columns)


def refuse_vain_search(data: ListedSources, query: Query, found: Findings) -> None:
    """Raises if the search could not have found anything, so that it does not pass for a miss."""
    is_prepared = any(maker.files.listing.format == PREPARED for maker in data.makers)
    for column in query.values.keys() - found.seen_columns:
        cure = "Check its name."
        if is_prepared:
            cure = "Prepared data has only the columns of its filters and of --keep-columns."
        raise ConfigError(f"No source has the column {column!r}. {cure}")
    if query.phrases and not any(map(_has_text, data.makers)):
        cure = "Search by a column, with --where."
        if is_prepared:
            cure = "Search the text with the config that was prepared, and then --where its ids."
        raise ConfigError(f"Every source holds ids, and no text. {cure}")


def _has_text(maker: WindowMaker) -> bool:
    return not maker.files.file_class.ids_only and maker.spec.tokenize


def _may_have(maker: WindowMaker, query: Query) -> bool:
    has_columns = not maker.files.file_class.ids_only or maker.files.listing.format == PREPARED
    return bool((query.phrases and _has_text(maker)) or (query.values and has_columns))


def _groups_of_pieces(maker: WindowMaker, piece_bytes: int) -> Iterator[list[_Piece]]:
    """Yields the pieces for each job. Small files share one."""
    group: list[_Piece] = []
    size = 0
    for index, file in enumerate(maker.layout.listing.files):
        if file.left_out:
            continue
        count = file.sequential_parts or int(maker.layout.blocks[index])
        at_once = max(1, count * piece_bytes // file.data_bytes)
        if file.subset and file.subset.holdout:
            held_count = file.sequential_parts or _held_out_blocks(file, count)
            group.append(_Piece(index, True, range(held_count), held_count))
        for start in range(0, count, at_once):
            entries = range(start, min(start + at_once, count))
            group.append(_Piece(index, False, entries, count))
            size += file.data_bytes * len(entries) // count
            if size >= piece_bytes // 2:
                yield group
                group = []
                size = 0
    if group:
        yield group


def _held_out_blocks(file: FileInfo, trained_blocks: int) -> int:
    assert file.subset
    share = file.subset.holdout
    return max(1, trained_blocks * share // (WHOLE - share))


def _search_pieces(maker: WindowMaker, query: Query, pieces: list[_Piece]) -> _PieceFindings:
    """Runs on a thread or in a worker."""
    searcher = _Searcher(maker, query)
    for piece in pieces:
        searcher.search(piece)
    return _PieceFindings(searcher.matches, searcher.seen_columns)


class _Searcher:
    """Collects the matches in some pieces of one source."""

    def __init__(self, maker: WindowMaker, query: Query) -> None:
        self.matches: list[Match] = []
        self.seen_columns: set[str] = set()
        self._maker = maker
        self._query = query
        self._file_class = maker.files.file_class
        self._phrases = query.phrases if _has_text(maker) else ()
        self._wanted = self._wanted_columns()
        # Plain text is searched in its own columns. A chat or a transform may use any column.
        is_plain = maker.task.inputs.settings.name == "pretrain"
        self._text_columns = maker.spec.columns if is_plain and self._wanted.names else ()

    def _wanted_columns(self) -> WantedColumns:
        usual = self._maker.files.options.columns
        asked = [*self._query.values, *self._query.shown_columns]
        stored = [each for name in asked for each in stored_names(name)]
        names = usual.names
        if not self._phrases:
            names = names or self._maker.spec.columns
        if issubclass(self._file_class, TableFile) and not self._phrases:
            names = (stored_names(asked[0])[-1],)
        return usual._replace(names=names, extra=tuple(dict.fromkeys([*usual.extra, *stored])))

    def search(self, piece: _Piece) -> None:
        file = self._maker.layout.listing.files[piece.file]
        if piece.is_held_out:
            assert file.subset
            file = file._replace(subset=file.subset._replace(is_held_out=True))
        options = self._maker.files.options._replace(columns=self._wanted, filters=())
        opened = open_file(self._file_class, file, options)
        for entry, block in self._blocks(opened, piece):
            batch = RecordBatch.of_file(piece.file, block.numbers, block.columns)
            offsets = np.arange(len(batch))
            if isinstance(batch.stored, list) and batch.stored:
                offsets = np.flatnonzero([type(item) is not BadRecord for item in batch.stored])
                batch = batch.take(offsets)
            if not len(batch):
                continue
            for index in np.flatnonzero(self._has_value(batch) | self._has_phrase(batch)).tolist():
                record = batch.take(np.array([index]))
                where = Entry(entry, int(offsets[index]))
                self.matches.append(self._describe(record, opened, piece, where))

    def _blocks(self, opened: DataFile, piece: _Piece) -> Iterator[tuple[int, Block]]:
        count = piece.entry_count
        if opened.file.sequential_parts:
            for part in piece.entries:
                for block in opened.scan_subset(part, count, _BLOCK_BYTES, None, 0):
                    yield part, block
            return
        for start in range(0, len(piece.entries), _BLOCKS_AT_ONCE):
            numbers = piece.entries[start : start + _BLOCKS_AT_ONCE]
            blocks = self._maker.files.read_each(lambda each: opened.block(each, count), numbers)
            yield from zip(numbers, blocks, strict=True)

    def _has_value(self, batch: RecordBatch) -> np.ndarray:
        has_value = np.zeros(len(batch), bool)
        if not self._query.values:
            return has_value
        kinds = dict.fromkeys(self._query.values, str)
        scalars = self._file_class.scalars(batch, kinds, self._wanted)
        for name, values in self._query.values.items():
            if name in scalars.missing or scalars.is_unread.all():
                continue
            self.seen_columns.add(name)
            try:
                hashes = hashes_of(scalars.columns[name], name, scalars.are_text)
            except ColumnMismatch as mismatch:
                raise ConfigError(f"The source {self._maker.spec.name!r} {mismatch}") from None
            has_value |= values.contains(hashes)
        return has_value

    def _has_phrase(self, batch: RecordBatch) -> np.ndarray:
        """Takes plain texts as one array, and any other record text by text."""
        has_phrase = np.zeros(len(batch), bool)
        if not self._phrases:
            return has_phrase
        others = np.arange(len(batch))
        if len(self._text_columns) == 1:
            column = self._file_class.column(batch, self._text_columns[0], ids=False)
            others = np.flatnonzero(column.is_irregular)
            if len(others) < len(batch):
                has_phrase[~column.is_irregular] = _hold_any(column.values, self._phrases)
        if len(others):
            texts = list(map(self._texts_of, self._decode(batch.take(others))))
            owners = others.repeat(list(map(len, texts)))
            flat = Texts.encode([text for own in texts for text in own])
            has_phrase[owners[_hold_any(flat, self._phrases)]] = True
        return has_phrase

    def _decode(self, batch: RecordBatch) -> Sequence[object]:
        return self._file_class.decode(batch, self._wanted)

    def _texts_of(self, row: object) -> list[str]:
        """Returns every string in the columns that a record is trained on, however nested."""
        if not isinstance(row, Mapping):
            return []
        columns = [row[name] for name in self._text_columns if name in row]
        return list(_strings_in(columns or row))

    def _describe(
        self, record: RecordBatch, opened: DataFile, piece: _Piece, entry: Entry
    ) -> Match:
        number = int(record.origins[0, 1])
        names = dict.fromkeys([*self._query.values, *self._query.shown_columns], str)
        scalars = self._file_class.scalars(record, names, self._wanted)
        phrases = []
        if self._phrases:
            texts = self._texts_of(self._decode(record)[0])
            phrases = [each for each in self._phrases if any(each in text for text in texts)]
        return Match(
            source=self._maker.spec.name,
            file=self._maker.layout.listing.files[piece.file],
            number=number,
            entry=entry,
            origin=opened.origin(number),
            columns={name: as_list(values)[0] for name, values in scalars.columns.items()},
            phrases=phrases,
            left_out=self._why_left_out(record, piece),
        )

    def _why_left_out(self, record: RecordBatch, piece: _Piece) -> str:
        maker = self._maker
        if piece.is_held_out or not maker.source.settings.is_training:
            return "held_out"
        with contextlib.suppress(SelectionMismatch):  # A run would refuse it, and name the cause.
            selection = select(record, maker.spec, self._file_class, self._wanted, is_first=False)
            if selection.filtered:
                return "filtered"
            for index, values in enumerate(maker.source.excluded):
                if values.contains(selection.hashes[:, index]).any():
                    return "excluded"
        return ""


def _hold_any(texts: Any, phrases: Sequence[str]) -> np.ndarray:
    """Marks the `Texts` that hold any of the phrases."""
    import pyarrow.compute as pc

    holds = np.zeros(len(texts), bool)
    if not len(texts):
        return holds
    array = texts.compact().to_arrow()
    for start in range(0, len(phrases), _PHRASES_AT_ONCE):
        pattern = "|".join(map(_escaped, phrases[start : start + _PHRASES_AT_ONCE]))
        holds |= pc.match_substring_regex(array, pattern).to_numpy(zero_copy_only=False)
    return holds


def _escaped(phrase: str) -> str:
    """Escapes a phrase for RE2, which refuses some of what `re.escape` writes."""
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", phrase)


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, str):
        yield value.encode(errors="replace").decode()  # JSON may hold half a surrogate pair.
    elif isinstance(value, Mapping):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _strings_in(each)
