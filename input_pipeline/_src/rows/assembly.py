"""Turns documents into rows: packs them, orders the rows, and copies their fields."""

import math
from typing import NamedTuple

import google_crc32c
import numpy as np

from ..base import Ragged, offsets_of, order
from . import packing
from .causal import encode_segments
from .documents import Documents
from .fields import LEARNT, SEGMENTS, TOKENS, RowFormat
from .packing import Packed, Pieces
from .rules import Provenance, RowRules
from .segments import Edges, find_segments

_CHECKED_TOKENS = 1 << 14  # at a time, so that their copy stays in the processor's cache
_CHECKED_COUNTS = 3  # The checksum covers the first columns of `_Counts`. States hold it.


class _Counts(NamedTuple):
    """The columns of `Rows.counts`, in order. Entry `i` of each is the total before row `i`."""

    tokens: np.ndarray
    documents: np.ndarray  # each counted in the row of its first token
    truncated_tokens: np.ndarray
    excluded_documents: np.ndarray
    truncated_documents: np.ndarray


class Rows(NamedTuple):
    """Rows without their padding, one after another.

    All is held in arrays, which the garbage collector need not walk.

    Attributes:
        fields: the words of each row, as uint16 if they all fit.
        counts: `[rows + 1, 5]`, the running totals of tokens, documents, truncated tokens,
            excluded documents and truncated documents.
        pieces: `[pieces, 3]`, each piece's document, and its start and stop in the record.
        first_pieces: `[rows + 1]`. Row `i` has `pieces[first_pieces[i] : first_pieces[i + 1]]`.
        moved_lengths: the tokens that each piece has in its row, if fill-in-the-middle makes
            that differ from its range in the record.
    """

    fields: dict[str, Ragged]
    counts: np.ndarray
    pieces: np.ndarray
    first_pieces: np.ndarray
    moved_lengths: np.ndarray | None = None

    @property
    def piece_lengths(self) -> np.ndarray:
        """The tokens that each piece has in its row."""
        if self.moved_lengths is None:
            return Pieces(*self.pieces.T).lengths
        return self.moved_lengths

    @property
    def words(self) -> dict[str, Ragged]:
        """The fields that hold words, and not the bytes of pickles."""
        return {name: rows for name, rows in self.fields.items() if rows.values.dtype != np.uint8}

    def field(self, name: str) -> Ragged:
        """Returns a field. One that only another source has is empty in every row."""
        if name in self.fields:
            return self.fields[name]
        return Ragged.cut(np.empty(0, np.int32), np.zeros(len(self.counts), np.int64))

    @property
    def nbytes(self) -> int:
        tables = self.counts.nbytes + self.pieces.nbytes + self.first_pieces.nbytes
        return tables + sum(rows.nbytes for rows in self.fields.values())

    def checksum(self) -> int:
        """Computes the CRC-32C of the tokens as int32 and of the counts. It is never 0."""
        tokens = self.fields[TOKENS].values
        checksum = 0
        for start in range(0, len(tokens), _CHECKED_TOKENS):
            chunk = tokens[start : start + _CHECKED_TOKENS].astype(np.int32)
            checksum = google_crc32c.extend(checksum, chunk)
        checksum = google_crc32c.extend(checksum, self.counts[:, :_CHECKED_COUNTS].tobytes())
        return checksum or 1


class _Arrangement(NamedTuple):
    """Pieces in the order of their rows."""

    pieces: Pieces
    first_pieces: np.ndarray  # as in `Rows`

    def totals(self, amounts: np.ndarray) -> np.ndarray:
        """Sums an amount for each piece up to the start of each row, and to the end of the last."""
        return offsets_of(amounts)[self.first_pieces]

    def only(self, is_kept: np.ndarray) -> "_Arrangement":
        """Takes the other pieces out. Every row stays, even one that is then empty."""
        return _Arrangement(pieces=self.pieces.take(is_kept), first_pieces=self.totals(is_kept))


def assemble(
    documents: Documents, provenance: Provenance, rules: RowRules, seed: int | None
) -> Rows:
    """Packs documents into rows. A seed shuffles the rows, which else keep their order."""
    if rules.fim:
        return _assemble_rearranged(documents, provenance, rules, seed)
    row_length = rules.row_format.length
    lengths = documents.tokens.lengths
    total_tokens = int(lengths.sum())
    left_over = 0  # the tokens of a last row that is left out
    if rules.drops_rest:
        left_over = total_tokens % row_length
    if left_over == total_tokens:
        return _no_rows(rules.row_format)

    kept_lengths = lengths
    if rules.long_records == "truncate":
        kept_lengths = np.minimum(lengths, row_length)
    packed = _pack(kept_lengths, provenance, rules)
    if left_over:
        packed = packed.without_last_row()
    arranged = _arrange(packed, seed)

    excluded_documents = np.zeros(len(arranged.first_pieces), np.int64)
    if provenance.is_excluded is not None:
        is_excluded = provenance.is_excluded[arranged.pieces.documents]
        starts_record = _in_records(arranged.pieces, provenance).starts == 0
        excluded_documents = arranged.totals(is_excluded & starts_record)
        arranged = arranged.only(~is_excluded)

    pieces = arranged.pieces
    in_records = _in_records(pieces, provenance)
    parts = _copy_pieces(documents, pieces, rules.row_format)
    edges = _edges(arranged, parts.tokens.values, provenance, rules)

    padding = documents.added_padding[pieces.documents]
    cut_tokens = documents.cut_tokens + lengths - kept_lengths
    truncated = np.where(pieces.starts == 0, cut_tokens[pieces.documents], 0)
    counts = _Counts(
        tokens=arranged.totals(pieces.lengths - padding),
        documents=_count_documents(arranged, in_records, edges, rules),
        truncated_tokens=arranged.totals(truncated),
        excluded_documents=excluded_documents,
        truncated_documents=arranged.totals(truncated > 0),
    )
    counts.truncated_tokens[-1] += left_over
    return Rows(
        fields=_row_fields(documents, parts, arranged, edges, rules),
        counts=np.column_stack(counts),
        pieces=in_records.table(),
        first_pieces=arranged.first_pieces,
    )


def _assemble_rearranged(
    documents: Documents, provenance: Provenance, rules: RowRules, seed: int | None
) -> Rows:
    """Packs the pieces that fill-in-the-middle makes, and traces each to its plain tokens."""
    assert rules.fim
    firsts = np.zeros(len(provenance.origins), np.int64)
    if provenance.firsts is not None:
        firsts = np.maximum(provenance.firsts, 0)
    places = np.column_stack([provenance.origins, firsts])
    pieces, ranges = rules.fim.rearrange(documents, places, rules.long_records == "truncate")
    in_records = _in_records(ranges, provenance)
    of_pieces = Provenance(provenance.origins[ranges.documents], firsts=in_records.starts)
    if provenance.is_excluded is not None:
        of_pieces = of_pieces._replace(is_excluded=provenance.is_excluded[ranges.documents])
    rows = assemble(pieces, of_pieces, rules._replace(fim=None), seed)
    packed = Pieces(*rows.pieces.T)
    traced = in_records.take(packed.documents)
    return rows._replace(pieces=traced.table(), moved_lengths=packed.lengths)


def _no_rows(row_format: RowFormat) -> Rows:
    no_words = np.empty(0, np.int32)
    edges = np.zeros(1, np.int64)
    return Rows(
        fields={field.name: Ragged.cut(no_words, edges) for field in row_format.fields},
        counts=np.zeros((1, len(_Counts._fields)), np.int64),
        pieces=np.empty((0, len(Pieces._fields)), np.int32),
        first_pieces=edges,
    )


def _pack(lengths: np.ndarray, provenance: Provenance, rules: RowRules) -> Packed:
    """Packs by the method that the rules ask for."""
    row_length = rules.row_format.length
    if rules.packing.method == "concatenate" or rules.recuts(provenance):
        # The rows of a token file are always full. Its segments are limited afterwards.
        max_pieces = row_length if rules.token_file else rules.max_segments
        return packing.concatenate(lengths, row_length, max_pieces)
    if rules.packing.method == "whole":
        return packing.best_fit_decreasing(lengths, row_length, rules.max_segments)
    return packing.one_each(lengths, row_length)


def _arrange(packed: Packed, seed: int | None) -> _Arrangement:
    """Orders the rows: at random with a seed, and else by the earliest token that each holds."""
    pieces_in_row = np.bincount(packed.rows)
    if seed is None:
        in_reading_order = np.lexsort((packed.pieces.starts, packed.pieces.documents))
        _, earliest_piece = np.unique(packed.rows[in_reading_order], return_index=True)
        row_order = earliest_piece.argsort()
    else:
        # Every run of rows then holds its share of the documents. Weights by documents rely on it.
        row_order = order.balanced(pieces_in_row, seed)
    place_of_row = row_order.argsort()
    piece_order = place_of_row[packed.rows].argsort(kind="stable")
    return _Arrangement(
        pieces=packed.pieces.take(piece_order), first_pieces=offsets_of(pieces_in_row[row_order])
    )


def _in_records(pieces: Pieces, provenance: Provenance) -> Pieces:
    """Counts starts and stops from the start of the record, of which a document may be the end."""
    if provenance.firsts is None:
        return pieces
    shifts = np.maximum(provenance.firsts, 0)[pieces.documents]
    return pieces._replace(starts=pieces.starts + shifts, stops=pieces.stops + shifts)


def _copy_pieces(documents: Documents, pieces: Pieces, row_format: RowFormat) -> Documents:
    """Makes a document of each piece, so that each field's values lie end to end in one array."""
    if any(field.name == LEARNT for field in row_format.fields):
        documents = documents._replace(fields={**documents.fields, LEARNT: documents.learnt})
    parts = documents.parts(pieces.documents, pieces.starts, pieces.stops)
    return Documents(
        fields={name: values.compact() for name, values in parts.fields.items()},
        attached={name: values.compact() for name, values in parts.attached.items()},
    )


def _edges(
    arranged: _Arrangement, tokens: np.ndarray, provenance: Provenance, rules: RowRules
) -> Edges:
    """Finds the edges of rows and pieces among `tokens`, which are those of all the pieces."""
    piece_edges = offsets_of(arranged.pieces.lengths)
    row_edges = piece_edges[arranged.first_pieces]
    token_file = rules.token_file
    if not token_file:
        return Edges(rows=row_edges, pieces=piece_edges, after_eod=np.empty(0, np.int64))

    if rules.recuts(provenance):
        continues = _continues_previous(arranged.pieces, provenance, token_file.record_length)
        piece_edges = np.union1d(row_edges, piece_edges[1:-1][~continues])
    after_eod = np.flatnonzero(tokens == token_file.eod_id) + 1
    return Edges(rows=row_edges, pieces=piece_edges, after_eod=after_eod)


def _continues_previous(pieces: Pieces, provenance: Provenance, record_length: int) -> np.ndarray:
    """For each piece but the first, whether it follows the one before it in a flat array."""
    files, records = provenance.origins[pieces.documents, :2].T
    in_records = _in_records(pieces, provenance)
    starts_in_file = records * record_length + in_records.starts
    stops_in_file = records * record_length + in_records.stops
    return (files[1:] == files[:-1]) & (starts_in_file[1:] == stops_in_file[:-1])


def _count_documents(
    arranged: _Arrangement, in_records: Pieces, edges: Edges, rules: RowRules
) -> np.ndarray:
    """Counts the documents before each row. In a flat array, their end tokens count them."""
    if rules.token_file and not rules.token_file.has_documents:
        return np.searchsorted(edges.after_eod, edges.rows, side="right")
    return arranged.totals(in_records.starts == 0)


def _row_fields(
    documents: Documents, parts: Documents, arranged: _Arrangement, edges: Edges, rules: RowRules
) -> dict[str, Ragged]:
    """Cuts the fields of the pieces, `parts`, into the words of each row."""
    fields = {}
    for name, values in parts.attached.items():  # With such a field, a row has at most one piece.
        fields[name] = Ragged.cut(values.values, arranged.totals(values.lengths))
    for field in rules.row_format.fields:
        if field.name == SEGMENTS:
            whole_documents = documents.tokens.take(arranged.pieces.documents)
            segments = find_segments(edges, whole_documents, rules)
            without_loss = segments.without_loss
            if LEARNT in parts.fields:
                is_successor_learnt = parts.learnt.values[1:]
                without_loss = np.append(without_loss, np.flatnonzero(~is_successor_learnt))
            fields[SEGMENTS] = encode_segments(edges.rows, segments.edges, without_loss)
        elif field.per == "token":
            words = field.to_narrow_words(parts.fields[field.name].values)
            fields[field.name] = Ragged.cut(words, edges.rows * math.prod(field.shape))
    return fields
