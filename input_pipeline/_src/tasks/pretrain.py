"""Pre-training: one column of a record is a document."""

from typing import Any

import numpy as np

from ..base import ConfigError, Texts
from ..formats import Column, Record, RecordBatch
from ..rows import TOKENS, Documents
from .columns import TokenColumns
from .task import Task, Values

_HUGE_BYTES, _BYTES_PER_KEPT_TOKEN = 4 << 20, 32


class PretrainTask(Task):
    reads_token_files, is_random, holds_the_gil = True, False, False

    def setup(self) -> None:
        inputs = self.inputs
        if len(inputs.spec.columns) != 1:
            raise ConfigError(
                f"{inputs.spec.columns_key}={list(inputs.spec.columns)}, but pre-training reads one column. "
                "Name one, or set use_sft or use_dpo."
            )
        self._name, self._columns = inputs.spec.columns[0], TokenColumns(inputs)

    def read(self, record: Record, rng: Any) -> str | np.ndarray | None:
        value = self._columns.read(record, self._name)
        return value if len(value) else None

    def read_all(self, batch: RecordBatch) -> Column | None:
        return self.inputs.file_class.column(batch, self._name, ids=not self.inputs.tokenizes)

    def encode(self, values: Values) -> Documents:
        return Documents({TOKENS: self._columns.encode(values, self._name)})

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        """Of a huge text only the start is tokenized, and the number of its other tokens is estimated from that."""
        if not kept_tokens or not self.inputs.tokenizes or not len(values):
            return self.encode(values)
        texts, most = Texts.encode(values), max(_HUGE_BYTES, _BYTES_PER_KEPT_TOKEN * kept_tokens)
        if not (is_huge := texts.lengths > most).any():
            return self.encode(texts)
        stops = np.minimum(texts.stops, texts.starts + most)
        for _ in range(3):  # Go back to the start of a character.
            stops -= is_huge & (texts.values.take(stops, mode="clip") >> 6 == 0b10)
        starts = Texts(texts.values, texts.starts, stops).compact()
        documents = self.encode(starts)
        # A cut changes only the tokens near it, so those that are kept must lie well before it.
        if (documents.tokens.lengths[is_huge] < 2 * kept_tokens).any():
            return self.encode(texts)
        dropped = documents.tokens.lengths * (texts.stops - stops) // starts.lengths
        return documents._replace(trimmed=np.stack([np.zeros_like(dropped), dropped], axis=1))
