"""Lays documents out as rows."""

import math
from typing import NamedTuple

import google_crc32c
import numpy as np

from ..base import Ragged, offsets_of, order
from ..config import PackingSettings
from . import packing
from .causal import encode_segments
from .documents import Documents
from .fields import LEARNT, SEGMENTS, TOKENS, RowFormat

_CHECKED_TOKENS = 1 << 14  # at a time, so that their copy stays in the processor's cache


class TokenFileRules(NamedTuple):
    """How MaxText's `mmap_*` keys mark the documents in a file of tokens."""

    indexed: bool  # whether its records are documents. If not, they are rows.
    eod_id: int
    reset_attention: bool
    mask_eod: bool
    shortest_segment: int
    record_length: int = 0  # if they are rows. It is the length that the epoch began with.


class RowRules(NamedTuple):
    row_format: RowFormat
    packing: PackingSettings
    token_file: TokenFileRules | None = None
    drops_rest: bool = False  # whether a last row that is not full is left out
    long_records: str = "split"

    @property
    def max_segments(self) -> int:
        return (
            self.packing.max_segments if self.packing.max_segments > 0 else self.row_format.length
        )

    def recuts(self, provenance: "Provenance") -> bool:
        """Whether the documents are rows of a flat array that were cut to another length."""
        length = self.token_file.record_length if self.token_file else 0
        return length > 0 and (length != self.row_format.length or provenance.firsts is not None)


class Rows(NamedTuple):
    """Rows without their padding, one after another. Held as arrays, which the garbage collector need not walk."""

    fields: dict[str, Ragged]  # each row's words, as uint16 if they all fit
    # [rows + 1, 5], cumulative: tokens, documents, truncated tokens, excluded and truncated documents
    counts: np.ndarray
    pieces: np.ndarray  # [pieces, 3]: a document, and the first and the end token
    first_pieces: np.ndarray  # [rows + 1]

    @property
    def nbytes(self) -> int:
        tables = self.counts.nbytes + self.pieces.nbytes + self.first_pieces.nbytes
        return tables + sum(rows.nbytes for rows in self.fields.values())

    def checksum(self) -> int:
        """Of the tokens as int32, and of the counts. It is never 0."""
        tokens, checksum = self.fields[TOKENS].values, 0
        for start in range(0, len(tokens), _CHECKED_TOKENS):
            checksum = google_crc32c.extend(
                checksum, tokens[start : start + _CHECKED_TOKENS].astype(np.int32)
            )
        return google_crc32c.extend(checksum, self.counts[:, :3].tobytes()) or 1


class Provenance(NamedTuple):
    """What a window knows of each document, beside its fields."""

    origins: np.ndarray
    firsts: (
        np.ndarray | None
    )  # for one that is only what is left of a record, its first token there; else -1
    is_excluded: np.ndarray | None = None


def assemble(
    documents: Documents, provenance: Provenance, rules: RowRules, seed: int | None
) -> Rows:
    """With a seed the rows are shuffled. An excluded document is packed like the others, and then taken out."""
    if any(field.name == LEARNT for field in rules.row_format.fields):
        documents = documents._replace(fields={**documents.fields, LEARNT: documents.learnt})
    lengths, (origins, firsts, is_excluded) = documents.tokens.lengths, provenance
    rest = int(lengths.sum()) % rules.row_format.length if rules.drops_rest else 0
    if not len(lengths) or rest == lengths.sum():
        nothing, zero = np.empty(0, np.int32), np.zeros(1, np.int64)
        fields = {field.name: Ragged.cut(nothing, zero) for field in rules.row_format.fields}
        return Rows(fields, np.zeros((1, 5), np.int64), nothing.reshape(0, 3), zero)
    if recuts := rules.recuts(provenance):
        rules = rules._replace(packing=rules.packing._replace(method="concatenate"))
    kept = (
        np.minimum(lengths, rules.row_format.length)
        if rules.long_records == "truncate"
        else lengths
    )
    packed = _pack(kept, rules)
    if rest:
        packed = packing.Packed(*(each[packed.rows < packed.rows[-1]] for each in packed))
    pieces, first_pieces = _arrange(packed, seed)
    bases = np.zeros_like(lengths) if firsts is None else np.maximum(firsts, 0)
    excluded = np.zeros(len(first_pieces), np.int64)
    if is_excluded is not None:
        is_out = is_excluded[pieces[:, 0]]
        excluded = offsets_of(is_out & (pieces[:, 1] + bases[pieces[:, 0]] == 0))[first_pieces]
        pieces, first_pieces = pieces[~is_out], offsets_of(~is_out)[first_pieces]
    document, start, stop = pieces.T
    parts = documents.parts(document, start, stop)
    joined = {name: values.compact().values for name, values in parts.fields.items()}
    padding, dropped = (0, 0) if documents.trimmed is None else documents.trimmed[document].T
    truncated = (start == 0) * ((lengths - kept)[document] + dropped)
    pieces = np.stack([document, start + bases[document], stop + bases[document]], axis=1)
    counts = offsets_of(np.stack([stop - start - padding, pieces[:, 1] == 0, truncated], axis=1))[
        first_pieces
    ]
    counts = np.column_stack([counts, excluded, offsets_of(truncated > 0)[first_pieces]])
    counts[-1, 2] += rest
    piece_edges = offsets_of(stop - start)
    row_edges = piece_edges[first_pieces]
    if recuts and rules.token_file:  # Neighbours in a flat array are one stretch of text.
        files, numbers = origins[document, :2].T
        places = numbers * rules.token_file.record_length
        goes_on = (files[1:] == files[:-1]) & (
            (places + pieces[:, 1])[1:] == (places + pieces[:, 2])[:-1]
        )
        piece_edges = np.union1d(row_edges, piece_edges[1:-1][~goes_on])
    after_eod = (
        np.flatnonzero(joined[TOKENS] == rules.token_file.eod_id) + 1
        if rules.token_file
        else piece_edges[:0]
    )
    if rules.token_file and not rules.token_file.indexed:
        counts[:, 1] = np.searchsorted(after_eod, row_edges, side="right")
    fields = {}
    for name, values in parts.attached.items():  # A row has one piece at most.
        fields[name] = Ragged.cut(values.compact().values, offsets_of(values.lengths)[first_pieces])
    for field in rules.row_format.fields:
        if field.name == SEGMENTS:
            edges, without_loss = _segments(
                after_eod, documents.tokens.take(document), piece_edges, row_edges, rules
            )
            if LEARNT in joined:
                without_loss = np.append(without_loss, np.flatnonzero(~joined[LEARNT][1:]))
            fields[SEGMENTS] = encode_segments(row_edges, edges, without_loss)
        elif field.per == "token":
            words = field.to_narrow_words(joined[field.name])
            fields[field.name] = Ragged.cut(words, row_edges * math.prod(field.shape))
    return Rows(fields, counts, pieces, first_pieces)


def _segments(
    after_eod: np.ndarray,
    owners: Ragged,
    piece_edges: np.ndarray,
    row_edges: np.ndarray,
    rules: RowRules,
) -> tuple[np.ndarray, np.ndarray]:
    """The edges of the segments, and the tokens whose successor is not learnt. `owners` has each piece's document."""
    document_edges = segment_edges = piece_edges
    if token_file := rules.token_file:
        inner = after_eod
        if token_file.indexed:
            # The index is the better witness: the id splits a document only if the document also ends with it.
            last_ids = owners.values[owners.stops[np.searchsorted(piece_edges, after_eod) - 1] - 1]
            inner = after_eod[last_ids == token_file.eod_id]
        document_edges, segment_edges = np.union1d(piece_edges, inner), row_edges
        if token_file.reset_attention:
            segment_edges = _merge(
                document_edges, row_edges, token_file.shortest_segment, rules.max_segments
            )
    ends = (document_edges if rules.packing.mask_boundaries else np.unique(row_edges))[1:]
    return segment_edges, (
        np.append(ends, after_eod) if token_file and token_file.mask_eod else ends
    ) - 1


def _pack(lengths: np.ndarray, rules: RowRules) -> packing.Packed:
    length = rules.row_format.length
    if rules.packing.method == "whole":
        return packing.best_fit_decreasing(lengths, length, rules.max_segments)
    if rules.packing.method == "concatenate":
        return packing.concatenate(
            lengths, length, length if rules.token_file else rules.max_segments
        )
    return packing.one_each(lengths, length)


def _arrange(packed: packing.Packed, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The pieces in the order of their rows, and each row's first piece."""
    pieces, rows = packed
    sizes = np.bincount(rows)
    if seed is None:
        in_order = rows[np.lexsort((pieces[:, 1], pieces[:, 0]))]
        ranking = np.unique(in_order, return_index=True)[1].argsort()
    else:
        # Every stretch of a window then holds its share of the documents, which weights by documents rely on.
        ranking = order.balanced(sizes, seed)
    return pieces[ranking.argsort()[rows].argsort(kind="stable")], offsets_of(sizes[ranking])


def _merge(edges: np.ndarray, offsets: np.ndarray, shortest: int, max_segments: int) -> np.ndarray:
    """Keeps an edge only if it is far enough past the last one kept, and the row may have another segment."""
    rows = np.searchsorted(offsets, edges, side="right") - 1
    kept = np.ones(len(edges), bool)
    if shortest > 1:
        close = np.flatnonzero((np.diff(edges) <= shortest) & (edges != offsets[rows])[1:])
        dropped: list[int] = []
        for i, before, edge in zip(
            close.tolist(), edges[close].tolist(), edges[close + 1].tolist(), strict=True
        ):
            if not dropped or dropped[-1] != i:
                last = before
            if edge - last <= shortest:
                dropped.append(i + 1)
        kept[dropped] = False
    edges, rows = edges[kept], rows[kept]
    return edges[np.arange(len(edges)) - np.searchsorted(rows, rows) < max_segments]
