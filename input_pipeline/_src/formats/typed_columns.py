"""Whole columns of a batch: texts or ids for a task, and scalars for filters and exclusions.

A record that does not fit a column's type is marked in a mask, and the others are not slowed.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base import Blobs, Ragged, Texts
from .records import MAX_RECORD_BYTES, Row, text_or_bytes

Values = Any
"""A value or null for each record: an Arrow array, or a list if they have no type in common."""
MISSING = object()
"""What `value_of` gives for a record that lacks the column."""


class TypedColumn(NamedTuple):
    """The texts or the ids in one column of a batch.

    A record is *irregular* if the format does not vouch for its value. It may be bad, blank, empty
    or only written in an unusual way. `DataFile.decode` tells which, for those records alone.

    >>> column = TypedColumn.of_texts(Blobs.join([b"one", b"", b"\\xff", b"four"]))
    >>> list(column.values), column.is_irregular.tolist()
    (['one', 'four'], [False, True, True, False])
    """

    values: Ragged  # `Texts` or ids, of the regular records only
    is_irregular: np.ndarray  # for each record of the batch

    @classmethod
    def all_regular(cls, values: Ragged) -> "TypedColumn":
        return cls(values, np.zeros(len(values), bool))

    @classmethod
    def all_irregular(cls, records: int) -> "TypedColumn":
        return cls(Ragged.of([]), np.ones(records, bool))

    @classmethod
    def of_texts(cls, items: Blobs) -> "TypedColumn":
        """Takes an item for each record, which is irregular if empty, too large or not UTF-8."""
        lengths = items.lengths
        column = cls.all_regular(items).without((lengths == 0) | (lengths > MAX_RECORD_BYTES))
        candidates = column.values
        assert isinstance(candidates, Blobs)
        if isinstance(candidates, Texts):
            return column
        texts = candidates.as_texts()
        if texts is not None:
            return column._replace(values=texts)
        is_bytes = np.array([isinstance(text_or_bytes(item), bytes) for item in candidates])
        unchecked = Texts(candidates.values, candidates.starts, candidates.stops)
        return column._replace(values=unchecked).without(is_bytes)

    def without(self, is_irregular: np.ndarray) -> "TypedColumn":
        """Makes more records irregular. The mask has an entry for each of `values`."""
        if not is_irregular.any():
            return self
        rest = TypedColumn(self.values.take(~is_irregular).compact(), is_irregular)
        return rest.among(~self.is_irregular)

    def among(self, is_included: np.ndarray) -> "TypedColumn":
        """Widens the column of some records to a batch, whose other records are irregular."""
        is_irregular = np.ones(len(is_included), bool)
        is_irregular[is_included] = self.is_irregular
        return TypedColumn(self.values, is_irregular)


class Scalars(NamedTuple):
    """Columns of single values, each in the type that its files store it in."""

    columns: dict[str, Values]
    is_unread: np.ndarray  # marks the records that are bad or blank. Their values are null.
    missing: Sequence[str] = ()  # the columns that none of the other records has
    are_text: bool = False  # whether numbers and booleans are stored as strings too

    @classmethod
    def of_rows(cls, rows: Sequence[Row], names: Iterable[str]) -> "Scalars":
        """Takes the columns from decoded records. Their types follow from the values."""
        is_unread = np.array([not isinstance(row, Mapping) for row in rows], bool)
        columns = {}
        missing = []
        for name in names:
            values = [value_of(row, name) for row in rows]
            if not is_unread.all() and all(value is MISSING for value in values):
                missing.append(name)
            columns[name] = as_array([None if value is MISSING else value for value in values])
        return cls(columns=columns, is_unread=is_unread, missing=missing)

    def in_float32(self, names: Iterable[str]) -> "Scalars":
        """Gives the floats of these columns their stored type, which Python's floats have lost."""
        import pyarrow as pa

        columns = dict(self.columns)
        for name in names:
            values = columns[name]
            if not isinstance(values, list) and pa.types.is_floating(values.type):
                columns[name] = values.cast(pa.float32())
        return self._replace(columns=columns)


def as_array(values: Values) -> Values:
    """Returns an Arrow array, or the list itself if its values have no type in common."""
    import pyarrow as pa

    if isinstance(values, pa.Array):
        return values
    try:
        try:
            return pa.array(values)
        except OverflowError:  # 64-bit hashes are common as ids.
            return pa.array(values, pa.uint64())
    except (pa.ArrowException, OverflowError, TypeError):
        return values


def as_list(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    return values.to_pylist()


def stored_names(name: str) -> tuple[str, ...]:
    """Returns the columns that may hold a value. With a dot, a name may reach into a nested one.

    >>> stored_names("meta.score")
    ('meta.score', 'meta')
    """
    outermost = name.partition(".")[0]
    return tuple(dict.fromkeys((name, outermost)))


def value_of(row: Row, name: str) -> object:
    """Returns a record's value in a column, or `MISSING`. A list of one value stands for it.

    >>> value_of({"meta": {"score": [3]}}, "meta.score")
    3
    """
    if not isinstance(row, Mapping):
        return MISSING
    path = [name] if name in row else name.split(".")
    value: Any = row
    for key in path:
        if value is None:
            return None
        if not isinstance(value, Mapping):
            return MISSING
        value = value.get(key, MISSING)
    if not isinstance(value, list | np.ndarray) or len(value) > 1:
        return value
    return next(iter(value), None)
