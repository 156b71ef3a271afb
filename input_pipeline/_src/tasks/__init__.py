"""From records to documents, and from rows to the columns of a batch."""

from .causal import CausalRows, encode_segments
from .chat.columns import OPTIONAL_COLUMNS
from .columns import mask_of
from .distillation import STORED_COLUMNS, TOP_K, shape_of_teacher
from .documents import BadRecordError, Documents, array_of, late_values
from .extra_columns import numbers_of
from .factory import TaskFactory, row_format_of, tokenizer_fingerprint
from .fields import LATE, LEARNT, SEGMENTS, TOKENS, Array, Field, RowFormat
from .images import StoredImage
from .task import Task, generator_of
