"""From records to documents, and from rows to the columns of a batch."""

from .causal import CausalRows, encode_segments
from .columns import mask_of
from .distillation import STORED_COLUMNS, TOP_K, shape_of_teacher
from .documents import BadRecordError, Documents, array_of, late_values
from .extra_columns import numbers_of
from .factory import TaskFactory, row_format_of, tokenizer_fingerprint
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Array, Field, RowFormat
from .format1 import format_1_fingerprint, format_1_task
from .images import StoredImage
from .task import Task, generator_of
