"""Pre-training: one column of a record is a document."""

import numpy as np

from ..base import ConfigError
from ..config import TaskSettings
from ..formats import Column, Record, RecordBatch
from .causal import CausalRows
from .columns import TokenColumns
from .task import TOKENS, Documents, RowFormat, Task, TaskInputs, Values


class PretrainTask(Task):
    reads_token_files = True

    def __init__(self, inputs: TaskInputs, columns: type[TokenColumns] = TokenColumns) -> None:
        super().__init__(inputs)
        if len(inputs.spec.columns) != 1:
            raise ConfigError(
                f"{inputs.spec.columns_key}={list(inputs.spec.columns)}, but pre-training reads one column. "
                "Name one, or set use_sft or use_dpo."
            )
        self._name, self._columns = inputs.spec.columns[0], columns(inputs)

    @staticmethod
    def row_format(settings: TaskSettings) -> RowFormat:
        return CausalRows(settings.row_length)

    def read(self, record: Record) -> str | np.ndarray | None:
        value = self._columns.read(record, self._name)
        return value if len(value) else None

    def read_all(self, batch: RecordBatch) -> Column | None:
        return self.inputs.file_class.column(batch, self._name, ids=not self.inputs.tokenizes)

    def encode(self, values: Values) -> Documents:
        return Documents({TOKENS: self._columns.encode(values, self._name)})
