"""What a row carries, and how it travels: as int32 words that are 0 for padding, so that slabs can be summed."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base import ConfigError

Array = Any
"""A NumPy or a JAX array. Code that takes either calls `__array_namespace__`, and so need not import JAX."""

TOKENS = "tokens"
SEGMENTS = "segments"  # A row format that has this field gets it from packing: see causal.py.
LEARNT = "learnt"  # Documents that have this field carry loss only where it is true.
LATE = "late"  # Documents and rows hold here, pickled, what their late fields are loaded from.
_TAKEN = (TOKENS, SEGMENTS, LEARNT, LATE, "source", "destination")
_MOST_ROW_BYTES = 2**31


class Field(NamedTuple):
    """A column that a task adds to the batch.

    It has an entry of `shape` for each token, or with `per="row"` one for the row. A `late` field is one for the row
    that `Task.load` makes just before its step.
    """

    name: str
    shape: tuple[int, ...] = ()
    dtype: Any = np.int32  # or float32; for a row also uint8
    padding: float = 0
    per: Literal["token", "row"] = "token"
    late: bool = False

    def checked(self, owner: str) -> "Field":
        """In its normal form."""
        shape = (self.shape,) if isinstance(self.shape, int) else tuple(self.shape)
        dtype = None
        with contextlib.suppress(TypeError):
            dtype = np.dtype(self.dtype).type
        field = self._replace(shape=shape, dtype=dtype, per="row" if self.late else self.per)
        is_bytes = (field.dtype, field.per, field.padding) == (np.uint8, "row", 0)
        for is_wrong, advice in (
            (field.name in _TAKEN, "has a name that the pipeline uses. Rename it"),
            (field.per not in ("token", "row"), "must be per 'token' or per 'row'"),
            (
                field.dtype not in (np.int32, np.float32) and not is_bytes,
                "must be int32, float32, or uint8 per row",
            ),
            (
                not all(isinstance(size, int) and size > 0 for size in shape),
                "needs a shape of whole numbers above 0",
            ),
        ):
            if is_wrong:
                raise ConfigError(f"The field {field.name!r} of {owner} {advice}.")
        return field

    def to_words(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype, self.dtype) != (
            np.uint32,
            np.int32,
        ):  # Tokenizers give uint32, which needs no copy.
            values = values.astype(self.dtype, copy=False)
        if self.dtype is np.uint8 and len(values) % 4:
            values = np.pad(values, (0, -len(values) % 4))
        return self._flipped(values.view(np.int32))

    def to_narrow_words(self, values: np.ndarray) -> np.ndarray:
        """The words as uint16 if they all fit, which halves what a reader holds."""
        if (values.dtype, self.dtype, self.padding) == (np.uint16, np.int32, 0):
            return values
        words = self.to_words(values)
        return words if words.view(np.uint32).max(initial=0) >> 16 else words.astype(np.uint16)

    def from_words(self, words: Array) -> Array:
        return self._flipped(words).view(self.dtype)

    def _flipped(self, words: Array) -> Array:
        return words ^ self.dtype(self.padding).view(np.int32) if self.padding else words


class RowFormat:
    """The fields of a row, and how they become the columns of a batch."""

    parts: Mapping[str, slice] = {}  # of a row, if it has named ones

    def __init__(self, length: int, *fields: Field, packs: bool = True) -> None:
        self.length, self.fields = length, (Field(TOKENS), *fields)
        self.packs = packs and all(
            field.per == "token" or field.name == SEGMENTS for field in fields
        )
        names = [field.name for field in fields]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(
                f"The batch would have two columns named {twice[0]!r}. Check extra_columns and the task."
            )

    def shape_of(self, field: Field) -> tuple[int, ...]:
        return (self.length, *field.shape) if field.per == "token" else field.shape

    def words_of(self, field: Field) -> int:
        return -(-math.prod(self.shape_of(field)) * np.dtype(field.dtype).itemsize // 4)

    def check_size(self) -> None:
        if (size := 4 * sum(map(self.words_of, self.fields))) >= _MOST_ROW_BYTES:
            raise ConfigError(
                f"A row would have {size:,} bytes, over the limit of 2 GiB. Make its fields smaller."
            )

    def read(self, field: Field, words: Array) -> Array:
        """From `[rows, words]` to the field's own shape and type."""
        shape = self.shape_of(field)
        return field.from_words(words)[:, : math.prod(shape)].reshape(len(words), *shape)

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """The batch before a task's last word."""
        return dict(fields)

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """Runs on the devices."""
        return self.derived(fields)

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For `inspect`: which tokens are not padding, and which are learnt. It gets one row's fields and columns."""
        return (np.ones(self.length, bool),) * 2
