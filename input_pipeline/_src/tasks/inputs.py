"""What a task is given."""

from typing import Any, NamedTuple

from ..config import SourceSpec, TaskSettings
from ..formats import DataFile
from ..tokenizers import TokenizerLoader

Values = Any
"""What a task took from each record: a list of values of its own choice, or a `Ragged` of ids."""


class TaskInputs(NamedTuple):
    """What a task is told of the source that it reads, and of the run."""

    spec: SourceSpec
    file_class: type[DataFile]
    settings: TaskSettings
    tokenizer: TokenizerLoader

    @property
    def tokenizes(self) -> bool:
        """Whether the records hold text, and not ids."""
        return self.spec.tokenize and not self.file_class.ids_only
