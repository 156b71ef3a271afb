"""Which records and tokens of a window a run has not delivered yet."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import StateError
from .bundles import Fetched
from .encoded import EncodedWindow, Window

_WHOLE = -1
DocumentId = tuple[int, ...]
"""A record's file and number, and which of that record's documents it is."""


class TokenRange(NamedTuple):
    """Tokens that are left of a record that has been begun."""

    record: int  # its index among the window's records
    document: int  # which of the record's documents
    start: int
    stop: int  # `_WHOLE` for a document that has not been begun


class Undelivered(NamedTuple):
    """What is left of one of the layout's windows. It holds under any recipe."""

    span: int  # how much of the source it stands for
    records: bytes  # a bit for each of the window's records, set if any of it is left
    ranges: Sequence[TokenRange]  # Any other record that has its bit set is left whole.

    def select(self, fetched: Fetched, source: str) -> Fetched:
        """The records that are left. The others were counted when the window was entered."""
        if len(self.records) != -(-len(fetched.records) // 8):
            raise changed_rows(source)
        is_left = np.unpackbits(np.frombuffer(self.records, np.uint8), count=len(fetched.records))
        return Fetched(fetched.records.take(np.flatnonzero(is_left)), self.span, fetched.last)

    def cut(self, encoded: EncodedWindow, record_origins: np.ndarray) -> EncodedWindow:
        """Cuts the documents of the selected records down to what is left of them.

        `record_origins` are those of all the window's records.
        """
        begun = collections.defaultdict[tuple[int, ...], list[TokenRange]](list)
        for token_range in self.ranges:
            begun[tuple(record_origins[token_range.record].tolist())].append(token_range)
        parts = []
        lengths = encoded.documents.tokens.lengths.tolist()
        for index, (file, number, document) in enumerate(encoded.origins.tolist()):
            length = lengths[index]
            if (file, number) not in begun:
                parts.append((index, 0, length))
                continue
            for token_range in begun[file, number]:
                stop = length
                if token_range.stop != _WHOLE:
                    stop = min(token_range.stop, length)
                if token_range.document == document and token_range.start < stop:
                    parts.append((index, token_range.start, stop))
        return encoded.parts(parts)


class JoinedPart(NamedTuple):
    """One of the layout's windows, as a part of a window that joins several."""

    bundle: int
    window: int
    record_origins: np.ndarray  # of all its records
    encoded: EncodedWindow
    begun_before: Sequence[int] = ()  # the records that were begun before the last change


def undelivered_after(row: int, made: Window, parts: Sequence[JoinedPart]) -> list[Undelivered]:
    """Returns what is left of each part of a window, once the rows before `row` are delivered."""
    left = _ranges_left(row, made)
    documents_of = collections.defaultdict[tuple[int, ...], list[DocumentId]](list)
    for document in sorted(left):
        documents_of[document[:2]].append(document)
    begun_records = _begun_records(row, made, parts)
    spans = _spans_left(row, made, parts)
    found = []
    for part, span in zip(parts, spans, strict=True):
        origins = [tuple(origin) for origin in part.record_origins.tolist()]
        ranges = [
            TokenRange(record, document[2], start, stop)
            for record, origin in enumerate(origins)
            if origin in begun_records
            for document in documents_of.get(origin, ())
            for start, stop in left[document]
        ]
        is_left = np.array([origin in documents_of for origin in origins], bool)
        found.append(Undelivered(span, np.packbits(is_left).tobytes(), ranges))
    return found


def _begun_documents(row: int, made: Window) -> set[DocumentId]:
    """Returns those with tokens before `row`, and those begun before the window was made."""
    indices = made.rows.pieces[: made.rows.first_pieces[row], 0]
    if made.firsts is not None:
        indices = np.append(indices, np.flatnonzero(made.firsts >= 0))
    return {tuple(origin) for origin in made.origins[indices].tolist()}


def _begun_records(row: int, made: Window, parts: Sequence[JoinedPart]) -> set[tuple[int, ...]]:
    """Those of which any document has been begun, now or before an earlier change."""
    begun = {document[:2] for document in _begun_documents(row, made)}
    for part in parts:
        begun.update(tuple(part.record_origins[record].tolist()) for record in part.begun_before)
    return begun


def _ranges_left(row: int, made: Window) -> dict[DocumentId, list[tuple[int, int]]]:
    """Returns the starts and stops of the tokens that each document has from `row` on.

    One that has not been begun is left whole, since a longer row may hold what was truncated.
    """
    begun = _begun_documents(row, made)
    origins = made.origins.tolist()
    pieces = made.rows.pieces[made.rows.first_pieces[row] :].tolist()
    left = collections.defaultdict[DocumentId, list[tuple[int, int]]](list)
    for index, start, stop in sorted(pieces, key=lambda piece: piece[1]):
        document = tuple(origins[index])
        ranges = left[document]
        if document not in begun:
            ranges[:] = [(0, _WHOLE)]
        elif ranges and ranges[-1][1] == start:
            ranges[-1] = (ranges[-1][0], stop)
        else:
            ranges.append((start, stop))
    return left


def _spans_left(row: int, made: Window, parts: Sequence[JoinedPart]) -> list[int]:
    """Each part has the same share left as the rows have. The first takes up the rounding."""
    rows = max(made.summary.rows, 1)
    rows_left = made.summary.rows - row
    spans = [part.encoded.summary.span * rows_left // rows for part in parts]
    spans[0] += made.summary.span * rows_left // rows - sum(spans)
    return spans


def changed_rows(source: str) -> StateError:
    return StateError(
        f"The rows of the source {source!r} are not those that the state was saved with: one of "
        "its files was rewritten, or a transform has changed. Restore it, or start the data anew."
    )
