"""MaxText's offline distillation: a record is a finished row, with the teacher's likeliest tokens at each place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import ConfigError
from ..formats import Record
from ..rows import TOKENS, BadRecordError, Field, MismatchError
from .task import Task

TOP_K = {"top_k_logits": np.float32, "top_k_indices": np.int32}
STORED_COLUMNS = ("targets", "inputs_position", "inputs_segmentation", "targets_segmentation")


def shape_of_teacher(record: Record) -> tuple[int, list[str]]:
    """K, and the columns of the teacher's batch that were saved."""
    if missing := [name for name in ("inputs", *TOP_K) if record.get(name) is None]:
        raise MismatchError(
            f"has no column {missing[0]!r}. Give the files that save_top_k_teacher_logits wrote"
        )
    width = np.size(record["top_k_logits"]) // max(np.size(record["inputs"]), 1)
    return max(width, 1), [name for name in STORED_COLUMNS if name in record]


class Distillation(Task):
    """The student gets the teacher's own segments and targets where they were saved, so that both see the same."""

    packs = is_random = False

    def __init__(self, width: int, stored: Sequence[str]) -> None:
        self._stored = stored
        self.fields = [
            *(Field(name, (width,), dtype) for name, dtype in TOP_K.items()),
            *map(Field, stored),
        ]

    def setup(self) -> None:
        if self.inputs.tokenizes or self.data_columns != ("inputs",):
            spec = self.inputs.spec
            raise ConfigError(
                f"Offline distillation needs {spec.columns_key}=[inputs] and {spec.tokenize_key}=false."
            )

    def read(self, record: Record, rng: Any) -> dict[str, np.ndarray]:
        if missing := [
            name for name in ("inputs", *TOP_K, *self._stored) if record.get(name) is None
        ]:
            raise MismatchError(f"has no column {missing[0]!r}, which the first record has")
        ids, document = np.asarray(record["inputs"]), {}
        real = np.flatnonzero(
            record["inputs_segmentation"] if "inputs_segmentation" in self._stored else ids
        )
        end = real.max(initial=-1) + 1
        for field in self.fields:
            if (values := np.asarray(record[field.name])).size != len(ids) * np.prod(field.shape):
                raise BadRecordError(
                    f"has {values.size:,} values in {field.name!r}, which do not fit {len(ids):,} ids"
                )
            document[field.name] = values.reshape(len(ids), *field.shape)[:end]
        return document | {TOKENS: ids[:end]}
