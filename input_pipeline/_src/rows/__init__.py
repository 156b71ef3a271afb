"""What a row carries, and how documents are packed into rows."""

from .assembly import Provenance, RowRules, Rows, TokenFileRules, assemble
from .causal import CausalRows, encode_segments
from .documents import BadRecordError, Documents, MismatchError, array_of, documents_of, late_values
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Array, Field, RowFormat
