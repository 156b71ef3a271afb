"""Fine-tuning on ids that say which of them are learnt: `[input_ids, labels]`, and prepared chats."""

from typing import Any

import numpy as np

from ..base import ConfigError, Ragged
from ..formats import Column, Record, RecordBatch
from ..rows import LEARNT, TOKENS, BadRecordError, Documents, MismatchError
from .columns import TokenColumns, mask_of
from .task import Task, Values

_NO_LOSS = -100


class LabelledIds(Task):
    is_random = holds_the_gil = False

    def setup(self) -> None:
        spec = self.inputs.spec
        if len(spec.columns) != 2 or "labels" not in spec.columns:
            raise ConfigError(
                f"use_sft=true renders conversations as text, so it needs {spec.tokenize_key}=true. "
                f"For ids, set {spec.columns_key}=[input_ids, labels]."
            )
        self._name, self._columns = (
            spec.columns[spec.columns[0] == "labels"],
            TokenColumns(self.inputs),
        )

    def read(self, record: Record, rng: Any) -> tuple[np.ndarray, np.ndarray] | None:
        ids = np.asarray(self._columns.read(record, self._name))
        stored = {**record, mask_of("labels"): record.get(mask_of(self._name))}
        labels = np.asarray(self._columns.read(stored, "labels"))
        if np.size(record["labels"]) != np.size(record[self._name]):
            raise BadRecordError(
                f"has {np.size(record['labels']):,} labels for {np.size(record[self._name]):,} ids"
            )
        if ((learnt := labels != _NO_LOSS) & (labels != ids)).any():
            raise MismatchError(
                f"has labels that are neither its ids nor {_NO_LOSS}. Save them unshifted"
            )
        return (ids, learnt) if len(ids) else None

    def encode(self, values: Values) -> Documents:
        tokens = self._columns.encode([ids for ids, _ in values], self._name)
        return Documents({TOKENS: tokens, LEARNT: Ragged.of([learnt for _, learnt in values])})


class PreparedChats(Task):
    """`prepare` writes a token that is not learnt as `~id`, which is negative."""

    reads_token_files, is_random, holds_the_gil = True, False, False

    def read(self, record: Record, rng: Any) -> np.ndarray:
        return np.asarray(record[self.data_columns[0]])

    def read_all(self, batch: RecordBatch) -> Column | None:
        return self.inputs.file_class.column(batch, self.data_columns[0], ids=True)

    def encode(self, values: Values) -> Documents:
        stored = Ragged.of(values)
        learnt = stored.values >= 0
        fields = {TOKENS: np.where(learnt, stored.values, ~stored.values), LEARNT: learnt}
        return Documents(
            {name: Ragged(each, stored.starts, stored.stops) for name, each in fields.items()}
        )
