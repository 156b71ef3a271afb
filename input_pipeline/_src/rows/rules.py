"""What `assemble` is told beside the documents: how to make rows, and where each comes from."""

from typing import NamedTuple

import numpy as np

from ..config import PackingSettings
from .fields import RowFormat
from .fim import FillInTheMiddle


class Provenance(NamedTuple):
    """Where each document comes from.

    Attributes:
        origins: a line for each document, which starts with the numbers of its file and record.
        firsts: for a document that is only the end of a record, the place of its first token in
            that record, and -1 for a whole one. None if all are whole.
        is_excluded: marks the documents that are packed like the others and then taken out, so
            that excluding a record moves no other.
    """

    origins: np.ndarray
    firsts: np.ndarray | None
    is_excluded: np.ndarray | None = None


class TokenFileRules(NamedTuple):
    """How MaxText's `mmap_*` keys mark the documents in a file of tokens."""

    has_documents: bool  # whether its records are those, and not rows cut from a flat array
    eod_id: int  # the token that ends a document
    reset_attention: bool  # whether each document is a segment of its own
    mask_eod: bool  # whether what follows `eod_id` carries no loss
    shortest_segment: int  # A segment of at most this many tokens is joined to the next.
    record_length: int = 0  # of a flat array: the length of a row when the epoch began


class RowRules(NamedTuple):
    """How the documents of one source become rows."""

    row_format: RowFormat
    packing: PackingSettings
    token_file: TokenFileRules | None = None
    drops_rest: bool = False  # whether a last row that is not full is left out
    long_records: str = "split"
    fim: FillInTheMiddle | None = None

    @property
    def max_segments(self) -> int:
        """The most segments that a row may have."""
        if self.packing.max_segments > 0:
            return self.packing.max_segments
        return self.row_format.length

    def recuts(self, provenance: Provenance) -> bool:
        """Whether the documents are records of a flat array that no longer fill one row each.

        That happens after a resume with another row length.
        """
        if not self.token_file or self.token_file.record_length <= 0:
            return False
        has_new_length = self.token_file.record_length != self.row_format.length
        return has_new_length or provenance.firsts is not None
