"""What a row carries, and how documents are packed into rows.

fields.py        the fields of a row, and how they travel as int32 words
documents.py     many documents, field by field
objects.py       the fields that hold any value, and stay on the host
sharing.py       the one format of a batch whose sources have different fields
long_records.py  what becomes of a document that is longer than a row
fim.py           fill-in-the-middle, which rearranges the pieces of documents
rules.py         what `assemble` is told beside the documents
packing.py       which pieces of which documents share a row
segments.py      where attention and loss stop within a row
assembly.py      `assemble`, which turns documents into `Rows`
causal.py        how segments travel, and become the six columns of a batch
"""

from .assembly import Rows, assemble
from .causal import CausalRows, encode_segments
from .documents import (
    BadRecordError,
    Documents,
    MismatchError,
    array_of,
    documents_of,
    late_values,
    trimmed_table,
)
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Array, Field, RowFormat
from .fim import FillInTheMiddle, Markers
from .objects import object_column, pickled_values
from .rules import Provenance, RowRules, TokenFileRules
from .sharing import shared_format
