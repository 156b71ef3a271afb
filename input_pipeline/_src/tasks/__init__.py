"""From records to documents, and from rows to the columns of a batch."""

from .chat.columns import OPTIONAL_COLUMNS
from .columns import mask_of
from .dpo import DpoTask
from .extra_columns import WithExtraColumns, numbers_of
from .images import StoredImage
from .labels import LabelledIds, PreparedChats
from .prepared import MarkedReplies, PreparedPairs, PreparedTurns, WholePairs, WithPreparedColumns
from .pretrain import PretrainTask
from .sft import SftTask
from .task import Task, TaskInputs, Values, WrappingTask, generator_of
