"""`is_offline_distillation`: each record is a finished row, with a teacher's likeliest tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import ConfigError
from ..config import Config, DataSettings, Keys, Preset, SourceSpec
from ..formats import Record
from ..rows import TOKENS, BadRecordError, Field, MismatchError
from ..tasks import Task
from ..tokenizers import TokenizerLoader

_TOP_K = {"top_k_logits": np.float32, "top_k_indices": np.int32}
_REQUIRED_COLUMNS = ("inputs", *_TOP_K)
_OPTIONAL_COLUMNS = ("targets", "inputs_position", "inputs_segmentation", "targets_segmentation")


@dataclasses.dataclass(frozen=True)
class DistillationPreset(Preset):
    """Takes the shape of the batch from the first record."""

    task_name = "distillation"
    reads_all_columns = True

    top_k: int = 1  # how many of the teacher's tokens each place has
    saved_columns: Sequence[str] = ()  # those of `_OPTIONAL_COLUMNS` that the records have

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.is_offline_distillation

    @property
    def needs_probe(self) -> bool:
        return True

    def probe(
        self,
        settings: DataSettings,
        tokenizer: TokenizerLoader,
        first_records: Callable[[], list[Record]],
    ) -> Keys:
        """Finds in the first record how many tokens the teacher gave, and the saved columns."""
        record: Record = next(iter(first_records()), {})
        missing = _missing_columns(record, _REQUIRED_COLUMNS)
        if missing:
            raise ConfigError(
                f"The first record of {settings.sources[0].key} has no column {missing[0]!r}. "
                "Give the files that save_top_k_teacher_logits wrote."
            )
        top_k = np.size(record["top_k_logits"]) // max(np.size(record["inputs"]), 1)
        saved_columns = [name for name in _OPTIONAL_COLUMNS if name in record]
        return {"top_k": max(top_k, 1), "saved_columns": saved_columns}

    def make_task(self, spec: SourceSpec) -> Task:
        return Distillation(self.top_k, self.saved_columns)


class Distillation(Task):
    """Gives the student the teacher's own segments and targets, if those were saved."""

    packs = False
    is_random = False

    def __init__(self, top_k: int, saved_columns: Sequence[str]) -> None:
        self._saved_columns = saved_columns
        teachers = [Field(name, shape=(top_k,), dtype=dtype) for name, dtype in _TOP_K.items()]
        self.fields = teachers + [Field(name) for name in saved_columns]

    def setup(self) -> None:
        if self.inputs.tokenizes or self.data_columns != ("inputs",):
            spec = self.inputs.spec
            raise ConfigError(
                f"Offline distillation needs {spec.columns_key}=[inputs] and "
                f"{spec.tokenize_key}=false."
            )

    def read(self, record: Record, rng: Any) -> dict[str, np.ndarray]:
        """Returns the record's row without its padding, each field with one entry a token."""
        missing = _missing_columns(record, [*_REQUIRED_COLUMNS, *self._saved_columns])
        if missing:
            raise MismatchError(f"has no column {missing[0]!r}, which the first record has")
        ids = np.asarray(record["inputs"])
        end = self._unpadded_length(record)
        document = {TOKENS: ids[:end]}
        for field in self.fields:
            values = np.asarray(record[field.name])
            if values.size != len(ids) * np.prod(field.shape):
                raise BadRecordError(
                    f"has {values.size:,} values in {field.name!r}, which do not fit "
                    f"{len(ids):,} ids"
                )
            document[field.name] = values.reshape(len(ids), *field.shape)[:end]
        return document

    def _unpadded_length(self, record: Record) -> int:
        """Finds the padding by the segments if they were saved, and otherwise by the id 0."""
        column = "inputs"
        if "inputs_segmentation" in self._saved_columns:
            column = "inputs_segmentation"
        return int(np.flatnonzero(record[column]).max(initial=-1)) + 1


def _missing_columns(record: Record, names: Sequence[str]) -> list[str]:
    return [name for name in names if record.get(name) is None]
