"""From records to documents, and from rows to the columns of a batch."""

from .chat.columns import OPTIONAL_COLUMNS
from .chat.tokenizer import ChatTokenizer
from .columns import mask_of
from .dpo import DpoTask
from .extra_columns import SampledRecord, WithExtraColumns, dtype_of
from .images import StoredImage
from .inputs import TaskInputs, Values
from .labels import LabelledIds, PreparedChats
from .prepared import MarkedReplies, PreparedPairs, PreparedTurns, WholePairs, WithPreparedColumns
from .pretrain import PretrainTask
from .prompts import PromptTask
from .sft import SftTask
from .task import Task, WrappingTask, generator_of
