"""Fine-tuning on ids that say which of them are learnt: `labels`, and prepared chats."""

from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged
from ..formats import Record, RecordBatch
from ..rows import LEARNT, TOKENS, BadRecordError, Documents, MismatchError
from .columns import TokenColumns, mask_of
from .inputs import Values
from .task import Task

_LABELS = "labels"
_NO_LOSS = -100


class _MaskedIds(NamedTuple):
    """One record's ids, and which of them are learnt."""

    ids: np.ndarray
    learnt: np.ndarray


class LabelledIds(Task):
    """Reads `[input_ids, labels]` as `transformers` writes them. A label is its id, or -100."""

    is_random = False
    holds_the_gil = False

    def setup(self) -> None:
        spec = self.inputs.spec
        if len(spec.columns) != 2 or _LABELS not in spec.columns:
            raise ConfigError(
                "use_sft=true renders conversations as text, so it needs "
                f"{spec.tokenize_key}=true. For ids, set {spec.columns_key}=[input_ids, labels]."
            )
        names = list(spec.columns)
        names.remove(_LABELS)
        self._name = names[0]
        self._columns = TokenColumns(self.inputs)

    def read(self, record: Record, rng: Any) -> _MaskedIds | None:
        ids = np.asarray(self._columns.read(record, self._name))
        # The labels lose the same padding as the ids.
        with_mask = {**record, mask_of(_LABELS): record.get(mask_of(self._name))}
        labels = np.asarray(self._columns.read(with_mask, _LABELS))
        stored_labels = np.size(record[_LABELS])
        stored_ids = np.size(record[self._name])
        if stored_labels != stored_ids:
            raise BadRecordError(f"has {stored_labels:,} labels for {stored_ids:,} ids")
        learnt = labels != _NO_LOSS
        if (learnt & (labels != ids)).any():
            raise MismatchError(
                f"has labels that are neither its ids nor {_NO_LOSS}. Save them unshifted"
            )
        if not len(ids):
            return None
        return _MaskedIds(ids=ids, learnt=learnt)

    def encode(self, values: Values) -> Documents:
        tokens = self._columns.encode([value.ids for value in values], self._name)
        learnt = Ragged.of([value.learnt for value in values])
        return Documents({TOKENS: tokens, LEARNT: learnt})


class PreparedChats(Task):
    """Reads the chats that `prepare` wrote. A token that is not learnt is stored as `-1 - id`."""

    reads_token_files = True
    is_random = False
    holds_the_gil = False

    def read(self, record: Record, rng: Any) -> np.ndarray:
        return np.asarray(record[self.data_columns[0]])

    def read_all(self, batch: RecordBatch) -> Values:
        return self.inputs.file_class.column(batch, self.data_columns[0], ids=True)

    def encode(self, values: Values) -> Documents:
        stored = Ragged.of(values)
        learnt = stored.values >= 0
        ids = np.where(learnt, stored.values, np.invert(stored.values))  # That is -1 - value.
        return Documents(
            {
                TOKENS: Ragged(ids, stored.starts, stored.stops),
                LEARNT: Ragged(learnt, stored.starts, stored.stops),
            }
        )
