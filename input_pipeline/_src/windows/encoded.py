"""What the encoder makes of a window: first its documents, and then its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import PipelineError
from ..formats import BadRecord
from ..rows import Documents, Rows
from .plan import WindowSummary

Origin = list[int]
"""A record's file, and its number in it."""
TOLD_PER_WINDOW = 3
"""So many of a window's bad records are kept for messages."""
_WHOLE_DOCUMENT = -1  # in `Provenance.firsts`


class RecordFault(Exception):
    """An error about one record. The holder of the files adds where it is, and raises `kind`."""

    def __init__(self, kind: type[PipelineError], origin: Origin, rest: str) -> None:
        super().__init__(kind, origin, rest)
        self.kind = kind
        self.origin = origin
        self.rest = rest  # of the message


class BadRecords(NamedTuple):
    """What messages need to know of a window's bad records. Its summary has their number."""

    first: list[tuple[Origin, BadRecord]]
    # No record gives a document, and all of them for a reason in the config.
    are_mismatches: bool = False


class EncodedWindow(NamedTuple):
    """A window's documents, before they are packed."""

    documents: Documents
    origins: np.ndarray  # [documents, 3]: the record's origin, and which of its documents this is
    bad: BadRecords
    summary: WindowSummary  # `pack` fills in what it learns.
    hashes: np.ndarray  # for each record its origin, then the hash of its value for each exclusion
    firsts: np.ndarray | None = None  # as in `Provenance`

    def parts(self, parts: Sequence[tuple[int, int, int]]) -> "EncodedWindow":
        """Keeps only some parts. Each is a document's index, with a start and a stop in tokens."""
        chosen, starts, stops = np.array(parts, np.int64).reshape(-1, 3).T
        firsts = self._first_tokens()[chosen]
        is_uncut = stops - starts == self.documents.tokens.lengths[chosen]
        return self._replace(
            documents=self.documents.parts(chosen, starts, stops),
            origins=self.origins[chosen],
            firsts=np.where(is_uncut, firsts, np.maximum(firsts, 0) + starts),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["EncodedWindow"], last: bool) -> "EncodedWindow":
        """Joins windows that are to be packed together. `last` says if they end their bundle."""
        counts = np.sum([part.summary for part in parts], axis=0).tolist()
        bad = [record for part in parts for record in part.bad.first]
        firsts = None
        if any(part.firsts is not None for part in parts):
            firsts = np.concatenate([part._first_tokens() for part in parts])
        return cls(
            documents=Documents.concatenate([part.documents for part in parts]),
            origins=np.concatenate([part.origins for part in parts]),
            bad=BadRecords(bad[:TOLD_PER_WINDOW]),
            summary=WindowSummary(*counts)._replace(last=int(last)),
            hashes=np.concatenate([part.hashes for part in parts]),
            firsts=firsts,
        )

    def _first_tokens(self) -> np.ndarray:
        if self.firsts is None:
            return np.full(len(self.origins), _WHOLE_DOCUMENT)
        return self.firsts


class Window(NamedTuple):
    """A window's packed rows, with where their documents came from."""

    rows: Rows
    origins: np.ndarray
    bad: BadRecords
    summary: WindowSummary
    firsts: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.origins.nbytes
