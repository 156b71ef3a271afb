"""`extra_columns`: numbers of a record that follow its tokens into the batch."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base import Ragged, suggest
from ..formats import DataFile, Record
from ..rows import BadRecordError, Documents, Field, MismatchError, array_of
from .columns import mask_of
from .task import Task, Values, WrappingTask


def numbers_of(record: Record, name: str, format: type[DataFile]) -> Any:
    """A number or a list of them, however the format spells it."""
    if name not in record:
        raise MismatchError(
            f"has no column {name!r} for extra_columns.{suggest(name, map(str, record))}".rstrip(
                "."
            )
        )
    if (value := record[name]) is None:
        raise BadRecordError(f"has null in the column {name!r}")
    if format.holds_only_text and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value[0] if format.holds_only_lists and np.shape(value) == (1,) else value


class WithExtraColumns(WrappingTask):
    def __init__(self, inner: Task, dtypes: Mapping[str, str]) -> None:
        super().__init__(inner)
        self.fields = [Field(name, dtype=np.dtype(dtype).type) for name, dtype in dtypes.items()]
        self.is_random = inner.is_random

    def read(self, record: Record, rng: Any) -> tuple[Any, list[Any]] | None:
        if (value := self.inner.read(record, rng)) is None:
            return None
        extras = [numbers_of(record, field.name, self.inputs.file_class) for field in self.fields]
        if (
            not self.inputs.tokenizes
            and (mask := record.get(mask_of(self.data_columns[0]))) is not None
        ):
            is_real = (
                np.asarray(mask) != 0
            )  # The ids lose their padding, and so must what goes with them.
            extras = [
                np.asarray(each)[is_real] if np.shape(each) == is_real.shape else each
                for each in extras
            ]
        return value, extras

    def encode(self, values: Values) -> Documents:
        documents = self.inner.documents([value for value, _ in values])
        extras_of_each = [values[owner][1] for owner in documents.owner_of_each().tolist()]
        pairs = list(zip(extras_of_each, documents.tokens.lengths.tolist(), strict=True))
        added = {
            field.name: Ragged.of(
                [array_of(extras[i], field, (length,)) for extras, length in pairs]
            )
            for i, field in enumerate(self.fields)
        }
        return documents._replace(fields={**documents.fields, **added})
