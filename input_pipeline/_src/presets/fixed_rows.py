"""What the presets have in common whose rows must be just those that MaxText gives."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..base import ConfigError, Ragged
from ..config import Config, IdleKeys, Preset, SourceSpec
from ..formats import Column, Record, RecordBatch
from ..rows import TOKENS, Documents
from ..tasks import Task
from ..tasks.columns import TokenColumns
from ..tasks.task import Values

_OTHER_TASKS = (
    "use_sft",
    "use_dpo",
    "use_multimodal",
    "is_offline_distillation",
    "training_objective",
    "extra_columns",
)
_OTHER_SOURCES = ("mixture", "eval_sets", "grain_train_mixture_config_path")
_ROW_KEYS = ("grain_packing_type", "use_truncation", "long_records", "mask_document_boundaries")

RECORD_KEYS = (
    "train_transforms",
    "eval_transforms",
    "train_filters",
    "eval_filters",
    "train_exclude",
)
"""The keys that change or choose records, which make no sense where a record is a row of ids."""


class FixedRowsPreset(Preset):
    """A preset with one source, which refuses every key that would change its rows."""

    has_own_rows = True
    refused_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that it refuses, beside those for other tasks and other sources."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Refuses the keys that would change the rows. `name_source` reads the preset's own."""
        for key in (*_OTHER_TASKS, *_OTHER_SOURCES, *cls.refused_keys):
            if config.differs_from_default(key):
                raise ConfigError(
                    f"{key} would change the rows of {cls.task_name}, which are MaxText's own. "
                    "Remove the key."
                )
        return cls()

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        if cls.is_chosen(config):
            yield IdleKeys(_ROW_KEYS, f"{cls.task_name} has its own rows")


class StoredRowsTask(Task):
    """A task whose records are rows of ids already. It has one field, with a value for each row."""

    reads_token_files = True
    is_random = False
    holds_the_gil = False

    def read(self, record: Record, rng: Any) -> np.ndarray:
        return record[self.data_columns[0]]

    def read_all(self, batch: RecordBatch) -> Column | None:
        return Ragged.of(batch.stored)

    def _as_rows(self, values: Values, width: int) -> np.ndarray:
        """Returns the records' ids as one array of the shape [records, width]."""
        ids = TokenColumns(self.inputs).encode(values, self.data_columns[0])
        return ids.values.reshape(-1, width)

    def _as_documents(self, rows: np.ndarray, field_values: np.ndarray) -> Documents:
        """Makes a document of the first `row_length` ids of each row."""
        starts = np.arange(len(rows)) * rows.shape[1]
        tokens = Ragged(rows.ravel(), starts, starts + self.row_length)
        one_for_each = Ragged.cut(field_values.astype(np.int32), np.arange(len(rows) + 1))
        return Documents({TOKENS: tokens}, attached={self.fields[0].name: one_for_each})
