"""The fields of a row, and how they travel.

Every field travels as int32 words, and padding is always the word 0. So slabs that different
readers have filled can be joined by adding them.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ..base import ConfigError

Array = Any
"""A NumPy or a JAX array. Code that takes either calls `__array_namespace__`, and needs no JAX."""

Finish = Callable[[dict[str, Array]], Mapping[str, Array]]
"""A task's method `columns`."""

TOKENS = "tokens"
SEGMENTS = "segments"  # A row format that has this field gets it from packing: see causal.py.
LEARNT = "learnt"  # Documents that have this field carry loss only where it is true.
LATE = "late"  # Documents and rows hold here, pickled, what their late fields are loaded from.

_RESERVED_NAMES = (TOKENS, SEGMENTS, LEARNT, LATE, "source", "destination")
_WORD_BYTES = 4
_MOST_ROW_BYTES = 2**31
_LARGEST_UINT16 = 2**16 - 1


class Field(NamedTuple):
    """A column that a task adds to the batch.

    Attributes:
        name: the column's name, and the key under which a document holds its values.
        shape: the shape of one entry.
        dtype: int32 or float32. A field for the row may also be uint8. With `object`, it holds
            any one value for the row, and only `create_host_iterator` can give it.
        padding: the value where a row has no token, or a document lacks the field.
        per: whether there is an entry for each token, or one for the row.
        late: whether `Task.load` makes it just before its step. It is then one for the row.
    """

    name: str
    shape: tuple[int, ...] = ()
    dtype: Any = np.int32
    padding: Any = 0
    per: Literal["token", "row"] = "token"
    late: bool = False

    @property
    def holds_objects(self) -> bool:
        return self.dtype is np.object_

    def checked(self, owner: str) -> "Field":
        """Brings a user's field to its normal form, or says what is wrong with it."""
        shape = (self.shape,) if isinstance(self.shape, int) else tuple(self.shape)
        field = self._replace(shape=shape, dtype=_scalar_type(self.dtype))
        if self.late or field.holds_objects:
            field = field._replace(per="row")
        if field.holds_objects and field.padding == 0:
            field = field._replace(padding=None)
        problem = _problem_of(field)
        if problem:
            raise ConfigError(f"The field {field.name!r} of {owner} {problem}.")
        return field

    def to_words(self, values: np.ndarray) -> np.ndarray:
        """Turns a flat array of the field's values into int32 words."""
        # Tokenizers give uint32, which needs no copy.
        has_same_bits = values.dtype == np.uint32 and self.dtype == np.int32
        if not has_same_bits:
            values = values.astype(self.dtype, copy=False)
        if self.dtype is np.uint8 and len(values) % _WORD_BYTES:
            values = np.pad(values, (0, -len(values) % _WORD_BYTES))
        return self._swap_padding_and_zero(values.view(np.int32))

    def to_narrow_words(self, values: np.ndarray) -> np.ndarray:
        """Gives the words as uint16 if they all fit, which halves what a reader holds."""
        if values.dtype == np.uint16 and self.dtype == np.int32 and self.padding == 0:
            return values
        words = self.to_words(values)
        if words.view(np.uint32).max(initial=0) > _LARGEST_UINT16:
            return words
        return words.astype(np.uint16)

    def from_words(self, words: Array) -> Array:
        """Undoes `to_words`."""
        return self._swap_padding_and_zero(words).view(self.dtype)

    def _swap_padding_and_zero(self, words: Array) -> Array:
        """Takes the XOR with the bits of `padding`, which is its own inverse."""
        if not self.padding:
            return words
        return words ^ self.dtype(self.padding).view(np.int32)


def _scalar_type(dtype: Any) -> type | None:
    """NumPy's scalar type for any spelling of a dtype, or None if it is not one."""
    try:
        return np.dtype(dtype).type
    except TypeError:
        return None


def _problem_of(field: Field) -> str:
    """Says what is wrong with a field in its normal form, or gives ""."""
    if field.name in _RESERVED_NAMES:
        return "has a name that the pipeline uses. Rename it"
    if field.per not in ("token", "row"):
        return "must be per 'token' or per 'row'"
    if field.holds_objects and (field.late or field.shape):
        return "holds objects, so it cannot be late or have a shape"
    is_bytes = field.dtype is np.uint8 and field.per == "row" and field.padding == 0
    if field.dtype not in (np.int32, np.float32, np.object_) and not is_bytes:
        return "must be int32, float32, or uint8 per row, or object"
    if not all(isinstance(size, int) and size > 0 for size in field.shape):
        return "needs a shape of whole numbers above 0"
    return ""


class RowFormat:
    """The fields of a row, and how they become the columns of a batch.

    Attributes:
        length: the number of tokens in a row, with its padding.
        fields: `TOKENS`, and then the others that travel as words.
        object_fields: those that hold any value: see objects.py.
        packs: whether documents may share a row. They never do if it has a field for the row.
        parts: the named ranges of a row, if it has any, as a pair for DPO has.
        columns_made: the names of the columns that `derived` adds.
        finishes: the tasks' methods `columns`, which change the batch in turn.
    """

    parts: Mapping[str, slice] = {}
    columns_made: tuple[str, ...] = ()
    finishes: tuple[Finish, ...] = ()

    def __init__(self, length: int, *fields: Field, packs: bool = True) -> None:
        self.length = length
        self.packs = packs
        self._set_fields([Field(TOKENS), *fields])

    def _set_fields(self, fields: Sequence[Field]) -> None:
        names = [field.name for field in fields]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise ConfigError(
                f"The batch would have two columns named {repeated[0]!r}. "
                "Check extra_columns and the task."
            )
        self.fields = tuple(field for field in fields if not field.holds_objects)
        self.object_fields = tuple(field for field in fields if field.holds_objects)
        if any(field.per != "token" and field.name != SEGMENTS for field in fields):
            self.packs = False

    @property
    def all_fields(self) -> tuple[Field, ...]:
        return self.fields + self.object_fields

    def with_fields(self, fields: Sequence[Field]) -> Self:
        """Makes a format that has these fields too, each of which becomes a column as it is."""
        larger = copy.copy(self)
        larger._set_fields([*self.all_fields, *fields])
        return larger

    def shape_of(self, field: Field) -> tuple[int, ...]:
        """The shape that a field has in one row."""
        if field.per == "token":
            return (self.length, *field.shape)
        return field.shape

    def words_of(self, field: Field) -> int:
        """The number of words that a field takes in one row."""
        size = math.prod(self.shape_of(field)) * np.dtype(field.dtype).itemsize
        return (size + _WORD_BYTES - 1) // _WORD_BYTES

    def check_size(self) -> None:
        """Refuses rows that are too large to travel."""
        size = _WORD_BYTES * sum(self.words_of(field) for field in self.fields)
        if size >= _MOST_ROW_BYTES:
            raise ConfigError(
                f"A row would have {size:,} bytes, over the limit of 2 GiB. "
                "Make its fields smaller."
            )

    def read(self, field: Field, words: Array) -> Array:
        """Turns `[rows, words]` into the field's own shape and type."""
        shape = self.shape_of(field)
        values = field.from_words(words)[:, : math.prod(shape)]
        return values.reshape(len(words), *shape)

    def derived(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """Makes the columns that follow from the fields, before a task has changed any."""
        return dict(fields)

    def columns(self, fields: Mapping[str, Array]) -> dict[str, Array]:
        """Makes the columns of the batch. It runs on the devices."""
        return self.derived(fields)

    def real_and_learnt(
        self, row: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Marks the tokens that are not padding, and those that are learnt, for `inspect`.

        It is given the fields of one row, and the columns that were made of them.
        """
        every_token = np.ones(self.length, bool)
        return every_token, every_token
