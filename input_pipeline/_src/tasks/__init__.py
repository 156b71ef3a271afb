"""From records to documents, and from rows to the columns of a batch."""

from .causal import CausalRows, encode_segments
from .columns import BadRecordError, mask_of
from .factory import TaskFactory, row_format_of, tokenizer_fingerprint
from .format1 import format_1_fingerprint, format_1_task
from .task import LEARNT, SEGMENTS, TOKENS, Array, Documents, Field, RowFormat, Task
